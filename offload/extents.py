"""Book-keeping for the free ranges of a file or a slab."""

from __future__ import annotations

import bisect

#: The unit of all space, and the alignment that direct I/O asks of addresses, offsets and lengths.
PAGE = 4096


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


class Extents:
    """Hands out the lowest range that fits, so that a file grows only when it must."""

    def __init__(self, nbytes: int) -> None:
        self._free = [(0, nbytes)] if nbytes else []  # (start, end): sorted, never touching

    @property
    def largest_bytes(self) -> int:
        return max((end - start for start, end in self._free), default=0)

    def take(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= nbytes:
                self._free[index : index + 1] = [(start + nbytes, end)] if start + nbytes < end else []
                return start
        return None

    def give_back(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + nbytes
        first = last = bisect.bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]

    def truncate(self, limit: int) -> None:
        """Forget the free space from `limit` on."""
        self._free = [(start, min(end, limit)) for start, end in self._free if start < limit]
