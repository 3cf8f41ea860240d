"""The errors for a saved tensor that cannot be had again, or that has come back as something else."""

from __future__ import annotations

import logging

import torch
from torch.utils.checkpoint import CheckpointError

from offload import OffloadError
from recomputed._budget.sizes import format_bytes
from recomputed._graph.log import ValueInfo
from recomputed._graph.opaque import OpaqueCode

_log = logging.getLogger("recomputed")

_UNSEEN_WRITES = (
    "A fused optimizer, .data, NumPy and pointers write with no new version. Write weights and inputs after "
    "the last backward, or by torch ops inside the scheduler's block and outside backward, where the old "
    "values are copied first."
)


def graph_is_gone() -> CheckpointError:
    return CheckpointError(
        "This graph's saved tensors are gone: the scheduler let go of them when their step ended in "
        "an exception, or they belong to the parent process. Run the forward again."
    )


def step_has_failed() -> CheckpointError:
    return CheckpointError(
        "This step has failed, and the scheduler has let go of its tensors. "
        "Leave the `with` block, and run the step again."
    )


def lost(label: object, fault: str | None) -> Exception:
    if fault is not None:
        return OffloadError(
            f"A saved result of {label} could not be read back, and cannot be rebuilt: {fault} "
            "Check the disk, then run the step again."
        )
    return CheckpointError(
        f"A saved result of {label} was lost when an earlier backward failed. Run the forward again."
    )


def weight_was_written(label: object, weight: torch.Tensor) -> CheckpointError:
    return CheckpointError(
        f"A saved result of {label} was dropped, and cannot be rebuilt: a parameter of shape "
        f"{tuple(weight.shape)} that it was made from has been modified in place or freed since the forward. "
        "Update parameters after backward, or do it inside the scheduler's block and outside backward, where "
        "the old values are copied first."
    )


def weight_is_sharded(label: object, module: str) -> CheckpointError:
    place = f" in {module}" * bool(module)
    return CheckpointError(
        f"A saved result of {label}{place} was dropped, and cannot be rebuilt: FSDP2 "
        "has not gathered the weights that it was made from. Have backward reach a sharded module through "
        "what that module returns, or pass the module to recomputed.never_recompute()."
    )


def input_was_written(label: object, nbytes: int) -> CheckpointError:
    return CheckpointError(
        f"A saved result of {label} was dropped, and cannot be rebuilt: an input of {format_bytes(nbytes)} "
        "that it was made from has been modified in place since the forward, out of the scheduler's sight. "
        "Write it after backward, or inside the scheduler's block and outside backward, where the old values "
        "are copied first. Or pass the model a clone."
    )


def source_was_written(weight: torch.Tensor | None) -> CheckpointError:
    what = "a tensor" if weight is None else f"a parameter of shape {tuple(weight.shape)}"
    return CheckpointError(
        f"A dropped tensor cannot be rebuilt: {what} that it was made from has been modified in place since "
        f"the forward. {_UNSEEN_WRITES}"
    )


def written_during_prefetch() -> CheckpointError:
    return CheckpointError(
        "A parameter was modified in place while prefetch() may have been reading it. "
        "Wait for the prefetch first, or update parameters after backward."
    )


def other_size(label: object, nbytes: int, expected_bytes: int) -> CheckpointError:
    if isinstance(label, OpaqueCode):
        label.exclude("a replay made another size")
    return CheckpointError(
        f"A replay of {label} made {nbytes} bytes, and the forward made {expected_bytes}. Keep that tensor "
        "with a policy that returns MUST_SAVE."
    )


def note_refusal(label: object) -> None:
    _log.info("a replay of %s gave other bytes: its results are not recomputed", label)


def mismatch(info: ValueInfo, infos: list[ValueInfo]) -> CheckpointError:
    """The opaque code that may be to blame is not replayed again."""
    suspects = _suspects(info, infos)
    for code in suspects:
        code.exclude("a replay gave other bytes than the forward had")
    message = f"A replay of {info.label} gave other bytes than the forward had. "
    if suspects:
        return CheckpointError(
            f"{message}{' or '.join(map(str, suspects))} does not repeat itself, or writes tensors that it "
            "does not own. What it makes is no longer recomputed, so zero the gradients and run the step "
            "again. To have that from the start, pass it to recomputed.never_recompute()."
        )
    return CheckpointError(
        f"{message}Its kernel does not repeat itself, or that tensor or one that it was made from has been "
        f"written. {_UNSEEN_WRITES} Launch kernels from an autograd.Function. Results from that place in the "
        "program are no longer recomputed, so zero the gradients and run the step again."
    )


def _suspects(info: ValueInfo, infos: list[ValueInfo]) -> list[OpaqueCode]:
    """The opaque code that has made or had the nearest of its ancestors."""
    level, seen = [info], {info.index}
    while level and not any(each.opaque for each in level):
        makers = [infos[each.maker] for each in level if each.maker is not None and each.maker < len(infos)]
        parents = {index for maker in makers for index in maker.inputs} - seen
        seen |= parents
        level = [infos[index] for index in sorted(parents)]
    made = [each.label for each in level if isinstance(each.label, OpaqueCode)]
    return list(dict.fromkeys([*made, *(each.opaque for each in level if each.opaque)]))
