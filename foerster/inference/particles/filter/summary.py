"""A filter's weights after a step, and that step's row of the history."""

import math

import numpy as np

from foerster.engine.native.jit import inner
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, fma, sweep, where
from foerster.engine.native.memory import Pointer, at, pointer
from foerster.engine.numeric.elementary import ROUNDER
from foerster.engine.numeric.scalars import log
from foerster.engine.numeric.vectors import largest
from foerster.inference.particles.filter.store import (
    ESS,
    EVIDENCE,
    LOG_WEIGHT,
    NORM,
    RESAMPLED,
    TICK,
    TOTAL,
    WEIGHT,
    Swarm,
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
def weigh(s: Swarm, wiring: Wiring, block: int, shift: float) -> None:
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
def _over_blocks(s: Swarm, column: int) -> float:
    total = 0.0
    for block in range(len(s.sums)):
        total += s.sums[block, column]
    return total


@inner
def _describe(s: Swarm, k: int, out: Pointer) -> None:
    """The mean and sd of one watched value."""
    mean, squares, total = 0.0, _over_blocks(s, 2 * k + 3), s.totals[TOTAL]
    for block in range(len(s.sums)):
        mean += s.sums[block, 0] / total * s.sums[block, 2 * k + 2]
    for block in range(len(s.sums)):
        gap = s.sums[block, 2 * k + 2] - mean
        squares += s.sums[block, 0] * gap * gap
    out[0], out[1] = mean, math.sqrt(squares / total)


@sweep
def _find_bins(
    bins: Cursor, x: Cursor, mean: Lanes, sd: Lanes, weights: Cursor, unit: Lanes
) -> None:
    """Each particle's bin in the low bits, under its weight as a whole number of units."""
    place = fma(x.get() - mean, BINS / (2 * _REACH) / sd, (BINS - 1) / 2)
    place = where(place > 0.0, place, 0.0)
    place = where(place < BINS - 1.0, place, BINS - 1.0) + ROUNDER
    units = fma(weights.get(), unit, 2.0**52).reinterpret()
    bins.set(units << 12 | place.reinterpret() & BINS - 1)


@inner
def add_to_bins(s: Swarm, wiring: Wiring, block: int, summary: Pointer, bins: Pointer) -> None:
    """Add a block to one thread's histograms. Whole numbers add up the same in any order."""
    start, stride = block * s.lanes, max(1, int(s.totals[ESS] / _ENOUGH))
    stride = stride if stride < WIDTH else stride & -WIDTH
    n, weights = min(s.lanes, s.size - start), stored(s, WEIGHT, start)
    places, unit = at(pointer(s.ancestors), start), 2.0**48 / s.totals[TOTAL]
    for k in range(len(wiring.watched)):
        x, own = stored(s, wiring.watched[k], start), at(bins, k * BINS)
        mean, sd = summary[PER_STEP + PER_VALUE * k], summary[PER_STEP + PER_VALUE * k + 1]
        for i in range(0, n, max(stride, WIDTH)):
            _find_bins(1, at(places, i), at(x, i), mean, sd, at(weights, i), unit)
        for i in range(0, n, stride):
            own[places[i] & BINS - 1] += places[i] >> 12


@inner
def read_quantiles(bins: np.ndarray, k: int, out: Pointer) -> None:
    """Interpolate in the sum of the threads' histograms, and empty them."""
    mean, sd, whole, mass = out[0], out[1], at(pointer(bins), k * BINS), 0
    for thread in range(1, len(bins)):
        for b in range(BINS):
            whole[b] += bins[thread, k, b]
            bins[thread, k, b] = 0
    for b in range(BINS):
        mass += whole[b]
    below, b = 0, 0
    for q in range(len(_LEVELS)):
        while b < BINS - 1 and below + whole[b] < _LEVELS[q] * mass:
            below, b = below + whole[b], b + 1
        place = b + (_LEVELS[q] * mass - below) / whole[b]
        out[2 + q] = mean + sd * _REACH * (2 * place / BINS - 1) if 0 < sd < math.inf else mean
    for b in range(BINS):
        whole[b] = 0


@inner
def summarise(s: Swarm, wiring: Wiring, out: Pointer) -> bool:
    """Finish a step and write its row of the history, unless no weight is left."""
    totals, shift = s.totals, 0.0
    if not 1e-100 < _over_blocks(s, 0) < 1e100:  # only then is the search for a maximum needed
        shift = largest(s.size, stored(s, LOG_WEIGHT, 0))
        if not abs(shift) < math.inf:
            return False
        for block in range(len(s.sums)):
            weigh(s, wiring, block, shift)
    total = totals[TOTAL] = _over_blocks(s, 0)
    out[0] = totals[ESS] = total * total / _over_blocks(s, 1)
    out[1] = totals[NORM] = shift + log(total)
    out[2] = totals[RESAMPLED]
    for k in range(len(wiring.watched)):
        _describe(s, k, at(out, PER_STEP + PER_VALUE * k))
    totals[EVIDENCE] += out[1]
    totals[TICK] += 1
    return True
