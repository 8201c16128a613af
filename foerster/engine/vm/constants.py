"""A tape's constants, which threads share. Large ones are read where they already lie."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import LARGE, address_of, aligned, aligned_zeros, padded

# A place is a region's number, times this, plus an offset. Region 0 is a thread's own arena.
REGION = 1 << 40
_WORTH_BORROWING = 8 * WIDTH  # a shorter part is copied, to lie beside the other constants


class Pool:
    """Region 1 holds copies. Each later one is the whole of a large array that the graph holds."""

    def __init__(self) -> None:
        self.size = 0
        self._copies: dict[Hashable, tuple[int, np.ndarray, bool]] = {}
        self._lenders: dict[int, tuple[int, np.ndarray]] = {}

    def copy(self, key: Hashable, array: np.ndarray, as_index: bool = False) -> int:
        """The place of a copy. An index takes 32-bit integers, and a single number a vector."""
        if (key, as_index) not in self._copies:
            start = aligned(self.size, array.size)
            self._copies[key, as_index] = start, array, as_index
            self.size = start + padded(array.size) // (1 + as_index) + WIDTH * (array.size != 1)
            self.size = padded(self.size)
        return REGION + self._copies[key, as_index][0]

    def borrow(self, array: np.ndarray) -> int | None:
        """The place of a part of a large array, if the whole has room for a sweep's overrun."""
        whole = array.base
        if not isinstance(whole, np.ndarray) or whole.size < LARGE or array.size < _WORTH_BORROWING:
            return None
        if whole.dtype != np.float64 or not whole.flags.forc or min(array.strides) < 0:
            return None
        start = (address_of(array) - address_of(whole)) // 8
        last = start + sum((n - 1) * step for n, step in zip(array.shape, array.strides)) // 8
        if last + WIDTH >= whole.size:
            return None
        region, _ = self._lenders.setdefault(id(whole), (2 + len(self._lenders), whole))
        return region * REGION + start

    def regions(self) -> tuple[np.ndarray, ...]:
        copies = aligned_zeros(self.size + WIDTH)
        for start, array, as_index in self._copies.values():
            target = copies[start:].view(np.int32) if as_index else copies[start:]
            if array.size == 1:
                target[:WIDTH] = array.item()
            else:
                target[: array.size].reshape(array.shape)[...] = array
        return copies, *(whole.ravel("K") for _, whole in self._lenders.values())
