"""Trains on rewards that take a while to arrive, as from a judge model, a test suite or a simulator.

    forward | await the reward ............ | backward
              ^ the scheduler replays here

The step is held to less than half of its memory. `prefetch()` has the scheduler rebuild what it has dropped
while the loop would otherwise be idle. The script trains with and without it, and prints the time that it
saved.

    python examples/async_loop.py
"""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import time

import torch
from torch import Tensor, nn

from recomputed import MemoryBudget, RecomputeScheduler

STEPS, MICROBATCHES, ROWS, WIDTH, ACTIONS = 10, 4, 1024, 256, 4
BUDGET = MemoryBudget(activations="36MiB")


async def judge(states: Tensor, actions: Tensor) -> Tensor:
    """Stands for a call to a server. The right action names the largest of the first features."""
    await asyncio.sleep(0.03)
    return (actions == states[:, :ACTIONS].argmax(1)).float()


async def train(*, prefetches: bool) -> tuple[list[float], list[float]]:
    """Return each step's mean reward and seconds."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(8)]
    policy = nn.Sequential(*layers, nn.Linear(WIDTH, ACTIONS))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    mean_rewards, seconds = [], []
    with contextlib.closing(RecomputeScheduler(BUDGET)) as scheduler:
        for batch in torch.randn(STEPS, MICROBATCHES, ROWS, WIDTH):
            start, rewards = time.perf_counter(), []
            async with scheduler:
                episodes = []
                for states in batch:
                    choice = torch.distributions.Categorical(logits=policy(states))
                    episodes.append((states, actions := choice.sample(), choice.log_prob(actions)))
                for states, actions, log_probabilities in episodes:
                    if prefetches:
                        scheduler.prefetch()  # It works in the background, until backward begins.
                    rewards.append(reward := await judge(states, actions))
                    await scheduler.backward(-((reward - reward.mean()) * log_probabilities).mean())
            optimizer.step()
            optimizer.zero_grad()
            mean_rewards.append(torch.cat(rewards).mean().item())
            seconds.append(time.perf_counter() - start)
    return mean_rewards, seconds


async def main() -> None:
    rewards, seconds = await train(prefetches=True)
    same_rewards, slower_seconds = await train(prefetches=False)
    assert rewards == same_rewards
    print(f"The mean reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}.")
    # The scheduler learns in its first steps.
    fast, slow = (statistics.median(each[STEPS // 2 :]) * 1000 for each in (seconds, slower_seconds))
    print(
        f"A step takes {fast:.0f} ms with prefetch() and {slow:.0f} ms without. That saves {slow - fast:.0f} "
        "ms."
    )


if __name__ == "__main__":
    asyncio.run(main())
