"""How a running kernel and the thread that watches it talk: through one row of integers."""

from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inlined
from foerster.engine.native.memory import integers

# Whether to stop, the results made, and the steps on the way that give none, as in warm-up.
STOP, DONE, STEPS = range(3)
_ROW = 16  # a cache line to spare, so that counting does not slow another thread


def new_signals() -> np.ndarray:
    return np.zeros(_ROW, np.int64)


class Link(NamedTuple):
    """A chain's random stream, the address of its signals, and the one that counts its moves."""

    key0: int
    key1: int
    chain: int
    signals: int
    counter: int


@inlined
def is_stopped(link: Link) -> bool:
    return integers(link.signals)[STOP] != 0


@inlined
def count_one(link: Link) -> None:
    integers(link.signals)[link.counter] += 1
