"""A graph that plain torch can free does not overflow the stack here."""

import subprocess
import sys
from pathlib import Path

import pytest

# On a small stack, a short graph stands for a long one.
PROGRAM = """
import contextlib, sys, threading, torch
from recomputed import checkpoint
from tests.support import recomputing, scheduler_with

def cell(h, weight):
    return (h * weight).tanh()

def gradient(context, call=lambda function, *args: function(*args), takes_it=True):
    weight, h = torch.full((8,), 1.5, requires_grad=True), torch.ones(8)
    with context:
        for _ in range(1200):
            h = call(cell, h, weight)
        return torch.autograd.grad(h.sum(), weight)[0].tolist() if takes_it else None

def main():
    plain = contextlib.nullcontext()
    expected = gradient(plain)
    context = plain if sys.argv[1] == "regions" else scheduler_with()
    options = {"call": checkpoint} if "regions" in sys.argv[1] else {}
    for _ in range(3 if sys.argv[1] == "scheduler" else 1):
        assert gradient(context, **options) == expected
    gradient(context, takes_it=False, **options)
    print("freed")

threading.stack_size(256 * 1024)
threading.Thread(target=main).start()
"""


@pytest.mark.parametrize("how", ["scheduler", "regions", "regions under a scheduler"])
def test_a_long_recurrence_is_differentiated_and_freed(how):
    command = [sys.executable, "-c", PROGRAM, how]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr
