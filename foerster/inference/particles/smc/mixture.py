"""A population's shape: its mean and covariance, and those of any separate clusters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.native.memory import aligned_zeros, padded
from foerster.engine.numeric import linalg

_FULL_UP_TO, _CLUSTERS_UP_TO = 400, 30  # dimensions
_MOST_CUTS, _LEAST_GAIN = 3, 20.0
_LOG_ROOT_TWO_PI = 0.9189385332046728


def portable(op: str, *arrays: Any) -> Any:
    """An elementwise function of plain numbers, with the same bits on every CPU."""
    return value(graph.apply(op, *map(graph.constant, arrays)))[()]


def tamed(thetas: np.ndarray) -> np.ndarray:
    """Far outliers pulled in along their own direction, so that heavy tails leave a covariance."""
    ordered = np.sort(thetas[:: 1 + len(thetas) // 128], axis=0)
    low, middle, high = ordered[[len(ordered) // 20, len(ordered) // 2, -1 - len(ordered) // 20]]
    x = thetas - middle
    reach = (np.abs(x) / np.where(high > low, 1.5 * (high - low), np.inf)).max(1, keepdims=True)
    return middle + x / np.maximum(reach, 1.0)


def _times(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return x * matrix if len(matrix) == 1 else linalg.product(x, matrix.T)


class Ellipsoid:
    """The mean and covariance of some particles: θ = mean + z @ root for standard normal z.

    With too few distinct particles, or without `full`, each matrix is one row, its diagonal.
    """

    def __init__(self, thetas: np.ndarray, full: bool = True) -> None:
        n = thetas.shape[1]
        thetas = thetas[:: 1 + len(thetas) // (1000 + 100 * n)]
        thetas = tamed(thetas) if full else thetas
        self.mean, sd = thetas.mean(0), thetas.std(0)
        axes = sd = np.where(sd > 1e-14 * np.abs(self.mean), sd, 1.0)
        self.root, self.whiten, covariance = sd[None], 1 / sd[None], (sd * sd)[None]
        if full and 1 < n <= _FULL_UP_TO and len(np.unique(thetas[:, 0])) > 2 * n + 2:
            x = np.ascontiguousarray(((thetas - self.mean) / sd).T)
            variances, directions = linalg.eigh(linalg.product(x, x) / len(thetas))
            lengths = np.sqrt(np.maximum(variances, 1e-14))
            axes, self.root = np.append(sd, lengths), lengths[:, None] * directions * sd
            self.whiten = (directions / lengths[:, None] / sd).T
            covariance = linalg.product(self.root.T, self.root.T)
        self.covariance = covariance
        self.log_volume = portable("log", axes).sum() + n * _LOG_ROOT_TWO_PI
        rows = np.concatenate([self.mean[None], self.root, self.whiten, covariance])
        self.table = aligned_zeros(len(rows) * padded(n)).reshape(len(rows), -1)
        self.table[:, :n] = rows

    def standardise(self, thetas: np.ndarray) -> np.ndarray:
        return _times(thetas - self.mean, self.whiten)

    def squared_radius(self, thetas: np.ndarray) -> np.ndarray:
        return np.square(self.standardise(thetas)).sum(1)

    def holds(self, thetas: np.ndarray) -> np.ndarray:
        """Whether each row is within the radius that holds about 95% of the Gaussian."""
        n = len(self.mean)
        return self.squared_radius(thetas) < n + 2 * math.sqrt(2 * n)

    def spread(self, slopes: np.ndarray) -> np.ndarray:
        """Each row times the covariance."""
        return _times(slopes, self.covariance)

    def place(self, normals: np.ndarray) -> np.ndarray:
        """The rows of θ that have these standard coordinates."""
        return self.mean + _times(normals, self.root)


def _clusters(thetas: np.ndarray, whole: Ellipsoid, cuts: int) -> list[tuple[int, Ellipsoid]]:
    """Cut across a coordinate or a principal axis, if two Gaussians then fit far better than one.

    A part with share s and variance v costs s log(√v / s) a particle. Cutting one Gaussian in two
    raises that cost, so only real gaps and long tails are cut.
    """
    count, n = thetas.shape
    sizes = np.arange(n + 2, count - n - 1)
    if not cuts or not len(sizes):
        return [(count, whole)]
    views = np.concatenate([thetas - whole.mean, whole.standardise(thetas)], 1).T
    ordered = np.sort(views, axis=1)

    def cost(x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        x = x - x[:, :1]
        mean, square = (power.cumsum(1)[:, sizes - 1] / sizes for power in (x, x * x))
        spread = (square - mean * mean) * np.square(count / sizes)
        return 0.5 * sizes * portable("log", np.where(spread > 0, spread, np.inf))

    sizes = sizes[(np.minimum(sizes, count - sizes) < 64) | (sizes % 8 == 0)]
    with np.errstate(all="ignore"):
        gains = cost(ordered, np.array([count])) - cost(ordered, sizes)
        gains = np.nan_to_num(gains - cost(ordered[:, ::-1], count - sizes), nan=0.0)
    view, best = np.unravel_index(gains.argmax(), gains.shape)
    below = views[view] < ordered[view, sizes[best]]
    if gains[view, best] < _LEAST_GAIN or below.sum() < 2:
        return [(count, whole)]
    parts = thetas[below], thetas[~below]
    return [found for part in parts for found in _clusters(part, Ellipsoid(part), cuts - 1)]


class Mixture:
    """`parts[0]` fits the whole population. If it falls into clusters, a part follows for each.

    Proposals from the mixture carry particles between modes, which corrects the modes' weights.
    Shares go as the root of a cluster's size, so a mode that has become rare is still proposed.
    Places that the population has `missed` come last, and share half of the proposals.
    """

    def __init__(
        self, thetas: np.ndarray, full: bool = True, missed: Sequence[Ellipsoid] = ()
    ) -> None:
        self.parts, shares = [Ellipsoid(thetas, full)], [1.0]
        if full and thetas.shape[1] <= _CLUSTERS_UP_TO:
            distinct = thetas[np.append(True, (thetas[1:] != thetas[:-1]).any(1))]
            clusters = _clusters(distinct, self.parts[0], _MOST_CUTS)
            if len(clusters) > 1:
                self.parts += [part for _, part in clusters]
                shares = [len(distinct) / 25, *(size for size, _ in clusters)]
        self.parts += missed
        roots = np.append(
            np.sqrt(shares) / np.sqrt(shares).sum(), [1 / len(missed) for _ in missed]
        )
        self.shares = roots / roots.sum()
        self.log_heights = portable("log", self.shares) - [p.log_volume for p in self.parts]

    def draw(self, normals: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """A row of θ for each row of normals, with Gaussian parts."""
        chosen = np.searchsorted(self.shares.cumsum()[:-1], uniforms)
        thetas = np.empty_like(normals)
        for index in np.unique(chosen):
            thetas[chosen == index] = self.parts[index].place(normals[chosen == index])
        return thetas

    def log_density(self, thetas: np.ndarray) -> np.ndarray:
        """The density of what `draw` gives."""
        terms = (
            height - 0.5 * part.squared_radius(thetas)
            for height, part in zip(self.log_heights, self.parts)
        )
        return reduce(lambda a, b: portable("logaddexp", a, b), terms)
