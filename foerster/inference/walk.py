"""Random-walk Metropolis's kernel."""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine.heap import Matrix, lay_out, matrix_size, open_heap, row, zeros
from foerster.engine.interpreter import Handle, run
from foerster.engine.jit import inner, kernel
from foerster.engine.matrices import add_rows
from foerster.engine.memory import Pointer, at, doubles, integers, pointer
from foerster.engine.portable import take_logs
from foerster.engine.random import fill_normal, fill_uniform
from foerster.engine.vectors import add_scaled, copy, fill, multiply
from foerster.inference.monitor import DONE, STOP, WARMED

_BATCH = 64  # steps whose random numbers are made together
SIZE, READINESS = range(2)  # the step's size, and how readily warm-up may change it


class Settings(NamedTuple):
    key0: int
    key1: int
    chain: int
    warming: int
    monitor: int


class Walk(NamedTuple):
    """A step is size × z @ factor or, if `factor` has a single row, size × z × factor."""

    tape: Handle
    settings: Settings
    position: Pointer
    factor: Matrix
    scale: Pointer
    steps: Matrix
    thresholds: Pointer
    normals: Pointer


def heap_size(factor: np.ndarray) -> int:
    return matrix_size(len(factor) + 5 * _BATCH + 16, factor.shape[1] + 8)


@inner
def begin(
    heap: Pointer, tape: Handle, s: Settings, theta: np.ndarray, factor: np.ndarray, scale: Pointer
) -> Walk:
    n = len(theta)
    return Walk(
        tape, s, lay_out(heap, pointer(theta), 1, n).start,
        lay_out(heap, pointer(factor), len(factor), n), scale, zeros(heap, _BATCH, n),
        zeros(heap, 1, _BATCH).start, zeros(heap, 1, _BATCH * n).start,
    )  # fmt: skip


@inner
def _prepare(w: Walk, batch: int) -> None:
    """Make a batch's unscaled steps, and the log ratios that would accept them.

    In few dimensions many normal steps are too short to be of use or too long to be accepted. So
    most adapted steps are drawn towards one length (Yang and Rodríguez 2013), which keeps them
    symmetric. The rest stay normal, for places where the posterior is narrower.
    """
    s, n, factor = w.settings, w.factor.columns, w.factor
    fill_uniform(w.thresholds, _BATCH, s.key0, s.key1, 2 * s.chain + s.warming, batch, 0)
    take_logs(_BATCH, w.thresholds)
    fill_normal(w.normals, _BATCH * n, s.key0, s.key1, 2 * s.chain + s.warming, batch, 0)
    for step in range(_BATCH if w.scale[READINESS] > 0 else 0):
        z, squares = at(w.normals, step * n), 0.0
        for i in range(n):
            squares += z[i] * z[i]
        stretch = 0.3 + 0.75 * math.sqrt(n / squares) if step & 7 else 1.0
        for i in range(n):
            z[i] *= stretch
    for step in range(_BATCH):
        out, z = row(w.steps, step), at(w.normals, step * n)
        if factor.rows == 1:
            multiply(n, out, z, factor.start)
        else:
            fill(n, out, 0.0)
            add_rows(out, z, factor.start, n, n, factor.stride)


@inner
def walk(w: Walk, first: int, thin: int, thetas: Matrix, stats: Pointer) -> int:
    """Fill the rows of `thetas` and `stats`, and return how many were done before any stop."""
    tape, warming, monitor = w.tape, w.settings.warming, integers(w.settings.monitor)
    n, proposal, result = tape.input_size, doubles(tape.input), doubles(tape.output)
    target = 0.234 + 0.07 / n  # near the best rate for a Gaussian
    copy(n, proposal, w.position)
    run(tape)
    lp, size, step = result[0], w.scale[SIZE], first * thin
    for i in range(thetas.rows):
        accepted = 0
        for _ in range(thin):
            if step % _BATCH == 0 or step == first * thin:
                _prepare(w, step // _BATCH)
            add_scaled(n, proposal, w.position, size, row(w.steps, step % _BATCH))
            run(tape)
            if monitor[STOP]:
                return i
            moves = w.thresholds[step % _BATCH] < result[0] - lp < math.inf
            if moves:
                copy(n, w.position, proposal)
                lp, accepted = result[0], accepted + 1
            step += 1
            if warming:
                gain = w.scale[READINESS] / math.sqrt(step - first * thin + 1)
                size *= 1 + gain * (1 - target) if moves else 1 / (1 + gain * target)
        for column in range(n):
            row(thetas, i)[column] = w.position[column]
        stats[2 * i], stats[2 * i + 1] = lp, accepted / thin
        monitor[WARMED if warming else DONE] += 1
    w.scale[SIZE] = size
    return thetas.rows


@kernel
def sample(
    tape: Handle, s: Settings, theta: np.ndarray, factor: np.ndarray, scale: np.ndarray,
    first: int, thin: int, thetas: np.ndarray, stats: np.ndarray, memory: np.ndarray,
) -> int:  # fmt: skip
    w = begin(open_heap(memory), tape, s, theta, factor, pointer(scale))
    rows = Matrix(pointer(thetas), len(thetas), len(theta), thetas.shape[1])
    return walk(w, first, thin, rows, pointer(stats))
