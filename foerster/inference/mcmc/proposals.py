"""A random walk's steps, which Metropolis and SMC's moves share.

Steps are numbered, and their random numbers are made a batch at a time, which is far quicker.
"""

import math
from typing import NamedTuple

from foerster.engine.native.jit import inlined, inner
from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import Pointer, at
from foerster.engine.numeric.heap import Matrix, matrix_size, row, zeros
from foerster.engine.numeric.matrices import add_rows
from foerster.engine.numeric.portable import take_logs
from foerster.engine.numeric.random import fill_normal, fill_uniform
from foerster.engine.numeric.vectors import fill, multiply

BATCH = 64
OPTIMAL_SCALE = 2.38  # over √dimension, for a Gaussian (Roberts, Gelman and Gilks 1997)
OPTIMAL_RATE = 0.234  # of acceptance at that scale, in many dimensions
# In few dimensions many normal steps are too short to be of use or too long to be accepted. So a
# shaped step keeps only a share of its own length, and takes the rest from a fixed one (Yang and
# Rodríguez 2013). One in eight stays normal, for places where the posterior is narrower.
_OWN_LENGTH, _FIXED_LENGTH, _NORMAL_EVERY = 0.3, 0.75, 8


class Proposals(NamedTuple):
    """A batch of `normals` z, `steps` z @ factor, and the log ratios that would accept them."""

    key0: int
    key1: int
    stream: int
    factor: Matrix
    is_shaped: bool
    normals: Pointer
    steps: Matrix
    thresholds: Pointer
    batch: Pointer  # the number of the batch that is held


def proposals_size(n: int) -> int:
    """The most that `open_proposals` takes of a heap."""
    return matrix_size(BATCH, n) + matrix_size(1, BATCH * n) + 2 * matrix_size(1, BATCH + WIDTH)


@inner
def open_proposals(
    heap: Pointer, key0: int, key1: int, stream: int, factor: Matrix, is_shaped: bool
) -> Proposals:
    n, batch = factor.columns, zeros(heap, 1, 1).start
    normals, steps = zeros(heap, 1, BATCH * n).start, zeros(heap, BATCH, n)
    thresholds, batch[0] = zeros(heap, 1, BATCH).start, math.nan
    return Proposals(key0, key1, stream, factor, is_shaped, normals, steps, thresholds, batch)


@inner
def transform(out: Pointer, z: Pointer, factor: Matrix) -> None:
    """out = z @ factor, where a factor of a single row stands for a diagonal."""
    n = factor.columns
    if factor.rows == 1:
        multiply(n, out, z, factor.start)
    else:
        fill(n, out, 0.0)
        add_rows(out, z, factor.start, n, n, factor.stride)


@inner
def _make_batch(p: Proposals, batch: int) -> None:
    n, p.batch[0] = p.factor.columns, batch
    fill_uniform(p.thresholds, BATCH, p.key0, p.key1, p.stream, batch, 0)
    take_logs(BATCH, p.thresholds)
    fill_normal(p.normals, BATCH * n, p.key0, p.key1, p.stream, batch, 0)
    for step in range(BATCH if p.is_shaped else 0):
        z, squares = at(p.normals, step * n), 0.0
        for i in range(n):
            squares += z[i] * z[i]
        stretch = _OWN_LENGTH + _FIXED_LENGTH * math.sqrt(n / squares)
        for i in range(n if step % _NORMAL_EVERY else 0):
            z[i] *= stretch
    for step in range(BATCH):
        transform(row(p.steps, step), at(p.normals, step * n), p.factor)


@inlined
def propose(p: Proposals, number: int) -> tuple[Pointer, Pointer, float]:
    """The normals of a numbered step, the step itself, and the log ratio that would accept it."""
    batch, place = number // BATCH, number % BATCH
    if p.batch[0] != batch:
        _make_batch(p, batch)
    return at(p.normals, place * p.factor.columns), row(p.steps, place), p.thresholds[place]
