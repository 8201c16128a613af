"""The particle filter's kernel: resample if the weights call for it, move, weigh and summarise.

Particles move in blocks that fit the fastest cache. Each block has its own random numbers and its
own partial sums, so it makes no difference which thread moves it.
"""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine import atomics, scalars
from foerster.engine.elementary import ROUNDER
from foerster.engine.interpreter import Handle, run, set_clock
from foerster.engine.jit import inner, kernel
from foerster.engine.lanes import WIDTH, Cursor, Lanes, fma, sweep, where
from foerster.engine.memory import Pointer, at, bits_of, doubles, pointer
from foerster.engine.scalars import log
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
# with the present one's job and step; the blocks finished; when to stop; and the tickets taken of
# each thread's share.
_LINE = 8
_BEGUN, _FINISHED, CLOSED, _TAKEN = range(0, 4 * _LINE, _LINE)
_JOB, _STEP = _BEGUN + 1, _BEGUN + 2
_INHERIT, _MOVE, _BIN = range(3)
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
        run = scalars.fma(kin, before, weights[i])
        squares += weights[i] * scalars.fma(kin, before, run)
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
def _move(tape: Handle, s: Swarm, wiring: Wiring, block: int, data: Pointer) -> None:
    """The tape's output is each particle's log weight increment, and then its new values."""
    start, lanes = block * s.lanes, s.lanes
    source, result = doubles(tape.input), doubles(tape.output)
    if s.totals[RESAMPLED]:
        for k in range(len(wiring.live)):
            copy(lanes, _row(s, wiring.live[k], start), _offspring(s, wiring.live[k], start))
        fill(lanes, _row(s, LOG_WEIGHT, start), 0.0)
    for k in range(len(wiring.reads)):
        copy(lanes, at(source, k * lanes), _row(s, wiring.reads[k], start))
    for column in range(tape.input_size - len(wiring.reads) * lanes):
        source[len(wiring.reads) * lanes + column] = data[column]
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
def _bin(s: Swarm, wiring: Wiring, block: int, summary: Pointer, bins: Pointer) -> None:
    """Add a block to one thread's histograms. Whole numbers add up the same in any order."""
    start, stride = block * s.lanes, max(1, int(s.totals[ESS] / _ENOUGH))
    stride = stride if stride < WIDTH else stride & -WIDTH
    n, weights = min(s.lanes, s.size - start), _row(s, WEIGHT, start)
    places, unit = at(pointer(s.ancestors), start), 2.0**48 / s.totals[TOTAL]
    for k in range(len(wiring.watched)):
        x, own = _row(s, wiring.watched[k], start), at(bins, k * BINS)
        mean, sd = summary[PER_STEP + PER_VALUE * k], summary[PER_STEP + PER_VALUE * k + 1]
        for i in range(0, n, max(stride, WIDTH)):
            _find_bins(1, at(places, i), at(x, i), mean, sd, at(weights, i), unit)
        for i in range(0, n, stride):
            own[places[i] & BINS - 1] += places[i] >> 12


@inner
def _quantiles(bins: np.ndarray, k: int, out: Pointer) -> None:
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
        _describe(s, k, at(out, PER_STEP + PER_VALUE * k))
    totals[EVIDENCE] += out[1]
    totals[LOWEST] = min(totals[LOWEST], out[0])
    totals[TICK] += 1
    return True


class Task(NamedTuple):
    """A step for each of `rows`, with a row of `history`, and what the threads share."""

    rows: np.ndarray
    history: np.ndarray
    board: np.ndarray
    bins: np.ndarray  # for each thread, a histogram of each watched value

    @classmethod
    def of(cls, rows: np.ndarray, history: np.ndarray, wiring: Wiring, threads: int) -> "Task":
        board = np.zeros(_TAKEN + threads * _LINE, np.int64)
        return cls(rows, history, board, np.zeros((threads, len(wiring.watched), BINS), np.int64))


@inner
def _take_blocks(tape: Handle, s: Swarm, wiring: Wiring, task: Task, own: int) -> None:
    """Work on the blocks on offer: first this thread's share, which its cache holds, then others'.

    A share's tickets are numbered on through all the passes.
    """
    board, threads, finished = pointer(task.board), len(task.bins), 0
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
            block, step = first + ticket % length, board[_STEP]
            if board[_JOB] == _INHERIT:
                _inherit(s, wiring, block)
            elif board[_JOB] == _MOVE:
                _move(tape, s, wiring, block, at(pointer(task.rows), step * task.rows.shape[1]))
            else:
                bins = at(pointer(task.bins), own * len(wiring.watched) * BINS)
                _bin(
                    s, wiring, block, at(pointer(task.history), step * task.history.shape[1]), bins
                )
            finished += 1
    if finished:
        atomics.add(at(board, _FINISHED), finished)


@inner
def _make_pass(tape: Handle, s: Swarm, wiring: Wiring, task: Task, job: int) -> None:
    board = pointer(task.board)
    board[_JOB] = job
    due = (atomics.add(at(board, _BEGUN), 1) + 1) * len(s.sums)
    _take_blocks(tape, s, wiring, task, 0)
    while atomics.read(at(board, _FINISHED)) < due:
        pass


@kernel
def advance(tape: Handle, s: Swarm, wiring: Wiring, task: Task, own: int) -> int:
    """Take the task's steps, and return how many left any weight.

    Thread 0 leads. Any others only take blocks, until `task.board[CLOSED]` is set. They spin between
    passes, since waking a thread takes as long as moving tens of thousands of particles.
    """
    board, seen = pointer(task.board), 0
    while own and not atomics.read(at(board, CLOSED)):
        if atomics.read(at(board, _BEGUN)) > seen:
            seen = atomics.read(at(board, _BEGUN))
            _take_blocks(tape, s, wiring, task, own)
    for step in range(0 if own else len(task.rows)):
        board[_STEP], summary = step, at(pointer(task.history), step * task.history.shape[1])
        s.totals[RESAMPLED] = wiring.may_resample and s.totals[ESS] < s.least_ess
        if s.totals[RESAMPLED]:
            _choose(s)
            _make_pass(tape, s, wiring, task, _INHERIT)
            _relabel(s, wiring)
        _make_pass(tape, s, wiring, task, _MOVE)
        if not _summarise(s, wiring, summary):
            return step
        _make_pass(tape, s, wiring, task, _BIN)
        for k in range(len(wiring.watched)):
            _quantiles(task.bins, k, at(summary, PER_STEP + PER_VALUE * k))
    return len(task.rows)
