"""Bytes to send, and a way to look at what came back."""

from __future__ import annotations

import torch

from offload import Parcel, Store, Transfer

KiB, MiB = 1 << 10, 1 << 20


def payload(nbytes: int, seed: int = 0, device: torch.device | str = "cpu") -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(0, 255, (nbytes,), dtype=torch.uint8, generator=generator, device=device)


def offload_payload(store: Store, nbytes: int, seed: int = 0) -> Parcel:
    return store.start_offload(payload(nbytes, seed, store.device.torch_device).untyped_storage())


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def assert_holds(transfer: Transfer, seed: int = 0) -> None:
    """Without waiting for it."""
    result = as_tensor(transfer.storage)
    assert torch.equal(result, payload(result.numel(), seed, result.device)), "wrong bytes"


def assert_reloads(store: Store, parcel: Parcel, seed: int = 0) -> None:
    transfer = store.start_reload(parcel)
    transfer.wait()
    assert transfer.storage.nbytes() == parcel.nbytes
    assert_holds(transfer, seed)
