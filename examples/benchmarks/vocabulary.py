"""The bytes that each logit takes in a Hugging Face model with its own loss, and the step's time.

Bytes for each logit are the whole peak above the idle model, divided by their number. So the model is narrow,
and the loss is most of its step. The reference Llama shows what the loss costs beside real layers.
The plain row's time is the control.
The exit status is 1 if any gradients differ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.measuring import (
    CONTROL,
    PLAIN,
    measure_memory,
    measure_time,
    required,
    same_gradients,
)
from examples.benchmarks.methods import Method, Plain, Scheduled
from examples.benchmarks.models import REFERENCE, build_llama_of
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio
from examples.benchmarks.workload import Workload

_NARROW = replace(REFERENCE, layers=2, hidden=32, intermediate=64, heads=2)
_MODELS = {
    "narrow, fp32": (_NARROW, torch.float32),
    "narrow, bf16": (_NARROW, torch.bfloat16),
    "reference, fp32": (REFERENCE, torch.float32),
}
_HEADER = ["Model", "Method", "Peak MiB", "Bytes a logit", "Time", "Gradients"]


def _build(model: str, vocabulary: int, length: int) -> Workload:
    size, dtype = _MODELS[model]
    workload = build_llama_of(replace(size, vocabulary=vocabulary, length=length))
    workload.model.to(dtype)
    return workload


def _measure(model: str, vocabulary: int, length: int, rounds: int) -> tuple[list[list[str]], bool]:
    build, logits = partial(_build, model, vocabulary, length), REFERENCE.sequences * length * vocabulary
    # Room for all that is saved, and not for the loss's three tensors.
    methods: dict[str, Method] = {
        PLAIN: Plain(),
        "scheduled": Scheduled({"activations": build().saved_bytes() + 2 * logits}),
    }
    trials = {
        name: required(measure_memory(f"{model}, {name}", build, m), name) for name, m in methods.items()
    }
    seconds = measure_time({name: (build, method) for name, method in methods.items()}, rounds)
    identical = same_gradients(trials["scheduled"], trials[PLAIN])
    rows = [
        [
            *(
                model,
                name,
                f"{(peak := trial.peak.above_idle_bytes) / MiB:.0f}",
                f"{peak / logits:.2f}" * ("narrow" in model),
            ),
            f"{paired_ratio(seconds[CONTROL if name == PLAIN else name], seconds[PLAIN]):.3f}",
            sameness(identical or name == PLAIN),
        ]
        for name, trial in trials.items()
    ]
    return rows, identical


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=11)
    parser.add_argument("--model", action="append", choices=_MODELS, help="can be repeated (default: all)")
    args = parser.parse_args(argv)
    vocabulary, length = (4096, 64) if args.tiny else (32_000, 512)
    results = [_measure(model, vocabulary, length, args.rounds) for model in args.model or _MODELS]
    print_table("A large vocabulary", _HEADER, [row for rows, _ in results for row in rows])
    return 0 if all(identical for _, identical in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
