"""Numbering the distinct rows of a table, in one pass over each column and little memory."""

import numpy as np

from foerster.engine.native.jit import brief_kernel
from foerster.engine.native.memory import address_of, integers
from foerster.engine.numeric.heap import buffer

_ODD = 0x2545F4914F6CDD1D  # a product with it stirs all of a number's bits into the high ones
_FIRST, _PARENT = range(2)


@brief_kernel
def _refine(sets: np.ndarray, column: int, step: int, found: np.ndarray, slots: np.ndarray) -> int:
    """Split the sets by the bits of a column, and return their number, or -1 if they overflow.

    A row of `found` is a set's first row and the set that it came from. `slots` is a hash table of
    sets, with -1 where it is empty.
    """
    bits, count = integers(column), 0
    for row in range(len(sets)):
        key, parent = bits[row * step], sets[row]
        slot = (((key ^ key >> 32) * _ODD + parent) * _ODD >> 33 & 0x7FFFFFFF) * len(slots) >> 31
        while slots[slot] >= 0 and not (
            found[slots[slot], _PARENT] == parent and bits[found[slots[slot], _FIRST] * step] == key
        ):
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if slots[slot] < 0:
            if count == len(found):
                return -1
            found[count, _FIRST], found[count, _PARENT], slots[slot] = row, parent, count
            count += 1
        sets[row] = slots[slot]
    return count


def number_rows(columns: list[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The first row of each set of identical rows, and each row's set; None if over `most` sets."""
    sets, count = np.zeros(len(columns[0]), np.int32), 0
    found, slots = buffer(most).view(np.int32).reshape(most, 2), buffer(most).view(np.int32)
    for column in columns:
        slots[:] = -1
        count = _refine(sets, address_of(column), column.strides[0] // 8, found, slots)
        if count < 0:
            return None
    return found[:count, _FIRST].astype(np.intp), sets
