"""The linear change of variables under a leapfrog, and how kernels apply it."""

import math
from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inlined, inner, kernel
from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import Pointer, at, pointer
from foerster.engine.numeric import scalars
from foerster.engine.numeric.heap import Matrix, lay_out, matrix_size, row, zeros
from foerster.engine.numeric.matrices import add_rows, dot_rows
from foerster.engine.numeric.vectors import copy, fill

# The nanoseconds that a leapfrog step loses to any correction, to each row of it, and per entry.
_MIXING, _PER_ROW, _PER_ELEMENT = 20.0, 3, 0.15


class Preconditioner(NamedTuple):
    """T = B diag(scale) M, where M = I + basisᵀ diag(stretch - 1) basis.

    The rows of `basis` are orthonormal. B is the filter whose two rows of coefficients are
    `series`, or the identity if they are empty.
    """

    scale: np.ndarray
    basis: np.ndarray
    stretch: np.ndarray
    series: np.ndarray


class Metric(NamedTuple):
    """A preconditioner in padded memory. If it is `dense`, `basis` holds M itself."""

    series: Matrix
    scale: Pointer
    basis: Matrix
    excess: Pointer  # stretch - 1
    dense: bool


@kernel
def worth_keeping(stretch: np.ndarray, n: int, cost: float, blur: float) -> int:
    """How many of the first directions save more time in steps than they add to each.

    A trajectory must cross the widest direction in steps that suit the narrow ones, so it takes
    about max(σ) (Σσ⁻⁴)^¼ of them (Langmore et al., arXiv:1905.09813). Whatever is not corrected
    is taken to be wrong by the factor `blur`.
    """
    k = len(stretch)
    widest, stiffness, least, best = blur, 1 + n * blur, math.inf, k
    for rank in range(k, -1, -1):
        mixing = _MIXING * (rank > 0) + min(2 * rank, n) * (_PER_ELEMENT * n + _PER_ROW)
        time = widest * math.sqrt(math.sqrt(stiffness)) * (cost + mixing)
        if time <= least:
            least, best = time, rank
        left = stretch[max(rank - 1, 0)]
        widest, stiffness = max(widest, left), stiffness + 1 / (left * left * (left * left)) - blur
    return best


def metric_size(p: Preconditioner) -> int:
    """The most that `load` takes of a heap."""
    rank, n = p.basis.shape
    return matrix_size(rank + n * (2 * rank >= n) + 16, n + WIDTH)


@inner
def load(heap: Pointer, p: Preconditioner) -> Metric:
    rank, n = p.basis.shape
    basis, excess = lay_out(heap, pointer(p.basis), rank, n), zeros(heap, 2, rank)
    for j in range(rank):
        excess.start[j] = p.stretch[j] - 1
    if 2 * rank >= n:
        whole, weights = zeros(heap, n, n), row(excess, 1)
        for i in range(n):
            for j in range(rank):
                weights[j] = excess.start[j] * row(basis, j)[i]
            row(whole, i)[i] = 1.0
            add_rows(row(whole, i), weights, basis.start, rank, n, basis.stride)
        basis = whole
    series = lay_out(heap, pointer(p.series), 2, p.series.shape[1])
    scale = lay_out(heap, pointer(p.scale), 1, n).start
    return Metric(series, scale, basis, excess.start, 2 * rank >= n)


@inlined
def mix(n: int, metric: Metric, out: Pointer, x: Pointer, weights: Pointer) -> None:
    """out = M x."""
    basis = metric.basis
    if metric.dense:
        fill(n, out, 0.0)
        add_rows(out, x, basis.start, n, n, basis.stride)
        return
    copy(n, out, x)
    for first in range(0, basis.rows, 4):  # each four rows are used twice while they are in cache
        rows, count = row(basis, first), min(4, basis.rows - first)
        dot_rows(weights, rows, x, count, n, basis.stride)
        for j in range(count):
            weights[j] *= metric.excess[first + j]
        add_rows(out, weights, rows, count, n, basis.stride)


@inner
def run_filter(n: int, x: Pointer, a: Pointer, c: Pointer, transposed: bool) -> None:
    """x[t] += c[t] s[t-1], where s[t] = a[t] s[t-1] + x[t]; or the transpose of that map."""
    carried = 0.0
    if transposed:
        for t in range(n - 1, -1, -1):
            x[t], carried = x[t] + carried, scalars.fma(a[t], carried, c[t] * x[t])
    else:
        for t in range(n):
            x[t], carried = scalars.fma(c[t], carried, x[t]), scalars.fma(a[t], carried, x[t])


@kernel
def filter_rows(rows: np.ndarray, a: np.ndarray, c: np.ndarray, transposed: bool) -> None:
    for i in range(len(rows)):
        run_filter(len(a), at(pointer(rows), i * len(a)), pointer(a), pointer(c), transposed)
