"""The kernel that runs a short Markov chain from each particle."""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.memory import Pointer, at, doubles, integers, pointer
from foerster.engine.numeric.matrices import add_rows
from foerster.engine.numeric.random import fill_normal, fill_uniform
from foerster.engine.numeric.scalars import exp, log
from foerster.engine.numeric.vectors import add_scaled, copy, dot, fill, multiply
from foerster.engine.vm.interpreter import Handle, run

ROOT, WHITEN, COVARIANCE = range(3)  # the matrices of a table
_TAILS = 6  # the independent proposal is Student's t with the dimension plus this for its ν


class Settings(NamedTuple):
    """A chain's `moves`, of which every `jump_every`-th is an independent proposal (0: none).

    The others are random-walk steps or, with `leaps`, Hamiltonian trajectories. For each of the
    mixture's `parts`, `tables` has the address of a mean followed by three matrices, and the number
    of rows in each matrix. One row stands for a diagonal.

    A particle on the population's fringe may be in a small mode of its own, where moves that suit
    the rest all fail. It first takes `fringe_moves` random-walk steps of many sizes. They may not
    leave the fringe, which keeps the target invariant.
    """

    key0: int
    key1: int
    first: int
    moves: int
    jump_every: int
    leaps: int
    scale: float
    fringe_moves: int
    parts: int
    tables: int
    shares: int
    log_heights: int
    stride: int


def workspace_size(stride: int) -> int:
    return 8 * stride + 64


@inner
def _mean(s: Settings, part: int) -> Pointer:
    return doubles(integers(s.tables)[2 * part])


@inner
def _times(out: Pointer, x: Pointer, s: Settings, part: int, which: int, n: int) -> None:
    rows = integers(s.tables)[2 * part + 1]
    matrix = at(_mean(s, part), (1 + which * rows) * s.stride)
    if rows == 1:
        multiply(n, out, x, matrix)
    else:
        fill(n, out, 0.0)
        add_rows(out, x, matrix, n, n, s.stride)


@inner
def _evaluate(tape: Handle, theta: Pointer, n: int) -> float:
    source = doubles(tape.input)
    for i in range(n):  # a vector copy would overrun the position, which follows θ
        source[i] = theta[i]
    run(tape)
    found = doubles(tape.output)[tape.output_size - 1]
    return found if found < math.inf else -math.inf


@inner
def _kick(velocity: Pointer, slope: Pointer, size: float, s: Settings, n: int, x: Pointer) -> float:
    """Add size × covariance × slope to the velocity, and return the gain in kinetic energy."""
    _times(x, slope, s, 0, COVARIANCE, n)
    gain = size * (dot(n, slope, velocity) + 0.5 * size * dot(n, slope, x))
    add_scaled(n, velocity, velocity, size, x)
    return gain


@inner
def _radius(theta: Pointer, s: Settings, part: int, n: int, x: Pointer) -> float:
    """The squared Mahalanobis distance from a part's mean. `x` is room for two vectors."""
    add_scaled(n, x, theta, -1.0, _mean(s, part))
    y = at(x, s.stride)
    _times(y, x, s, part, WHITEN, n)
    return dot(n, y, y)


@inner
def _log_proposal(theta: Pointer, s: Settings, n: int, x: Pointer) -> float:
    """The log density of the mixture with Student t parts, up to a constant."""
    nu, total = n + _TAILS, 0.0
    for part in range(s.parts):
        tail = log(1 + _radius(theta, s, part, n, x) / nu)
        term = doubles(s.log_heights)[part] - 0.5 * (nu + n) * tail
        total = max(total, term) + log(1 + exp(-abs(total - term))) if part else term
    return total


@inner
def _trajectory(
    tape: Handle, s: Settings, theta: Pointer, velocity: Pointer, slope: Pointer, size: float,
    n: int, x: Pointer,
) -> tuple[float, float]:  # fmt: skip
    """Leapfrog θ in place, and return its last log density and the kinetic energy lost."""
    lost, log_density = -_kick(velocity, slope, 0.5 * size, s, n, x), -math.inf
    for leap in range(s.leaps):
        add_scaled(n, theta, theta, size, velocity)
        log_density = _evaluate(tape, theta, n)
        if not abs(log_density + lost) < math.inf:
            break
        share = 0.5 if leap == s.leaps - 1 else 1.0
        lost -= _kick(velocity, doubles(tape.output), share * size, s, n, x)
    return log_density, lost


@kernel
def run_chains(
    tape: Handle, s: Settings, thetas: np.ndarray, states: np.ndarray, counts: np.ndarray,
    workspace: np.ndarray,
) -> None:  # fmt: skip
    """Chain i starts at `thetas[i]`, and `counts[i]` gets its moves and acceptances.

    `states[i]` gets its last states, each followed by its log density.
    """
    n, kept, stride = thetas.shape[1], states.shape[1], s.stride
    nu, fringe = n + _TAILS, n + 2 * math.sqrt(2 * n)
    theta, output = pointer(workspace), doubles(tape.output)
    proposal, velocity, slope = at(theta, stride), at(theta, 2 * stride), at(theta, 3 * stride)
    x, uniforms = at(theta, 4 * stride), at(theta, 6 * stride)
    z = at(uniforms, 24)
    for i in range(len(thetas)):
        for j in range(n):
            theta[j] = thetas[i, j]
        log_density = _evaluate(tape, theta, n)
        copy(n * (s.leaps > 0), slope, output)
        extra = s.fringe_moves if s.fringe_moves and _radius(theta, s, 0, n, x) > fringe else 0
        counts[i, 0] = extra + s.moves
        for move in range(-extra, s.moves + 1):
            if move:
                jumps = move > 0 and s.jump_every > 0 and move % s.jump_every == 0
                fill_uniform(uniforms, 2, s.key0, s.key1, s.first + i, move, 0)
                fill_normal(z, n + nu * jumps, s.key0, s.key1, s.first + i, move, 0)
                part, left = 0, uniforms[1] - doubles(s.shares)[0]
                while jumps and left > 0 and part < s.parts - 1:
                    part += 1
                    left -= doubles(s.shares)[part]
                _times(velocity, z, s, part, ROOT, n)
                if jumps:
                    size = math.sqrt(nu / dot(nu, at(z, n), at(z, n)))
                    add_scaled(n, proposal, _mean(s, part), size, velocity)
                    correction = _log_proposal(theta, s, n, x) - _log_proposal(proposal, s, n, x)
                    proposed = _evaluate(tape, proposal, n)
                elif move > 0 and s.leaps:
                    # Sizes vary, so that no orbit is periodic and some fit the neck of a funnel.
                    size = s.scale * (0.1 + 0.9 * uniforms[1])
                    copy(n, proposal, theta)
                    proposed, correction = _trajectory(
                        tape, s, proposal, velocity, slope, size, n, x
                    )
                else:
                    size = s.scale if move > 0 else uniforms[1] * uniforms[1] * 2.38 / math.sqrt(n)
                    add_scaled(n, proposal, theta, size, velocity)
                    stays = move > 0 or _radius(proposal, s, 0, n, x) > fringe
                    proposed, correction = _evaluate(tape, proposal, n) if stays else -math.inf, 0.0
                if log(uniforms[0]) < proposed + correction - log_density:
                    copy(n, theta, proposal)
                    copy(n * (s.leaps > 0), slope, output)
                    log_density = proposed
                    counts[i, 1] += 1
            state = move + kept - s.moves - 1
            if state >= 0:
                for j in range(n):
                    states[i, state, j] = theta[j]
                states[i, state, n] = log_density
