"""Random-walk Metropolis's kernel.

Most proposals fail, and where the posterior is nearly Gaussian it is plain beforehand which will.
So a proposal may first have to pass a Metropolis test under a Gaussian. Only then is the model run,
for a second test that divides the first out, which keeps the chain exact (Christen and Fox 2005).
"""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.lanes import Cursor, Lanes, fma, sweep
from foerster.engine.native.memory import Pointer, at, doubles, pointer
from foerster.engine.numeric.heap import Matrix, lay_out, matrix_size, open_heap, row, zeros
from foerster.engine.numeric.matrices import add_rows
from foerster.engine.numeric.portable import take_logs
from foerster.engine.numeric.random import fill_normal, fill_uniform
from foerster.engine.numeric.vectors import add_scaled, copy, fill, multiply
from foerster.engine.vm.interpreter import Handle, run
from foerster.inference.signals import Link, count_one, is_stopped

_BATCH = 64  # steps whose random numbers are made together
_TRUST = 0.8  # the power of the screening Gaussian, which errs towards letting proposals pass
SIZE, READINESS = range(2)  # the step's size, and how readily warm-up may change it


class Walk(NamedTuple):
    """A step is size × z @ factor or, if `factor` has a single row, size × z × factor."""

    tape: Handle
    link: Link
    warming: bool
    position: Pointer
    factor: Matrix
    scale: Pointer
    steps: Matrix
    thresholds: Pointer
    normals: Pointer
    centre: Pointer  # of the Gaussian, whose covariance is factorᵀ factor
    whitened: Pointer  # the position, in that Gaussian's standard coordinates


def heap_size(factor: np.ndarray) -> int:
    return matrix_size(len(factor) + 5 * _BATCH + 24, factor.shape[1] + 8)


@inner
def begin(
    heap: Pointer,
    tape: Handle,
    link: Link,
    warming: bool,
    theta: np.ndarray,
    factor: np.ndarray,
    scale: Pointer,
) -> Walk:
    n = len(theta)
    return Walk(
        tape, link, warming, lay_out(heap, pointer(theta), 1, n).start,
        lay_out(heap, pointer(factor), len(factor), n), scale, zeros(heap, _BATCH, n),
        zeros(heap, 1, _BATCH).start, zeros(heap, 1, _BATCH * n).start,
        zeros(heap, 1, n).start, zeros(heap, 1, n).start,
    )  # fmt: skip


@inner
def _prepare(w: Walk, batch: int) -> None:
    """Make a batch's unscaled steps, and the log ratios that would accept them.

    In few dimensions many normal steps are too short to be of use or too long to be accepted. So
    most adapted steps are drawn towards one length (Yang and Rodríguez 2013), which keeps them
    symmetric. The rest stay normal, for places where the posterior is narrower.
    """
    s, n, factor = w.link, w.factor.columns, w.factor
    fill_uniform(w.thresholds, _BATCH, s.key0, s.key1, 2 * s.chain + w.warming, batch, 0)
    take_logs(_BATCH, w.thresholds)
    fill_normal(w.normals, _BATCH * n, s.key0, s.key1, 2 * s.chain + w.warming, batch, 0)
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


@sweep
def _squared_radius(start: Cursor, size: Lanes, z: Cursor) -> Lanes:
    end = fma(size, z.get(), start.get())
    return end * end


@inner
def _screen(w: Walk, size: float, z: Pointer) -> float:
    """The Gaussian's log density a step away. It is flat far out, so heavy tails are left alone."""
    n = w.factor.columns
    return -0.5 * _TRUST * min(_squared_radius(n, w.whitened, size, z), 2.0 * n + 5)


@inner
def _whiten(w: Walk) -> float:
    """Solve whitened @ factor = position - centre, and return the Gaussian's log density there."""
    for j in range(w.factor.columns):
        rest = w.position[j] - w.centre[j]
        for i in range(j):
            rest -= w.whitened[i] * row(w.factor, i)[j]
        w.whitened[j] = rest / row(w.factor, j)[j]
    return _screen(w, 0.0, w.whitened)


@inner
def walk(
    w: Walk, first: int, thin: int, screens: bool, thetas: Matrix, stats: Pointer
) -> tuple[int, int]:
    """Fill the rows of `thetas` and `stats`, and return how many were done before any stop.

    Warm-up only tries the screen out. The second result counts the moves that it would have cost.
    """
    tape, warming = w.tape, w.warming
    n, proposal, result = tape.input_size, doubles(tape.input), doubles(tape.output)
    target = 0.234 + 0.07 / n  # near the best rate for a Gaussian
    copy(n, proposal, w.position)
    run(tape)
    lp, size, step, lost = result[0], w.scale[SIZE], first * thin, 0
    level = _whiten(w) if screens else 0.0
    for i in range(thetas.rows):
        accepted = 0
        for _ in range(thin):
            place = step % _BATCH
            if place == 0 or step == first * thin:
                _prepare(w, step // _BATCH)
            step, threshold = step + 1, w.thresholds[place]
            guess = _screen(w, size, at(w.normals, place * n)) - level if screens else 0.0
            if guess <= threshold and not warming:
                continue
            add_scaled(n, proposal, w.position, size, row(w.steps, place))
            run(tape)
            if is_stopped(w.link):
                return i, lost
            rise = result[0] - lp
            moves = threshold < rise < math.inf
            passes = threshold < guess and threshold < rise - guess
            if moves and (passes or warming):
                copy(n, w.position, proposal)
                lp, accepted, lost = result[0], accepted + 1, lost + (not passes)
                level = _whiten(w) if screens else 0.0
            if warming:
                gain = w.scale[READINESS] / math.sqrt(step - first * thin + 1)
                size *= 1 + gain * (1 - target) if moves else 1 / (1 + gain * target)
        for column in range(n):
            row(thetas, i)[column] = w.position[column]
        stats[2 * i], stats[2 * i + 1] = lp, accepted / thin
        count_one(w.link)
    w.scale[SIZE] = size
    return thetas.rows, lost


@kernel
def sample(
    tape: Handle, link: Link, theta: np.ndarray, factor: np.ndarray, scale: np.ndarray,
    centre: np.ndarray, first: int, thin: int, thetas: np.ndarray, stats: np.ndarray,
    memory: np.ndarray,
) -> int:  # fmt: skip
    """An empty `centre` means that no proposal is screened."""
    w = begin(open_heap(memory), tape, link, False, theta, factor, pointer(scale))
    for j in range(len(centre)):
        w.centre[j] = centre[j]
    rows = Matrix(pointer(thetas), len(thetas), len(theta), thetas.shape[1])
    return walk(w, first, thin, len(centre) > 0, rows, pointer(stats))[0]
