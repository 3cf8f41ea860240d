"""Fine-tune a Hugging Face language model on a text file, under a memory budget.

All weights are trained. The model is not edited, and the loop gains two lines: `scheduler.manage(...)` and
`with scheduler:`. Needs `recomputed[transformers]`.

    python examples/finetune.py
    python examples/finetune.py --checkpointing    # no scheduler: the same weights, in twice the memory
    python examples/finetune.py --plain            # neither
    python examples/finetune.py --state run.pt     # stop it at any time: the same command goes on from there
    python examples/finetune.py --text notes.txt --budget 4GiB --output tuned
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import ctypes
import hashlib
import math
import pickle
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from recomputed import BudgetError, MemoryBudget, RecomputeScheduler, Report

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET_FOR_DEFAULT_MODEL = "1350MiB"
DEFAULT_CPU_DISK = "80%"

DEFAULT_TEXT = """\
The ferry at Marrow Sound carries forty crates and not one more. Its keeper, Ilse Varga, has never asked for
a larger boat. Each morning the traders bring three hundred crates to the quay, and each evening all of them
want their goods back on the far shore, in the reverse of the order in which they left them.

Ilse sorts the crates into three heaps. The first heap rides with her, because its owners will be the first
to ask. The second goes by the mule track, which is slow but costs her nothing as long as the mules set out
early. The third heap she does not carry at all. It holds bread, rope and candles, things that anyone can
make again, so she writes down the recipe and leaves the goods to the gulls.

Her apprentice once asked why she did not send everything by mule. The track is narrow, she said, and a
trader who has to wait for a mule is no happier than one who has to wait for a loaf. He asked why she did
not make everything again. A candle takes a minute, she said, and a clock takes a month.

She keeps a ledger, and the ledger is never wrong about the weight on board. Her plan for the day is often
wrong: a mule goes lame, or a trader turns up with twice his usual load. Then she puts the plan in her
pocket, opens the ledger, and gives up whichever crate is the cheapest to replace for the room that it takes.

In thirty years no trader has been able to tell which heap his crate was in. The bread has the same crust,
the rope has the same number of strands, and the clock shows the same time. When she cannot promise that,
she keeps the crate beside her, and when there is no room to keep it, she says so before the boat leaves.
"""

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class InputError(Exception):
    """Something that the user can put right. The message says how."""


def train(model: Any, tokens: torch.Tensor, budget: MemoryBudget, args: argparse.Namespace) -> None:
    windows = tokens.unfold(0, args.length, 1)
    scheduler = None if args.checkpointing or args.plain else RecomputeScheduler(budget)
    manager = scheduler if budget.total is not None and args.manage else None
    if manager is None:
        model.to(args.device)
    else:
        # So far the weights are only mapped from their file. From here on they never have to fit at once.
        manager.manage(model, device=args.device)
    optimizer = torch.optim.AdamW(model.float().train().parameters(), lr=args.learning_rate, fused=True)
    if manager is not None:
        manager.manage(optimizer)
    if args.checkpointing:
        # Newer versions of transformers have the first name, and warn of the second.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    done = resume(args.state, model, optimizer) if args.state is not None and args.state.exists() else 0
    for step in range(done + 1, args.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (args.batch_size,))].to(args.device)
        with scheduler or contextlib.nullcontext():
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress = f"step {step}/{args.steps}  loss {loss.item():.4f}"
        seconds = time.perf_counter() - start
        print(f"{progress}  {seconds:.1f} s{describe(scheduler.report()) if scheduler else ''}", flush=True)
        if args.state is not None and step % args.save_every == 0:
            save(args.state, model, optimizer, step)
    if scheduler is not None:
        print(f"\n{scheduler.report()}")
    print(f"\nweights {digest_of(model)}, peak memory {peak_bytes(args.device) / 2**20:,.0f} MiB")


def save(path: Path, model: Any, optimizer: torch.optim.Optimizer, step: int) -> None:
    """The last file stays whole until this one is."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    state["random"] = (
        torch.get_rng_state(),
        torch.cuda.get_rng_state_all() if model.device.type == "cuda" else [],
    )
    unfinished = path.with_name(f"{path.name}.part")
    torch.save(state, unfinished)
    unfinished.replace(path)
    print(f"saved step {step} to {path}", flush=True)


def resume(path: Path, model: Any, optimizer: torch.optim.Optimizer) -> int:
    """Return how many steps are done."""
    try:
        state = torch.load(path, map_location="cpu", mmap=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    except BudgetError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError, pickle.UnpicklingError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"--state {path} is not from a run of this model ({cause}). Name another file."
        ) from error
    on_host, on_cards = state["random"]
    torch.set_rng_state(on_host)
    torch.cuda.set_rng_state_all(on_cards)
    print(f"resumed after step {state['step']}", flush=True)
    return int(state["step"])


def describe(report: Report) -> str:
    recomputed = f"recomputed {report.recomputed_bytes >> 20} MiB ({report.replays_ahead} replays ahead)"
    return f"  {recomputed}, offloaded {report.offloaded_bytes >> 20} MiB"


def digest_of(model: Any) -> str:
    """A hash of every bit of every weight."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        for part in weight.detach().flatten().split(1 << 20):
            on_host = part.clone().cpu()
            digest.update((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))
    return digest.hexdigest()[:16]


def peak_bytes(device: torch.device) -> int:
    """As the allocator or the system has it, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune(args: argparse.Namespace) -> None:
    # Whatever can be checked without the model is checked before it is downloaded.
    budget = make_budget(args)
    text = DEFAULT_TEXT if args.text is None else read_text(args.text, args.encoding)
    if args.output is not None:
        make_directory(args.output, "--output")
    if args.state is not None:
        make_directory(args.state.parent, "--state")

    torch.manual_seed(args.seed)
    tokenizer, model = load_model(args.model)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise InputError(f"the text is too short: it has {len(tokens)} token(s), and training needs 2.")
    positions = getattr(model.config, "max_position_embeddings", None) or args.length
    args.length = min(args.length, len(tokens), positions)

    print(f"{args.model} on {args.device}: {len(tokens)} tokens, {args.batch_size} x {args.length} a step")
    train(model, tokens, budget, args)
    if args.output is not None:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        print(f"\nSaved to {args.output}")


def make_budget(args: argparse.Namespace) -> MemoryBudget:
    total, activations, disk = args.budget, args.activations, args.disk
    if total is None and activations is None and args.model == DEFAULT_MODEL:
        total = BUDGET_FOR_DEFAULT_MODEL
    if disk is None:
        # A GPU offloads to host memory. A CPU has only the disk below it.
        disk = DEFAULT_CPU_DISK if args.device.type == "cpu" else 0
    try:
        return MemoryBudget(total=total, activations=activations, disk=disk, disk_dir=args.disk_dir)
    except ValueError as error:
        raise InputError(str(error)) from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text with Unix line ends. Without `encoding`, it is UTF-8 or has a byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    marked = (name for mark, name in ENCODINGS_BY_MARK.items() if data.startswith(mark))
    encoding = encoding or next(marked, "utf-8")
    remedy = "If it is text, name its encoding, such as --encoding cp1252 or --encoding utf-16-le."
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding.") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        byte = data[error.start]
        raise InputError(
            f"{path} is not {encoding}: line {line} has the byte {byte:#04x}. {remedy}"
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text: it has NUL characters. {remedy}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def make_directory(path: Path, option: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the {option} directory {path}: {error.strerror}.") from error


def load_model(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise InputError('this example needs transformers: pip install ".[transformers]"') from error
    try:
        # On a GPU, newer versions would otherwise download kernels and run them.
        model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", use_kernels=False)
        return AutoTokenizer.from_pretrained(name), model
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load --model {name}: {error}") from error


def usable_device(text: str) -> torch.device:
    try:
        device = torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Which one depends on how torch was built.
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from error
    if device.type not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: the scheduler runs on cpu and cuda")
    return device


def above(limit: int, convert: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not limit < (value := convert(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be more than {limit}, not {text}")
        return value

    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = "(default: %(default)s)"
    device = "cuda" if torch.cuda.is_available() else "cpu"

    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help=f"a name on the Hub, or a directory {default}")
    add("--text", type=Path, metavar="FILE", help="the text to learn (default: a short built-in story)")
    add("--encoding", help="of the text (default: by its byte order mark, or else UTF-8)")
    add("--output", type=Path, metavar="DIR", help="save the tuned model here (default: do not save)")
    add(
        "--state",
        type=Path,
        metavar="FILE",
        help="save the run here as it goes, and resume it if it is there",
    )
    add("--save-every", type=above(0, int), default=4, metavar="STEPS", help=f"with --state {default}")
    add("--device", type=usable_device, default=device, help=f"cpu, cuda or cuda:N {default}")

    add = parser.add_argument_group("memory, in sizes such as 512MiB, 8GB or 80%").add_argument
    add(
        "--budget",
        metavar="SIZE",
        help=f"for the whole process on the device (default: {BUDGET_FOR_DEFAULT_MODEL}; 90%% with --model)",
    )
    add("--activations", metavar="SIZE", help="for activations. With no --budget, nothing else is moved")
    add(
        "--disk",
        metavar="SIZE",
        help=f"for the disk; 0 for none (default: {DEFAULT_CPU_DISK}% of the free space, on a CPU)",
    )
    add("--disk-dir", metavar="DIR", help="where to put the files")
    add(
        "--no-manage",
        dest="manage",
        action="store_false",
        help="leave weights, gradients and optimizer state where they are",
    )

    comparisons = parser.add_argument_group("for comparison, with no scheduler")
    add = comparisons.add_mutually_exclusive_group().add_argument
    add("--checkpointing", action="store_true", help="checkpoint each layer")
    add("--plain", action="store_true", help="keep everything")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=above(0, int), default=8, help=f"optimizer steps {default}")
    add("--batch-size", type=above(0, int), default=2, help=f"sequences a step {default}")
    add("--length", type=above(1, int), default=256, help=f"tokens a sequence, at most {default}")
    add("--learning-rate", type=above(0, float), default=5e-5, help=f"of AdamW {default}")
    add("--seed", type=int, default=0, help=f"picks the batches {default}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        finetune(make_parser().parse_args(argv))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BudgetError as error:
        print(f"BudgetError: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
