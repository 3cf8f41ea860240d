"""Say what training a model will need on a GPU, from its config alone. It needs no GPU and no weights.

The model's real code and the real scheduler run on a model of a card, with fused AdamW.
"""

from __future__ import annotations

import argparse
import functools
import json
import logging
import re
import sys
from collections.abc import Sequence

import torch

from recomputed._budget.sizes import parse_size
from recomputed._forecast import model as models
from recomputed._forecast import page
from recomputed._forecast.search import forecast
from recomputed._native import build

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
# What CUDA itself takes of a card, outside torch's allocator.
_CONTEXT_SHARE, _MOST_CONTEXT_BYTES = 1 / 20, 1 << 30


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    usable_bytes = args.card - min(int(args.card * _CONTEXT_SHARE), _MOST_CONTEXT_BYTES)
    try:
        settings = models.read_config(args.model)
        config = models.parse_config(settings, args.tokens)
        question = page.Question(
            *(args.model.strip(), models.class_name(config), args.batch, args.tokens, args.dtype, args.lora),
            *(args.card, usable_bytes, models.routes_tokens(config), "quantization_config" in settings),
        )
        build.load()
        logging.getLogger("recomputed").setLevel(logging.ERROR)  # Its advice would be about the trials.
        make = functools.partial(models.build, config, args.dtype, args.lora)
        found = forecast(make, (args.batch, args.tokens), usable_bytes, _say)
    except (models.InputError, build.BuildError) as error:
        print(error, file=sys.stderr)
        return 2
    except Exception as error:  # The model's own code may raise anything.
        print(
            f"This model's code does not run without data ({type(error).__name__}: {error}). Check its "
            "config, name a model of the same shape, or run recomputed.estimate on the card.",
            file=sys.stderr,
        )
        return 2
    print(json.dumps(page.as_dict(question, found), indent=2) if args.json else page.as_text(question, found))
    return 0


def _say(text: str) -> None:
    print(f"forecast: {text}", file=sys.stderr, flush=True)


def _count(text: str) -> int:
    if re.fullmatch(r"\d+k", text.strip(), re.IGNORECASE):
        thousands = int(text.strip()[:-1])
        raise argparse.ArgumentTypeError(
            f"{text!r} is ambiguous. Write {thousands * 1024} or {thousands * 1000}."
        )
    if not re.fullmatch(r"\+?0*[1-9]\d*([,_]\d{3})*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text.replace(",", ""))


def _card(text: str) -> int:
    try:
        size = parse_size("card", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if isinstance(size, str) or size < 1 << 20:
        raise argparse.ArgumentTypeError(f"{text!r} is not the size of a card. Write one such as 24GiB.")
    return size


def _dtype(text: str) -> torch.dtype:
    if (dtype := _DTYPES.get(text.strip().lower().removeprefix("torch."))) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not supported. Write bfloat16, float16 or float32.")
    return dtype


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m recomputed forecast", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder with a config.json")
    parser.add_argument("--batch", type=_count, default=1, help="sequences in a micro-batch (default: 1)")
    parser.add_argument("--tokens", type=_count, required=True, help="tokens in each sequence")
    parser.add_argument("--card", type=_card, required=True, metavar="SIZE", help="its memory, such as 24GiB")
    parser.add_argument("--lora", type=_count, metavar="RANK", help="train adapters on every linear layer")
    parser.add_argument(
        "--dtype", type=_dtype, default=torch.bfloat16, help="of the weights (default: bfloat16)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser
