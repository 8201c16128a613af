"""A filter's particles, as its kernels see them."""

from typing import NamedTuple

import numpy as np

from foerster.engine.jit import inner
from foerster.engine.memory import Pointer, at, pointer

# The first rows of the store. OLDER and NEWER label each particle's ancestor at two past times.
LOG_WEIGHT, WEIGHT, OLDER, NEWER, FIRST_VALUE = range(5)
# The running totals. The weights sum to TOTAL, and exp(log weight - NORM) sums to 1.
TICK, TOTAL, ESS, NORM, RESAMPLED, EVIDENCE = range(6)
# For the errors: the evidence's variance up to the last resampling, the older families'
# concentration just after it, the fewest families that a static value had, and the lowest ESS.
VARIANCE, BASE, FEWEST, LOWEST, TOTALS = range(6, 11)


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
