"""Times the link to a device's first tier: pinned memory, or a CPU's disk."""

from __future__ import annotations

from offload import Device, OffloadError, Store
from offload.errors import suppress_out_of_memory
from recomputed._budget.limit import UNLIMITED
from recomputed._memory.transfers import link_of
from recomputed._plan.trace import Link

_PARCEL_BYTES, _PARCELS, _ROUNDS = 4 << 20, 8, 3


def measure_link(device: Device) -> Link | None:
    """`None` if the tier does not work."""
    room = {"host_bytes" if device.is_accelerator else "disk_bytes": 2 * _PARCEL_BYTES * _PARCELS}
    with suppress_out_of_memory(OffloadError), Store(device, **room) as store:  # type: ignore[arg-type]
        storage = device.allocate(_PARCEL_BYTES)
        for _ in range(_ROUNDS):
            parcels = [store.start_offload(storage) for _ in range(_PARCELS)]
            for parcel in parcels:
                parcel.transfer.wait()
            for parcel in parcels:
                store.start_reload(parcel).wait()
                parcel.release()
            device.current_stream().record().synchronize()
        link = link_of(store)
        return link and link._replace(capacity_bytes=UNLIMITED)
    return None
