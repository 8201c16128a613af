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
from foerster.engine.native.memory import Pointer, doubles, pointer
from foerster.engine.numeric.heap import Matrix, lay_out, matrix_size, open_heap, row, zeros
from foerster.engine.numeric.vectors import add_scaled, copy
from foerster.engine.vm.interpreter import Handle, run
from foerster.inference.mcmc.proposals import (
    OPTIMAL_RATE,
    Proposals,
    open_proposals,
    proposals_size,
    propose,
)
from foerster.inference.signals import Link, count_one, is_stopped

_TRUST = 0.8  # the power of the screening Gaussian, which errs towards letting proposals pass
_FLAT_BEYOND = 5.0  # with twice the dimension, a squared radius that a Gaussian seldom reaches
_FEW_DIMENSIONS = 0.07  # over the dimension, what the best rate gains on OPTIMAL_RATE
SIZE, READINESS = range(2)  # the step's size, and how readily warm-up may change it


class Walk(NamedTuple):
    """A step is size × z @ factor or, if `factor` has a single row, size × z × factor."""

    tape: Handle
    link: Link
    warming: bool
    position: Pointer
    factor: Matrix
    scale: Pointer
    proposals: Proposals
    centre: Pointer  # of the Gaussian, whose covariance is factorᵀ factor
    whitened: Pointer  # the position, in that Gaussian's standard coordinates


def heap_size(factor: np.ndarray) -> int:
    return proposals_size(factor.shape[1]) + matrix_size(len(factor) + 16, factor.shape[1])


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
    n, stream = len(theta), 2 * link.chain + warming
    root, vectors = lay_out(heap, pointer(factor), len(factor), n), zeros(heap, 2, n)
    proposals = open_proposals(heap, link.key0, link.key1, stream, root, scale[READINESS] > 0)
    position, centre = lay_out(heap, pointer(theta), 1, n).start, row(vectors, 0)
    return Walk(tape, link, warming, position, root, scale, proposals, centre, row(vectors, 1))


@sweep
def _squared_radius(start: Cursor, size: Lanes, z: Cursor) -> Lanes:
    end = fma(size, z.get(), start.get())
    return end * end


@inner
def _screen(w: Walk, size: float, z: Pointer) -> float:
    """The Gaussian's log density a step away. It is flat far out, so heavy tails are left alone."""
    n = w.factor.columns
    return -0.5 * _TRUST * min(_squared_radius(n, w.whitened, size, z), 2.0 * n + _FLAT_BEYOND)


@inner
def _whiten(w: Walk) -> float:
    """The Gaussian's log density at the position, by solving whitened @ factor = θ - centre."""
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
    """The number of rows of `thetas` and `stats` that were filled before any stop, and a loss.

    Warm-up only tries the screen out. The loss counts the moves that it would have cost.
    """
    tape, warming = w.tape, w.warming
    n, proposal, result = tape.input_size, doubles(tape.input), doubles(tape.output)
    target = OPTIMAL_RATE + _FEW_DIMENSIONS / n
    copy(n, proposal, w.position)
    run(tape)
    lp, size, step, lost = result[0], w.scale[SIZE], first * thin, 0
    level = _whiten(w) if screens else 0.0
    for i in range(thetas.rows):
        accepted = 0
        for _ in range(thin):
            z, shift, threshold = propose(w.proposals, step)
            step += 1
            guess = _screen(w, size, z) - level if screens else 0.0
            if guess <= threshold and not warming:
                continue
            add_scaled(n, proposal, w.position, size, shift)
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
    """The number of rows filled before any stop. With an empty `centre`, nothing is screened."""
    w = begin(open_heap(memory), tape, link, False, theta, factor, pointer(scale))
    for j in range(len(centre)):
        w.centre[j] = centre[j]
    rows = Matrix(pointer(thetas), len(thetas), len(theta), thetas.shape[1])
    return walk(w, first, thin, len(centre) > 0, rows, pointer(stats))[0]
