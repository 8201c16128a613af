"""A Gaussian fitted to draws, for SMC's moves and for weighing modes."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import Pointer, address_of, aligned_zeros, at, doubles, padded
from foerster.engine.numeric import linalg
from foerster.engine.numeric.heap import Matrix, buffer, matrix_size, open_heap, row, zeros
from foerster.engine.numeric.vectors import add_scaled, dot
from foerster.inference.mcmc.preconditioner import Preconditioner, worth_keeping
from foerster.inference.mcmc.proposals import transform
from foerster.math import log

_FULL_UP_TO = 400  # dimensions, beyond which a covariance costs more than its moves gain
_ENOUGH, _PER_DIMENSION = 1000, 100  # draws for a fit; any more are thinned
_RANKED = 128  # draws, which place the 5% and 95% quantiles well enough
_REACH = 1.5  # times the distance between those, which for a normal is 4.9 sds
_NEGLIGIBLE = 1e-14  # as a share, a spread that is only rounding
ROOT, _WHITEN = range(2)
_LOG_ROOT_TWO_PI = 0.9189385332046728


class Table(NamedTuple):
    """Where a kernel finds a mean, and then a root and a whitening matrix of so many rows."""

    address: int
    rows: int


@inner
def matrix_in(table: Table, which: int, n: int) -> Matrix:
    stride = (n + WIDTH - 1) & -WIDTH
    start = at(doubles(table.address), (1 + which * table.rows) * stride)
    return Matrix(start, table.rows, n, stride)


@inner
def squared_radius(table: Table, theta: Pointer, n: int, x: Pointer, z: Pointer) -> float:
    """The squared Mahalanobis distance of θ from the mean. `x` and `z` are scratch."""
    add_scaled(n, x, theta, -1.0, doubles(table.address))
    transform(z, x, matrix_in(table, _WHITEN, n))
    return dot(n, z, z)


@kernel
def _squared_radii(table: Table, thetas: np.ndarray, out: np.ndarray, memory: np.ndarray) -> None:
    n, room = thetas.shape[1], zeros(open_heap(memory), 2, thetas.shape[1])
    for i in range(len(thetas)):
        for j in range(n):
            room.start[j] = thetas[i, j]
        out[i] = squared_radius(table, room.start, n, room.start, row(room, 1))


@kernel
def bulk_radius(n: int) -> float:
    """The squared radius that holds about 95% of a Gaussian in n dimensions."""
    return n + 2 * math.sqrt(2 * n)


def winsorised(thetas: np.ndarray) -> np.ndarray:
    """The rows with far outliers pulled straight in, so that heavy tails leave a covariance."""
    ordered = np.sort(thetas[:: 1 + len(thetas) // _RANKED], axis=0)
    low, middle, high = ordered[[len(ordered) // 20, len(ordered) // 2, -1 - len(ordered) // 20]]
    x, limits = thetas - middle, np.where(high > low, _REACH * (high - low), np.inf)
    return middle + x / np.maximum((np.abs(x) / limits).max(1, keepdims=True), 1.0)


def _times(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return x * matrix if len(matrix) == 1 else linalg.product(x, matrix.T)


class Gaussian:
    """The mean and covariance of some draws: θ = mean + z @ root for standard normal z.

    With too few distinct draws, or without `full`, each matrix is one row, its diagonal.
    """

    def __init__(self, thetas: np.ndarray, full: bool = True) -> None:
        n = thetas.shape[1]
        thetas = thetas[:: 1 + len(thetas) // (_ENOUGH + _PER_DIMENSION * n)]
        thetas = winsorised(thetas) if full else thetas
        self.mean, sd = thetas.mean(0), thetas.std(0)
        self._sd = sd = np.where(sd > _NEGLIGIBLE * np.abs(self.mean), sd, 1.0)
        self.root, self.whiten = sd[None], 1 / sd[None]
        self._axes, self._lengths = np.empty((0, n)), np.empty(0)
        self._distinct = len(np.unique(thetas[:, 0])) if full and 1 < n <= _FULL_UP_TO else 0
        if self._distinct > 2 * n + 2:
            x = np.ascontiguousarray(((thetas - self.mean) / sd).T)
            variances, self._axes = linalg.eigh(linalg.product(x, x) / len(thetas))
            self._lengths = np.sqrt(np.maximum(variances, _NEGLIGIBLE))
            self.root = self._lengths[:, None] * self._axes * sd
            self.whiten = (self._axes / self._lengths[:, None] / sd).T
        self.log_volume = log(np.append(sd, self._lengths)).sum() + n * _LOG_ROOT_TWO_PI
        rows = np.concatenate([self.mean[None], self.root, self.whiten])
        self._memory = aligned_zeros(len(rows) * padded(n)).reshape(len(rows), -1)
        self._memory[:, :n] = rows
        self.table = Table(address_of(self._memory), len(self.root))

    def preconditioner(self, cost: float) -> Preconditioner:
        """The covariance along the axes that are worth it, for a gradient of `cost` nanoseconds.

        Chance alone spreads the axes' lengths by about √(dimension / draws) (Marchenko and Pastur
        1967), so a correction that small gains nothing.
        """
        n, series = len(self.mean), np.empty((2, 0))
        if not len(self._lengths):
            return Preconditioner(self._sd, self._axes, self._lengths, series)
        stretch = self._lengths / (typical := self._lengths[n // 2])
        order = np.argsort(np.minimum(stretch, 1 / stretch), kind="stable")
        kept = order[: worth_keeping(stretch[order], n, cost, 1 + math.sqrt(n / self._distinct))]
        return Preconditioner(self._sd * typical, self._axes[kept], stretch[kept], series)

    @cached_property
    def _covariance(self) -> np.ndarray:
        root = self.root
        return root * root if len(root) == 1 else linalg.product(root.T, root.T)

    def standardise(self, thetas: np.ndarray) -> np.ndarray:
        return _times(thetas - self.mean, self.whiten)

    def squared_radius(self, thetas: np.ndarray) -> np.ndarray:
        out, memory = np.empty(len(thetas)), buffer(matrix_size(4, len(self.mean)))
        _squared_radii(self.table, np.ascontiguousarray(thetas), out, memory)
        return out

    def holds(self, thetas: np.ndarray) -> np.ndarray:
        """Whether each row is within the radius that holds about 95% of the Gaussian."""
        return self.squared_radius(thetas) < bulk_radius(len(self.mean))

    def spread(self, slopes: np.ndarray) -> np.ndarray:
        """Each row times the covariance."""
        return _times(slopes, self._covariance)

    def place(self, normals: np.ndarray) -> np.ndarray:
        """The rows of θ that have these standard coordinates."""
        return self.mean + _times(normals, self.root)
