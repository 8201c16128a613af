"""The particle filter's kernel: resample if the weights call for it, move, weigh and summarise.

Particles move in blocks that fit the fastest cache. Each block has its own random numbers and its
own partial sums, so it makes no difference which thread moves it.
"""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine import atomics, vectors
from foerster.engine.elementary import ROUNDER
from foerster.engine.interpreter import Handle, run, set_clock
from foerster.engine.jit import inner, kernel
from foerster.engine.lanes import Cursor, Lanes, sweep, where
from foerster.engine.memory import Pointer, at, bits_of, doubles, pointer
from foerster.engine.scalars import fma, log
from foerster.engine.vectors import copy, fill
from foerster.inference.resampling import choose_ancestors, exponentiate, largest

# The first rows of the store. OLDER and NEWER label each particle's ancestor at two past times.
LOG_WEIGHT, WEIGHT, OLDER, NEWER, FIRST_VALUE = range(5)
# The running totals. The weights sum to TOTAL, and exp(log weight - NORM) sums to 1.
TICK, TOTAL, ESS, NORM, RESAMPLED, EVIDENCE = range(6)
# For the errors: the evidence's variance up to the last resampling, the older families'
# concentration just after it, the fewest families that a static value had, and the lowest ESS.
VARIANCE, BASE, FEWEST, LOWEST, TOTALS = range(6, 11)
# A row of the history: ESS, evidence increment, resampled; then each value's mean, sd, quantiles.
PER_STEP, PER_VALUE = 3, 5
_LEVELS = (0.05, 0.5, 0.95)
# What the threads tell each other, a cache line apart: the passes over the blocks that have begun,
# the blocks finished, the present pass's job, when to stop, and the tickets taken of each thread's
# share. A job is the number of a step, or that of copying the ancestors.
_LINE, _INHERIT = 8, -1
_BEGUN, _FINISHED, _JOB, CLOSED, _TAKEN = range(0, 5 * _LINE, _LINE)
BINS = 64
_REACH = 4.5  # by Cantelli's inequality, the 5% and 95% quantiles lie within 4.36 sd of the mean
_ENOUGH = 2000  # effective particles for a histogram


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


@sweep
def _reweigh(log_weights: Cursor, increments: Cursor, norm: Lanes) -> None:
    log_weights.set(log_weights.get() - norm + increments.get())


@sweep
def _first_moment(weights: Cursor, x: Cursor) -> Lanes:
    return where(weights.get() > 0.0, weights.get() * x.get(), 0.0)


@sweep
def _second_moment(weights: Cursor, x: Cursor, mean: Lanes) -> Lanes:
    gap = x.get() - mean
    return where(weights.get() > 0.0, weights.get() * (gap * gap), 0.0)


@sweep
def _find_bins(bins: Cursor, x: Cursor, low: Lanes, scale: Lanes) -> None:
    place = (x.get() - low) * scale - 0.5
    place = where(place > 0.0, place, 0.0)
    bins.set((where(place < BINS - 1.0, place, BINS - 1.0) + ROUNDER).reinterpret() & BINS - 1)


@inner
def _row(s: Swarm, row: int, start: int) -> Pointer:
    return at(pointer(s.store), row * s.store.shape[1] + start)


@inner
def _offspring(s: Swarm, row: int, start: int) -> Pointer:
    return at(pointer(s.offspring), row * s.store.shape[1] + start)


@inner
def _concentration(n: int, labels: Pointer, weights: Pointer, total: float) -> float:
    """The sum of the squared shares of weight that families hold. Kin are adjacent."""
    run = weights[0]
    squares = run * run
    for i in range(1, n):  # products, where choices would be branches that nobody can predict
        kin, before = 1.0 * (labels[i] == labels[i - 1]), run
        run = fma(kin, before, weights[i])
        squares += weights[i] * fma(kin, before, run)
    return squares / (total * total)


@inner
def _equal_concentration(n: int, row: Pointer) -> float:
    """`_concentration` for equal weights, in whole numbers, which is far quicker."""
    labels, earlier_kin, pairs = bits_of(row), 0, 0
    for i in range(1, n):
        earlier_kin = (earlier_kin + 1) & -int(labels[i] == labels[i - 1])
        pairs += earlier_kin
    return (2 * pairs + n) / (n * n)


@inner
def _choose(s: Swarm) -> None:
    """Choose ancestors, and add what the last weightings did to the evidence's variance."""
    totals, ancestors = s.totals, pointer(s.ancestors)
    crowding = _concentration(s.size, _row(s, OLDER, 0), _row(s, WEIGHT, 0), totals[TOTAL])
    totals[VARIANCE] += log((1 - min(totals[BASE], 0.95)) / (1 - min(crowding, 0.95)))
    choose_ancestors(
        ancestors, s.size, _row(s, WEIGHT, 0), s.size, totals[TOTAL],
        s.scheme, ~s.key0, s.key1, int(totals[TICK]), pointer(s.scratch),
    )  # fmt: skip
    for i in range(s.size, len(s.sums) * s.lanes):  # the lanes that pad the last block
        ancestors[i] = ancestors[s.size - 1]
    totals[NORM] = log(float(s.size))


@inner
def _inherit(s: Swarm, wiring: Wiring, block: int) -> None:
    ancestors = at(pointer(s.ancestors), block * s.lanes)
    for k in range(len(wiring.live)):
        old, new = _row(s, wiring.live[k], 0), _offspring(s, wiring.live[k], block * s.lanes)
        for i in range(s.lanes):
            new[i] = old[ancestors[i]]


@inner
def _relabel(s: Swarm, wiring: Wiring) -> None:
    """When the newer families have grown few, they become the older ones."""
    older, newer = _offspring(s, OLDER, 0), _offspring(s, NEWER, 0)
    crowding = _equal_concentration(s.size, newer)
    if wiring.has_static:  # a static value never forgets its ancestor, so the labels must stay
        s.totals[FEWEST] = min(s.totals[FEWEST], 1 / crowding)
    elif crowding * s.least_families > 1:
        for i in range(len(s.sums) * s.lanes):
            older[i], newer[i] = newer[i], i
    s.totals[BASE] = _equal_concentration(s.size, older)


@inner
def _weigh(s: Swarm, wiring: Wiring, block: int, shift: float) -> None:
    start = block * s.lanes
    n, weights = min(s.lanes, s.size - start), _row(s, WEIGHT, start)
    total, s.sums[block, 1] = exponentiate(n, weights, _row(s, LOG_WEIGHT, start), shift)
    s.sums[block, 0] = total
    for k in range(len(wiring.watched)):
        x = _row(s, wiring.watched[k], start)
        mean = _first_moment(n, weights, x) / total if total > 0 else 0.0
        s.sums[block, 2 * k + 2] = mean
        s.sums[block, 2 * k + 3] = _second_moment(n, weights, x, mean)


@inner
def _move(tape: Handle, s: Swarm, wiring: Wiring, block: int) -> None:
    """The tape's output is each particle's log weight increment, and then its new values."""
    start, lanes = block * s.lanes, s.lanes
    source, result = doubles(tape.input), doubles(tape.output)
    if s.totals[RESAMPLED]:
        for k in range(len(wiring.live)):
            copy(lanes, _row(s, wiring.live[k], start), _offspring(s, wiring.live[k], start))
        fill(lanes, _row(s, LOG_WEIGHT, start), 0.0)
    for k in range(len(wiring.reads)):
        copy(lanes, at(source, k * lanes), _row(s, wiring.reads[k], start))
    set_clock(tape, s.key0, s.key1, int(s.totals[TICK]), block)
    run(tape)
    for k in range(len(wiring.writes)):
        copy(lanes, _row(s, wiring.writes[k], start), at(result, (k + 1) * lanes))
    _reweigh(lanes, _row(s, LOG_WEIGHT, start), result, s.totals[NORM])
    _weigh(s, wiring, block, 0.0)


@inner
def _over_blocks(s: Swarm, column: int) -> float:
    total = 0.0
    for block in range(len(s.sums)):
        total += s.sums[block, column]
    return total


@inner
def _describe(s: Swarm, x: Pointer, k: int, out: Pointer) -> None:
    """The mean and sd of one watched value, and its quantiles from a histogram."""
    mean, squares, total = 0.0, _over_blocks(s, 2 * k + 3), s.totals[TOTAL]
    for block in range(len(s.sums)):
        mean += s.sums[block, 0] / total * s.sums[block, 2 * k + 2]
    for block in range(len(s.sums)):
        gap = s.sums[block, 2 * k + 2] - mean
        squares += s.sums[block, 0] * gap * gap
    sd = math.sqrt(squares / total)
    out[0], out[1], out[2], out[3], out[4] = mean, sd, mean, mean, mean
    if not 0 < sd < math.inf:
        return
    weights, bins, width = _row(s, WEIGHT, 0), pointer(s.scratch), 2 * _REACH * sd / BINS
    low, scale = mean - _REACH * sd, 1 / width
    fill(BINS, bins, 0.0)
    stride, places = max(1, int(s.totals[ESS] / _ENOUGH)), pointer(s.ancestors)
    if stride == 1:
        _find_bins(s.size, places, x, low, scale)
    for i in range(0, s.size if stride > 1 else 0, stride):
        _find_bins(1, at(places, i), at(x, i), low, scale)
    for i in range(0, s.size, stride):
        bins[places[i]] += weights[i]
    mass = vectors.total(BINS, bins)
    below, b = 0.0, 0
    for q in range(len(_LEVELS)):
        while b < BINS - 1 and below + bins[b] < _LEVELS[q] * mass:
            below, b = below + bins[b], b + 1
        out[2 + q] = low + width * (b + (_LEVELS[q] * mass - below) / bins[b])


@inner
def _summarise(s: Swarm, wiring: Wiring, out: Pointer) -> bool:
    """Finish a step and write its row of the history, unless no weight is left."""
    totals, shift = s.totals, 0.0
    if not 1e-100 < _over_blocks(s, 0) < 1e100:  # only then is the search for a maximum needed
        shift = largest(_row(s, LOG_WEIGHT, 0), s.size)
        if not abs(shift) < math.inf:
            return False
        for block in range(len(s.sums)):
            _weigh(s, wiring, block, shift)
    total = totals[TOTAL] = _over_blocks(s, 0)
    out[0] = totals[ESS] = total * total / _over_blocks(s, 1)
    out[1] = totals[NORM] = shift + log(total)
    out[2] = totals[RESAMPLED]
    for k in range(len(wiring.watched)):
        place = PER_STEP + PER_VALUE * k
        _describe(s, _row(s, wiring.watched[k], 0), k, at(out, place))
    totals[EVIDENCE] += out[1]
    totals[LOWEST] = min(totals[LOWEST], out[0])
    totals[TICK] += 1
    return True


@inner
def _take_blocks(
    tape: Handle, s: Swarm, wiring: Wiring, rows: np.ndarray, board: Pointer, own: int, threads: int
) -> None:
    """Work on the blocks on offer: first this thread's share, which its cache holds, then others'.

    A share's tickets are numbered on through all the passes.
    """
    data, finished = at(doubles(tape.input), len(wiring.reads) * s.lanes), 0
    passes = atomics.read(at(board, _BEGUN))
    for turn in range(threads):
        share = (own + turn) % threads
        first, taken = share * len(s.sums) // threads, at(board, _TAKEN + share * _LINE)
        length = (share + 1) * len(s.sums) // threads - first
        while True:
            ticket = atomics.read(taken)
            if ticket >= passes * length:
                break
            if not atomics.claim(taken, ticket):
                continue
            if board[_JOB] == _INHERIT:
                _inherit(s, wiring, first + ticket % length)
            else:
                for column in range(rows.shape[1]):
                    data[column] = rows[board[_JOB], column]
                _move(tape, s, wiring, first + ticket % length)
            finished += 1
    if finished:
        atomics.add(at(board, _FINISHED), finished)


def notices(threads: int) -> np.ndarray:
    return np.zeros(_TAKEN + threads * _LINE, np.int64)


@kernel
def advance(
    tape: Handle, s: Swarm, wiring: Wiring, rows: np.ndarray, history: np.ndarray,
    notices: np.ndarray, own: int,
) -> int:  # fmt: skip
    """Take a step for each row, and return how many left any weight.

    Thread 0 leads. Any others only take blocks, until `notices[CLOSED]` is set. They spin between
    passes, since waking a thread takes as long as moving tens of thousands of particles.
    """
    board, threads = pointer(notices), (len(notices) - _TAKEN) // _LINE
    while own and not atomics.read(at(board, CLOSED)):
        _take_blocks(tape, s, wiring, rows, board, own, threads)
    for step in range(0 if own else len(rows)):
        s.totals[RESAMPLED] = wiring.may_resample and s.totals[ESS] < s.least_ess
        for job in (_INHERIT, step):
            if job == _INHERIT and not s.totals[RESAMPLED]:
                continue
            if job == _INHERIT:
                _choose(s)
            elif s.totals[RESAMPLED]:
                _relabel(s, wiring)
            board[_JOB] = job
            due = (atomics.add(at(board, _BEGUN), 1) + 1) * len(s.sums)
            while atomics.read(at(board, _FINISHED)) < due:
                _take_blocks(tape, s, wiring, rows, board, own, threads)
        if not _summarise(s, wiring, at(pointer(history), step * history.shape[1])):
            return step
    return len(rows)
