"""A filter's weights after a step, and that step's row of the history."""

import math

from foerster.engine.native.jit import inner
from foerster.engine.native.lanes import Cursor, Lanes, sweep, where
from foerster.engine.native.memory import Pointer, at, pointer
from foerster.engine.numeric import vectors
from foerster.engine.numeric.scalars import log
from foerster.engine.numeric.vectors import fill, largest
from foerster.inference.particles.filter.store import (
    LOG_WEIGHT,
    WEIGHT,
    Store,
    Wiring,
    stored,
)
from foerster.inference.particles.resampling import exponentiate

# A row of the history: ESS, evidence increment, resampled; then each value's mean, sd, quantiles.
PER_STEP, PER_VALUE = 3, 5
_LEVELS = (0.05, 0.5, 0.95)
BINS = 64
_REACH = 4.5  # by Cantelli's inequality, the 5% and 95% quantiles lie within 4.36 sd of the mean
_ENOUGH = 2000  # effective particles for a histogram


@sweep
def _first_moment(weights: Cursor, x: Cursor) -> Lanes:
    return where(weights.get() > 0.0, weights.get() * x.get(), 0.0)


@sweep
def _second_moment(weights: Cursor, x: Cursor, mean: Lanes) -> Lanes:
    gap = x.get() - mean
    return where(weights.get() > 0.0, weights.get() * (gap * gap), 0.0)


@inner
def weigh(s: Store, wiring: Wiring, block: int, shift: float) -> None:
    start = block * s.lanes
    n, weights = min(s.lanes, s.size - start), stored(s, WEIGHT, start)
    total, s.sums[block, 1] = exponentiate(n, weights, stored(s, LOG_WEIGHT, start), shift)
    s.sums[block, 0] = total
    for k in range(len(wiring.watched)):
        x = stored(s, wiring.watched[k], start)
        mean = _first_moment(n, weights, x) / total if total > 0 else 0.0
        s.sums[block, 2 * k + 2] = mean
        s.sums[block, 2 * k + 3] = _second_moment(n, weights, x, mean)


@inner
def _over_blocks(s: Store, column: int) -> float:
    total = 0.0
    for block in range(len(s.sums)):
        total += s.sums[block, column]
    return total


@inner
def _describe(s: Store, k: int, out: Pointer) -> None:
    """Write the mean and sd of one watched value."""
    mean, squares, total = 0.0, _over_blocks(s, 2 * k + 3), s.totals[0].total
    for block in range(len(s.sums)):
        mean += s.sums[block, 0] / total * s.sums[block, 2 * k + 2]
    for block in range(len(s.sums)):
        gap = s.sums[block, 2 * k + 2] - mean
        squares += s.sums[block, 0] * gap * gap
    out[0], out[1] = mean, math.sqrt(squares / total)


@inner
def _quantiles(s: Store, x: Pointer, out: Pointer) -> None:
    """Write quantiles after the mean and sd in `out`, by interpolating in a histogram."""
    mean, sd, bins, weights = out[0], out[1], pointer(s.scratch), stored(s, WEIGHT, 0)
    fill(BINS, bins, 0.0)
    per_unit = BINS / (2 * _REACH) / sd
    for i in range(0, s.size, max(1, int(s.totals[0].ess / _ENOUGH))):
        place = (x[i] - mean) * per_unit + BINS / 2
        bins[int(min(place, BINS - 1.0) if place > 0 else 0.0)] += weights[i]
    mass, below, b = vectors.total(BINS, bins), 0.0, 0
    for q in range(len(_LEVELS)):
        while b < BINS - 1 and below + bins[b] < _LEVELS[q] * mass:
            below, b = below + bins[b], b + 1
        place = b + (_LEVELS[q] * mass - below) / bins[b]
        out[2 + q] = mean + sd * _REACH * (2 * place / BINS - 1) if 0 < sd < math.inf else mean


@inner
def summarise(s: Store, wiring: Wiring, out: Pointer) -> bool:
    """Whether any weight is left. If so, the step's totals and row of history are written."""
    totals, shift = s.totals[0], 0.0
    if not 1e-100 < _over_blocks(s, 0) < 1e100:  # only then is the search for a maximum needed
        shift = largest(s.size, stored(s, LOG_WEIGHT, 0))
        if not abs(shift) < math.inf:
            return False
        for block in range(len(s.sums)):
            weigh(s, wiring, block, shift)
    total = totals.total = _over_blocks(s, 0)
    out[0] = totals.ess = total * total / _over_blocks(s, 1)
    out[1] = totals.norm = shift + log(total)
    out[2] = totals.resampled
    for k in range(len(wiring.watched)):
        _describe(s, k, at(out, PER_STEP + PER_VALUE * k))
        _quantiles(s, stored(s, wiring.watched[k], 0), at(out, PER_STEP + PER_VALUE * k))
    totals.evidence += out[1]
    totals.tick += 1
    return True
