"""A training loop that shares an asyncio loop with other work.

A task stands for a slow source of batches. It goes on fetching while backward runs, and the scheduler brings
activations back while the loop waits for the labels.

    python examples/async_loop.py
"""

from __future__ import annotations

import asyncio
import contextlib

import torch
from torch import Tensor, nn

from recomputed import MemoryBudget, PrefetchEvent, RecomputeScheduler

STEPS, ROWS, WIDTH = 5, 512, 256


async def fetch_batches(batches: asyncio.Queue[Tensor]) -> None:
    for _ in range(STEPS):
        await asyncio.sleep(0.01)
        await batches.put(torch.randn(ROWS, WIDTH))


async def fetch_labels(batch: Tensor) -> Tensor:
    await asyncio.sleep(0.02)
    return batch.roll(1, dims=1)


async def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(8))
    )
    optimizer = torch.optim.Adam(model.parameters())
    batches: asyncio.Queue[Tensor] = asyncio.Queue(maxsize=2)
    events: list[PrefetchEvent] = []

    async def on_prefetch(event: PrefetchEvent) -> None:
        events.append(event)

    with contextlib.closing(RecomputeScheduler(MemoryBudget(activations="5MiB", disk="64MiB"))) as scheduler:
        scheduler.register_prefetch_hook(on_prefetch)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fetch_batches(batches))
            for step in range(1, STEPS + 1):
                batch = await batches.get()
                async with scheduler:
                    output = model(batch)
                    labels, _ = await asyncio.gather(fetch_labels(batch), scheduler.prefetch())
                    loss = nn.functional.mse_loss(output, labels)
                    await scheduler.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                print(f"step {step}  loss {loss.item():.4f}  {len(events)} tensors brought back")
                events.clear()
        print(f"\n{scheduler.report()}")


if __name__ == "__main__":
    asyncio.run(main())
