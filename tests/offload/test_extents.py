import random

from offload.extents import Extents


def test_it_agrees_with_a_bitmap():
    choose, extents, bitmap, taken = random.Random(0), Extents(64), bytearray(64), []
    for _ in range(2000):
        if taken and choose.random() < 0.5:
            offset, size = taken.pop(choose.randrange(len(taken)))
            extents.give_back(offset, size)
            bitmap[offset : offset + size] = bytes(size)
        else:
            size = choose.randint(1, 12)
            lowest = bitmap.find(bytes(size))
            assert extents.take(size) == (None if lowest < 0 else lowest)
            if lowest >= 0:
                bitmap[lowest : lowest + size] = b"x" * size
                taken.append((lowest, size))
        assert extents.largest_bytes == max(map(len, bitmap.split(b"x")))
