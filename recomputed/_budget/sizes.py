"""Sizes and rates, as people type them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Sequence
from decimal import Decimal

_NUMBER = r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(i?)(b?)|(b|bytes?))?", re.IGNORECASE)
_SHARE = re.compile(_NUMBER + r"\s*%")
_PER_SECOND = re.compile(r"\s*/\s*s(ec(ond)?)?$", re.IGNORECASE)
_EXAMPLES = "Write a number of bytes, or text such as '8GiB' or '500MB'"


def parse_size(field: str, given: object) -> int | str:
    """Bytes, or a share such as `"80%"` that `resolve` turns into bytes later."""
    if isinstance(given, str) and (match := _SHARE.fullmatch(given.strip())):
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f"{field}={given!r} is out of range. A share is above 0% and at most 100%.")
        return f"{float(match[1]):g}%"
    return _parse_bytes(field, given)


def parse_rate(field: str, given: object) -> int:
    """Bytes a second."""
    rate = _parse_bytes(field, given, _PER_SECOND)
    if not rate:
        raise ValueError(f"{field}={given!r} would never finish a transfer. Write a rate such as '200MB/s'.")
    return rate


def resolve(size: int | str, whole_bytes: Callable[[], int]) -> int:
    return size if isinstance(size, int) else int(float(size[:-1]) / 100 * whole_bytes())


def format_bytes(nbytes: float) -> str:
    """Rounded up, so that a size quoted in an error is enough when it is typed back."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{math.ceil(nbytes / scale * 10) / 10:g} {unit}"
    return f"{nbytes:.0f} B"


def format_apart(first_bytes: int, second_bytes: int) -> tuple[str, str]:
    """Two sizes, in full if rounding would make them look the same."""
    first, second = format_bytes(first_bytes), format_bytes(second_bytes)
    return (first, second) if first != second else (f"{first_bytes} bytes", f"{second_bytes} bytes")


def format_sum(parts: Sequence[int], limit_bytes: int) -> tuple[str, str, list[str]]:
    """Their sum, a limit below it, and the parts. As printed, the parts add up and the sum is the larger."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        *tenths, limit = (math.ceil(nbytes / scale * 10) for nbytes in (*parts, limit_bytes))
        if limit >= 100 and math.ceil(sum(parts) / scale * 10) > limit:
            need, allowed, *texts = (f"{each / 10:g} {unit}" for each in (sum(tenths), limit, *tenths))
            return need, allowed, texts
    return f"{sum(parts)} bytes", f"{limit_bytes} bytes", [f"{nbytes} bytes" for nbytes in parts]


def _parse_bytes(field: str, given: object, suffix: re.Pattern[str] | None = None) -> int:
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"{field}={given!r} is a {type(given).__name__}, not a size. {_EXAMPLES}.")
    if str(given).lstrip().startswith("-"):
        raise ValueError(f"{field}={given!r} is negative. {_EXAMPLES}.")
    if not isinstance(given, str):
        number = float(given)
        if not number.is_integer() or (not isinstance(given, numbers.Integral) and 0 < number < 1024):
            raise ValueError(
                f"{field}={given!r} is ambiguous: it could be bytes, gigabytes or a share. "
                f"{_EXAMPLES}, or a share such as '80%'."
            )
        return int(number)

    text = suffix.sub("", given.strip()) if suffix else given.strip()
    match = _SIZE.fullmatch(text)
    if match is None:
        problem = "is ambiguous: a comma can mark decimals or thousands" if "," in text else "is not a size"
        raise ValueError(f"{field}={given!r} {problem}. {_EXAMPLES}.")
    digits, prefix, binary, byte, spelled_bytes = match.groups()
    amount = Decimal(digits)
    if prefix:
        # A bare "G" is binary, as it is for Docker and Slurm.
        amount *= (1000 if byte and not binary else 1024) ** ("kmgt".index(prefix.lower()) + 1)
    elif amount % 1 or (not spelled_bytes and 0 < amount < 2**20):
        raise ValueError(f"{field}={given!r} is ambiguous without a unit. {_EXAMPLES}.")
    return int(amount)
