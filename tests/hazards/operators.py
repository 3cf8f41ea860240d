"""Runs torch's own operator samples (OpInfo) with recompute forced and with offload forced.

    python -m tests.hazards.operators                  every sample of every operator
    python -m tests.hazards.operators --samples 2 sin  some of them

It is a program of its own because importing the samples changes torch's settings for the whole process.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import assert_identical, first_drops_unchecked, offloading, recomputing

VARIANTS = {
    "constant": "no input needs a gradient",
    "strided": "every input has gaps and an offset",
    "autocast": "the forward runs under autocast",
    "settings": "the forward has backend flags and a default dtype of its own",
}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


@contextlib.contextmanager
def other_settings():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.backends.mkldnn.flags(enabled=False), torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def forward_scope(variant, device):
    if variant == "autocast":
        return torch.autocast(device.type, torch.bfloat16)
    return other_settings() if variant == "settings" else contextlib.nullcontext()


def is_dense(tensor):
    return tensor.layout is torch.strided


def run(function, sample, context, device, variant):
    """The gradients of the inputs, and each result as backward saw it."""
    leaves = []

    def activation(tensor):
        if not is_dense(tensor):
            return tensor.detach().clone()
        leaves.append(torch.nn.Parameter(tensor.detach(), tensor.requires_grad))
        if variant == "strided":
            return torch.stack([leaves[-1], leaves[-1]], -1)[..., 1]
        return leaves[-1].clone()

    def forward():
        first, args, kwargs = tree_map_only(
            torch.Tensor, activation, (sample.input, sample.args, sample.kwargs)
        )
        for result in tree_leaves(function(first, *args, **kwargs)):
            if torch.is_tensor(result) and is_dense(result):
                dtype = torch.promote_types(result.dtype, torch.float32)
                # The gradient of this leaf is the saved result itself, so no sum can hide a wrong bit.
                leaves.append(torch.ones(result.shape, dtype=dtype, device=result.device, requires_grad=True))
                yield (result * leaves[-1]).real.sum()

    torch.manual_seed(0)
    start = torch.ones((), device=device, requires_grad=True)
    with context:
        with forward_scope(variant, device):
            loss = sum(forward(), start * 1)
        loss.backward()
    return [leaf.grad for leaf in leaves], torch.rand(1, device=device)


def is_identical(actual, expected):
    try:
        assert_identical(actual, expected)
    except AssertionError:
        return False
    return True


def compare(run_in, schedulers, counts):
    """Yield what went wrong."""
    try:
        expected = run_in(contextlib.nullcontext())
    except Exception:
        counts["refused by plain autograd"] += 1
        return
    counts["samples"] += 1
    for way, scheduler in schedulers.items():
        try:
            actual = run_in(scheduler)
        except Exception as error:
            yield f"{way}: {error!r:.200}"
            continue
        counts[way] += getattr(scheduler.report(), f"{way}_bytes") > 0
        if is_identical(actual, expected):
            continue
        if all(is_identical(run_in(contextlib.nullcontext()), expected) for _ in range(8)):
            yield f"{way}: other bits"
        else:
            counts["not repeatable in plain autograd"] += 1


def sweep(operators, dtype, device, most_samples, variant):
    counts, failures = collections.Counter(), collections.defaultdict(list)
    schedulers = {"recomputed": recomputing(), "offloaded": offloading()}
    for operator in operators:
        if operator.name in UNINITIALISED or not operator.supports_dtype(dtype, device.type):
            continue
        counts["operators"] += 1
        needs_grad = operator.supports_autograd and dtype in operator.supported_backward_dtypes(device.type)
        samples = operator.sample_inputs(device, dtype, requires_grad=needs_grad and variant != "constant")
        for sample in itertools.islice(samples, most_samples):
            for suffix, function in (("", operator.op), ("_", operator.inplace_variant)):
                if function is not None:
                    run_in = functools.partial(run, function, sample, device=device, variant=variant)
                    for failure in compare(run_in, schedulers, counts):
                        failures[operator.full_name + suffix].append(failure)
    return counts, {name: f"{len(found)} times, first {found[0]}" for name, found in failures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators, as OpInfo names them; by default all")
    parser.add_argument("--samples", type=int, help="the most samples of each")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--variant", choices=VARIANTS, help="\n".join(map(": ".join, VARIANTS.items())))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)

    from torch.testing._internal.common_methods_invocations import op_db

    operators = [operator for operator in op_db if operator.name in options.names or not options.names]
    # The check of a site's first replay would quietly take away the very recipes that this is to find.
    with first_drops_unchecked():
        counts, failures = sweep(
            operators, getattr(torch, options.dtype), options.device, options.samples, options.variant
        )
    print(json.dumps({"counts": counts, "failures": failures}, indent=1))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
