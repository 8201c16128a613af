"""The evidence's Monte Carlo error, and a second estimate of it from the last particles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from foerster.engine.numeric.random import normals, uniforms
from foerster.inference.particles.smc.mixture import Mixture, portable
from foerster.inference.particles.smc.target import Point, Target

_FAMILIES = 100


def _variance(terms: np.ndarray, families: np.ndarray) -> float:
    """Of a sum of centred terms, if families are independent."""
    return float(np.square(np.bincount(families, terms)).sum())


def effective_count(families: np.ndarray) -> float:
    """The number of equal families that would be as diverse as these."""
    return len(families) * len(families) / _variance(np.ones(len(families)), families)


def least_ess(thetas: np.ndarray, families: np.ndarray) -> float:
    """The smallest effective sample size of a coordinate's mean, if families are independent."""
    columns = np.ascontiguousarray((thetas - thetas.mean(0)).T)
    sizes = (np.square(x).sum() / (_variance(x, families) or math.nan) for x in columns)
    return len(thetas) * min(sizes)


class Lineage:
    """Who descends from whom, and the variance of the log evidence that follows from it.

    To first order, the error of the log evidence is the sum of every change in every particle's
    normalised weight. Changes within a family are dependent, the more so if moves mix badly, so the
    variance is the sum of the families' squared totals (Chan and Lai 2013). Resampling leaves ever
    fewer families, which would end in an estimate of zero. So when few remain, their totals are
    closed and the current parents found new ones, much as in Olsson and Douc (2019).
    """

    def __init__(self, families: np.ndarray) -> None:
        self._young = self._old = families
        self._totals, self._closed = np.zeros(families.max() + 1), 0.0

    def reweigh(self, changes: np.ndarray) -> None:
        self._totals += np.bincount(self._young, changes, len(self._totals))

    def descend(self, parents: np.ndarray, chains: int) -> None:
        """Each new particle comes from its entry in `parents`, by one of so many chains."""
        self._young, self._old = self._young[parents], self._old[parents]
        if effective_count(self._young) < min(_FAMILIES, chains / 4):
            self._closed, self._totals = self.variance, np.zeros(parents.max() + 1)
            self._young, self._old = parents, self._young

    @property
    def variance(self) -> float:
        return self._closed + float(np.square(self._totals).sum())

    @property
    def families(self) -> np.ndarray:
        """The oldest families that are still many."""
        is_many = effective_count(self._old) > min(_FAMILIES, effective_count(self._young)) / 3
        return self._old if is_many else self._young


def posterior_density(at: Point, position: Any) -> Any:
    return at.prior + at.likelihood


def bridge(
    target: Target,
    thetas: np.ndarray,
    families: np.ndarray,
    fit: Mixture,
    guess: float,
    key: tuple[int, int],
) -> tuple[float, float]:
    """The log evidence and its variance by bridge sampling (Meng and Wong 1996).

    The mixture q must `fit` the first half of the particles. With r = log(prior × likelihood / q),
    the estimate c makes Σ expit(r - c) over draws of q equal Σ expit(c - r) over the other half.
    Every term is bounded, so tails do no harm, and errors made along the path do not add up. The
    variance is infinite if the two overlap too little.
    """
    middle = len(thetas) // 2
    thetas, families = thetas[middle:], families[middle:]
    fresh = fit.draw(normals(key, thetas.size).reshape(thetas.shape), uniforms(key, len(thetas)))
    drawn, held = (
        target.evaluate(posterior_density, x) - fit.log_density(x) for x in (fresh, thetas)
    )
    for _ in range(50):
        up, down = (portable("exp", -np.maximum(x, -600)) for x in (drawn - guess, guess - held))
        up, down = 1 / (1 + up), 1 / (1 + down)
        slope = (up * (1 - up)).sum() / up.sum() + (down * (1 - down)).sum() / down.sum()
        step = float(portable("log", up.sum() / down.sum()) / max(slope, 0.5))
        guess += step
        if abs(step) < 1e-6:
            break
    if not (abs(step) < 1e-6 and up.sum() > 10):
        return guess, math.inf
    variance = np.square(up - up.mean()).sum() + _variance(down - down.mean(), families)
    return guess, float(variance / np.square(up.sum()))
