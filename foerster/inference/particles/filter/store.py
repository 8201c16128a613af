"""A filter's particles, as its kernels see them."""

from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inner
from foerster.engine.native.memory import Pointer, at, pointer

# The first rows of the store. OLDER and NEWER label each particle's ancestor at two past times.
LOG_WEIGHT, WEIGHT, OLDER, NEWER, FIRST_VALUE = range(5)
# The running totals. The weights sum to TOTAL, and exp(log weight - NORM) sums to 1.
TICK, TOTAL, ESS, NORM, RESAMPLED, EVIDENCE = range(6)
# For the errors: the evidence's variance so far, the older families' concentration when that was
# last added to, and the fewest families that a static value had.
VARIANCE, BASE, FEWEST = range(6, 9)
# For the verdict: the variance lately added beyond what single weightings explain, how often the
# state was lost, the ticks at which that first and last began, and the relabellings still to come
# before it counts as found again.
EXCESS, LOSSES, FIRST_LOSS, LAST_LOSS, RECOVERING, TOTALS = range(9, 15)


class Swarm(NamedTuple):
    """The particles' memory. A row of `store` holds one number of every particle."""

    store: np.ndarray
    totals: np.ndarray
    sums: np.ndarray  # per block: Σw, Σw², and each watched value's mean and Σw(x - mean)²
    ancestors: np.ndarray
    offspring: np.ndarray  # like the store, for the rows that resampling moves
    scratch: np.ndarray
    size: int
    lanes: int
    key0: int
    key1: int
    scheme: int
    least_ess: float
    least_families: float


class Wiring(NamedTuple):
    """The rows of the store that a tape reads and writes, resampling moves and the history sees."""

    reads: np.ndarray
    writes: np.ndarray
    live: np.ndarray
    watched: np.ndarray
    may_resample: bool
    has_static: bool


@inner
def stored(s: Swarm, row: int, start: int) -> Pointer:
    return at(pointer(s.store), row * s.store.shape[1] + start)


@inner
def inherited(s: Swarm, row: int, start: int) -> Pointer:
    return at(pointer(s.offspring), row * s.store.shape[1] + start)
