"""The options and the output that all the benchmarks have in common."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from examples.benchmarks.hardware import describe_hardware
from examples.benchmarks.table import markdown_table


def make_parser(description: str | None, rounds: int = 25) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--rounds", type=_positive, default=rounds, help="timed rounds (default: %(default)s)"
    )
    parser.add_argument("--tiny", action="store_true", help="only check that it runs: the figures are noise")
    return parser


def progress(message: str) -> None:
    """Goes to stderr, which leaves stdout as a Markdown page."""
    print(message, file=sys.stderr, flush=True)


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], hardware: str | None = None
) -> None:
    hardware = hardware or describe_hardware(torch.device("cpu"))
    print(f"### {title}\n\n{hardware}\n\n{markdown_table(header, rows)}\n", flush=True)


def sameness(identical: bool) -> str:
    return "identical" if identical else "DIFFERENT"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
