"""Metropolis's warm-up: scout for the posterior's mass, then learn its covariance."""

import math

import numpy as np

from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.memory import Pointer, doubles, pointer
from foerster.engine.numeric.heap import Matrix, buffer, matrix_size, open_heap, row, top, zeros
from foerster.engine.numeric.linalg import fold_into_triangle
from foerster.engine.numeric.random import fill_uniform
from foerster.engine.numeric.vectors import add, copy, fill, scaled
from foerster.engine.vm.interpreter import Handle, run
from foerster.inference.mcmc import random_walk
from foerster.inference.mcmc.chains import Chain
from foerster.inference.mcmc.proposals import OPTIMAL_SCALE
from foerster.inference.mcmc.random_walk import READINESS, SIZE, Walk
from foerster.inference.mcmc.starts import State
from foerster.inference.signals import Link

_FULL_COVARIANCE_UP_TO = 150  # dimensions, beyond which a walk makes too few moves to learn one
_SCOUTS, _SCOUTED_UP_TO = 8, 20  # in more dimensions, a short walk finds no mode
_SCOUT_STATES, _SCOUT_THIN = 10, 20  # a scout takes 10 × 20 steps for each dimension
_SCOUT_REACH = 2  # around the start, as wide as the starts themselves
_FIRST_SCOUT = 1000  # scouts number their steps as windows do, from beyond the last of those
_FIRST_SIZE = 0.1  # of a step; one that is too small is accepted, and so soon grows
_BLOCK = 128  # draws that are folded into the covariance at a time, in cache
_MOST_LOST = 0.1  # the share of moves that screening may cost
# Warm-up's steps: a fixed number, more for each dimension, and more for each covariance. A walk
# needs about d steps for each independent draw, and a covariance about d draws, up to a limit.
_LENGTH, _PER_DIMENSION, _PER_COVARIANCE, _MOST_COVARIANCES = 1500, 500, 100, 40
# Windows grow by half, so that the approach to the posterior is soon forgotten.
_FIRST_WINDOW, _WINDOW_PER_DIMENSION, _GROWTH = 30.0, 10, 1.5
_FITTED_SHARE = 0.9  # of warm-up; the rest tunes the size, and tries the screen
_KEPT, _KEPT_PER_DIMENSION = 2000, 10  # the states that a window keeps, at the most
_PRIOR_MOVES, _MOST_PRIOR = 2, 20  # the last fit counts as 2 d min(d, 20) moves


@inner
def _scout(
    heap: Pointer, w: Walk, scouts: int, thetas: Matrix, stats: Pointer, peak: Pointer
) -> None:
    """Walk from the start and from points around it, and write the highest end to `peak`.

    The chain goes on from the end of its own walk, which comes last.
    """
    n, s, places = thetas.columns, w.link, zeros(heap, 2, thetas.columns)
    start, shift = row(places, 0), row(places, 1)
    copy(n, start, w.position)
    first_size, height = w.scale[SIZE], -math.inf
    for scout in range(scouts - 1, -1, -1):
        fill_uniform(shift, n, s.key0, s.key1, -1 - s.chain, scout, 0)
        for i in range(n):
            w.position[i] = start[i] + _SCOUT_REACH * (2 * shift[i] - 1) * (scout > 0)
        copy(n, doubles(w.tape.input), w.position)
        run(w.tape)
        if not abs(doubles(w.tape.output)[0]) < math.inf:
            continue
        w.scale[SIZE] = first_size
        first, states = (_FIRST_SCOUT + scout) << 32, top(thetas, _SCOUT_STATES)
        done, _ = random_walk.walk(w, first, _SCOUT_THIN * n, False, states, stats)
        if done and stats[2 * done - 2] > height:
            height = stats[2 * done - 2]
            for i in range(n):
                peak[i] = w.position[i]


@inner
def _refit(w: Walk, thetas: Matrix, moves: float, block: Matrix) -> None:
    """Make FᵀF the covariance of the draws, for the factor F. A single row becomes their sds.

    The covariance that the last step implied counts as a few draws, so no direction can collapse.
    """
    count, n, factor = thetas.rows, thetas.columns, w.factor
    trust = moves / (moves + _PRIOR_MOVES * n * min(n, _MOST_PRIOR))
    implied, weight = (
        w.scale[SIZE] * math.sqrt((1 - trust) * n) / OPTIMAL_SCALE,
        math.sqrt(trust / count),
    )
    scaled(factor.rows * factor.stride, factor.start, implied, factor.start)
    fill(n, w.centre, 0.0)
    for i in range(count):
        add(n, w.centre, w.centre, row(thetas, i))
    scaled(n, w.centre, 1 / count, w.centre)
    for first in range(0, count, _BLOCK):
        size = min(_BLOCK, count - first)
        for j in range(n):
            column, centre, squares = row(block, j % factor.rows), w.centre[j], 0.0
            for i in range(size):
                column[i] = (row(thetas, first + i)[j] - centre) * weight
                squares += column[i] * column[i]
            if factor.rows == 1:
                factor.start[j] = math.sqrt(factor.start[j] * factor.start[j] + squares)
        if factor.rows > 1:
            fold_into_triangle(factor, block, size)
    w.scale[SIZE] = OPTIMAL_SCALE / math.sqrt(n)


@kernel
def _warm_up(
    tape: Handle, link: Link, theta: np.ndarray, factor: np.ndarray, scale: np.ndarray,
    centre: np.ndarray, scouts: int, peak: np.ndarray, windows: np.ndarray, kept: np.ndarray,
    memory: np.ndarray,
) -> bool:  # fmt: skip
    """Whether to screen proposals. Each window is a number of states, and of steps apart."""
    n, heap, screens, moves, lost = len(theta), open_heap(memory), False, 0.0, 0
    w = random_walk.begin(heap, tape, link, True, theta, factor, pointer(scale))
    thetas, stats = Matrix(pointer(kept), len(kept), n, n), zeros(heap, 1, 2 * len(kept)).start
    block = zeros(heap, len(factor), _BLOCK)
    _scout(heap, w, scouts, thetas, stats, pointer(peak))
    for window in range(len(windows)):
        count, thin, moves = windows[window, 0], windows[window, 1], 0.0
        done, lost = random_walk.walk(w, window << 32, thin, screens, top(thetas, count), stats)
        if done < count:
            return False
        for i in range(count):
            moves += stats[2 * i + 1] * thin
        if scale[READINESS] > 0 and window < len(windows) - 1 and count > 1:
            _refit(w, top(thetas, count), moves, block)
            screens = window == len(windows) - 2 and len(factor) == n
    for j in range(n):
        theta[j], centre[j] = w.position[j], w.centre[j]
        for i in range(len(factor)):
            factor[i, j] = row(w.factor, i)[j]
    return screens and lost + 2 < _MOST_LOST * moves


def warm_up(
    chain: Chain, theta: np.ndarray, length: int | None, step_size: float | None, is_scouted: bool
) -> tuple[State, np.ndarray]:
    """The state after warm-up, and the highest point that scouts reached, or else the start.

    It takes `length` steps or, by default, a number that suits the dimension.
    """
    n, is_adapted = len(theta), step_size is None
    needed = _LENGTH + n * (_PER_DIMENSION + _PER_COVARIANCE * min(n, _MOST_COVARIANCES))
    total = needed if length is None else length
    lengths: list[int] = []
    steps = _FIRST_WINDOW + _WINDOW_PER_DIMENSION * n
    while sum(lengths) + 2 * steps < _FITTED_SHARE * total:
        lengths.append(int(steps))
        steps *= _GROWTH
    lengths += [int(_FITTED_SHARE * total) - sum(lengths), total - int(_FITTED_SHARE * total)]
    most = _KEPT + _KEPT_PER_DIMENSION * min(n, _FULL_COVARIANCE_UP_TO)
    windows = [(count // (thin := -(-count // most) or 1), thin) for count in lengths]
    theta, scale = theta.copy(), np.array([step_size or _FIRST_SIZE, is_adapted], np.float64)
    factor = np.eye(n) if is_adapted and n <= _FULL_COVARIANCE_UP_TO else np.ones((1, n))
    size = (
        random_walk.heap_size(factor)
        + matrix_size(len(factor) + 4, _BLOCK)
        + matrix_size(8, 2 * most + n)
    )
    centre, peak, scouts = np.empty(n), theta.copy(), _SCOUTS * (is_scouted and n <= _SCOUTED_UP_TO)
    screens = _warm_up(
        chain.machine.handle, chain.link, theta, factor,
        scale, centre, scouts, peak, np.array(windows), chain.room(most * n).reshape(most, n),
        buffer(size),
    )  # fmt: skip
    chain.machine.raise_failure()
    state = {"theta": theta, "iteration": np.array(0), "factor": factor, "scale": scale}
    return (state | {"centre": centre} if screens else state), peak
