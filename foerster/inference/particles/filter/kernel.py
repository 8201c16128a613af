"""The particle filter's kernel: resample if the weights call for it, move, weigh and summarise.

Particles move in blocks that fit the fastest cache. Each block has its own random numbers and its
own partial sums, so it makes no difference which thread moves it.
"""

from typing import NamedTuple

import numpy as np

from foerster.engine.native import atomics
from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.lanes import Cursor, Lanes, sweep
from foerster.engine.native.memory import Pointer, at, doubles, pointer
from foerster.engine.numeric.vectors import copy, fill
from foerster.engine.vm.interpreter import Handle, run, set_clock
from foerster.inference.particles.filter.selection import (
    check_weights,
    choose_parents,
    inherit,
    relabel,
)
from foerster.inference.particles.filter.store import (
    LOG_WEIGHT,
    Store,
    Wiring,
    inherited,
    stored,
)
from foerster.inference.particles.filter.summary import summarise, weigh

# What the threads tell each other, a cache line apart: the passes over the blocks that have begun,
# with the present one's job and step; the blocks finished; when to stop; and the tickets taken of
# each thread's share.
_LINE = 8
_BEGUN, _FINISHED, CLOSED, _TAKEN = range(0, 4 * _LINE, _LINE)
_JOB, _STEP = _BEGUN + 1, _BEGUN + 2
_INHERIT, _MOVE = range(2)


@sweep
def _reweigh(log_weights: Cursor, increments: Cursor, norm: Lanes) -> None:
    log_weights.set(log_weights.get() - norm + increments.get())


@inner
def _move(tape: Handle, s: Store, wiring: Wiring, block: int, data: Pointer) -> None:
    """The tape's output is each particle's log weight increment, and then its new values."""
    start, lanes = block * s.lanes, s.lanes
    source, result = doubles(tape.input), doubles(tape.output)
    if s.totals[0].resampled:
        for k in range(len(wiring.live)):
            copy(lanes, stored(s, wiring.live[k], start), inherited(s, wiring.live[k], start))
        fill(lanes, stored(s, LOG_WEIGHT, start), 0.0)
    for k in range(len(wiring.reads)):
        copy(lanes, at(source, k * lanes), stored(s, wiring.reads[k], start))
    for column in range(tape.input_size - len(wiring.reads) * lanes):
        source[len(wiring.reads) * lanes + column] = data[column]
    set_clock(tape, s.key0, s.key1, int(s.totals[0].tick), block)
    run(tape)
    for k in range(len(wiring.writes)):
        copy(lanes, stored(s, wiring.writes[k], start), at(result, (k + 1) * lanes))
    _reweigh(lanes, stored(s, LOG_WEIGHT, start), result, s.totals[0].norm)
    weigh(s, wiring, block, 0.0)


class Task(NamedTuple):
    """A step for each of `rows`, with a row of `history`, and what the threads share."""

    rows: np.ndarray
    history: np.ndarray
    board: np.ndarray
    threads: int


def new_board(threads: int) -> np.ndarray:
    return np.zeros(_TAKEN + threads * _LINE, np.int64)


@inner
def _take_blocks(tape: Handle, s: Store, wiring: Wiring, task: Task, own: int) -> None:
    """Work on the blocks on offer: first this thread's share, which its cache holds, then others'.

    A share's tickets are numbered on through all the passes.
    """
    board, threads, finished = pointer(task.board), task.threads, 0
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
                inherit(s, wiring, block)
            else:
                _move(tape, s, wiring, block, at(pointer(task.rows), step * task.rows.shape[1]))
            finished += 1
    if finished:
        atomics.add(at(board, _FINISHED), finished)


@inner
def _make_pass(tape: Handle, s: Store, wiring: Wiring, task: Task, job: int) -> None:
    board = pointer(task.board)
    board[_JOB] = job
    due = (atomics.add(at(board, _BEGUN), 1) + 1) * len(s.sums)
    _take_blocks(tape, s, wiring, task, 0)
    while atomics.read(at(board, _FINISHED)) < due:
        pass


@kernel
def advance(tape: Handle, s: Store, wiring: Wiring, task: Task, own: int) -> int:
    """The number of the task's steps that were taken: all, unless one left no weight.

    Thread 0 leads. Any others only take blocks, until the board says CLOSED. They spin between
    passes, since waking a thread takes as long as moving tens of thousands of particles.
    """
    board, seen = pointer(task.board), 0
    while own and not atomics.read(at(board, CLOSED)):
        if atomics.read(at(board, _BEGUN)) > seen:
            seen = atomics.read(at(board, _BEGUN))
            _take_blocks(tape, s, wiring, task, own)
    for step in range(0 if own else len(task.rows)):
        board[_STEP], summary = step, at(pointer(task.history), step * task.history.shape[1])
        s.totals[0].resampled = wiring.may_resample and s.totals[0].ess < s.least_ess
        if s.totals[0].resampled:
            choose_parents(s)
            _make_pass(tape, s, wiring, task, _INHERIT)
            relabel(s, wiring)
        _make_pass(tape, s, wiring, task, _MOVE)
        if not summarise(s, wiring, summary):
            return step
        check_weights(s, wiring)
    return len(task.rows)
