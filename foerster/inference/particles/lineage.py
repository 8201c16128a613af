"""Monte Carlo errors from the particles' family tree, for the filter and the SMC sampler.

Particles that descend from one ancestor form a family. Families count as independent, and the
particles within one as dependent (Chan and Lai 2013). Resampling leaves ever fewer families, so
each particle is labelled with its ancestors at two past times, and the older label gives way to the
newer when few are left, much as in Olsson and Douc (2019).
"""

import math

import numpy as np

from foerster.engine.native.jit import kernel
from foerster.engine.numeric.scalars import log
from foerster.posterior.posterior import Posterior

FEW = 5  # effective particles, or families, from which no error can be estimated
LEAST_ESS = 100  # for errors under a tenth of an sd
_STRETCHES = 200  # of Markov chains, which are long enough to be nearly independent
_FAMILIES = 100  # that estimate a variance to about 15%
_MOST_CONCENTRATION = 0.95  # so that a single family gives a large variance, and not infinity


def families_of(post: Posterior) -> np.ndarray:
    """The family of each draw. A stretch of a Markov chain counts as one."""
    count = post.chains * post.draws
    return post.stats.get("family", np.arange(count) * _STRETCHES // count).ravel()


def variance_of_sum(terms: np.ndarray, families: np.ndarray) -> float:
    """The variance of a sum of centred terms: the sum of the families' squared totals."""
    return float(np.square(np.bincount(families.astype(np.intp, copy=False), terms)).sum())


def concentration(families: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The sum of the squared shares of weight that families hold. Its inverse counts them."""
    weights = np.ones(len(families)) if weights is None else weights
    return variance_of_sum(weights, families) / float(np.square(weights.sum()))


@kernel
def variance_since(base: float, crowding: float) -> float:
    """What the log evidence's variance gained while the concentration rose from `base`."""
    return log((1 - min(base, _MOST_CONCENTRATION)) / (1 - min(crowding, _MOST_CONCENTRATION)))


@np.errstate(all="ignore")
def least_ess(table: np.ndarray, families: np.ndarray) -> float:
    """The smallest effective sample size of a column's mean. One that is constant has none."""
    columns = np.ascontiguousarray(table.T) - table[0][:, None]
    columns -= columns.mean(1, keepdims=True)
    sizes = [np.square(x).sum() / variance_of_sum(x, families) for x in columns]
    return len(table) * float(np.fmin.reduce(sizes, initial=math.inf))


class Lineage:
    """The families of an SMC sampler, and the variance of the log evidence that follows from them.

    To first order, the error of the log evidence is the sum of every change in every particle's
    normalised weight. Totalling those changes by family, where the filter reads the variance off
    the concentration, leaves out the noise of resampling, which would swamp a short step's.
    """

    def __init__(self, families: np.ndarray) -> None:
        self._newer = self._older = families
        self._totals, self._closed = np.zeros(families.max() + 1), 0.0

    def reweigh(self, changes: np.ndarray) -> None:
        self._totals += np.bincount(self._newer, changes, len(self._totals))

    def descend(self, parents: np.ndarray, chains: int) -> None:
        """Each new particle comes from its entry in `parents`, by one of so many chains."""
        self._newer, self._older = self._newer[parents], self._older[parents]
        if 1 / concentration(self._newer) < min(_FAMILIES, chains / 4):
            self._closed, self._totals = self.variance, np.zeros(parents.max() + 1)
            self._newer, self._older = parents, self._newer

    @property
    def variance(self) -> float:
        return self._closed + float(np.square(self._totals).sum())

    @property
    def families(self) -> np.ndarray:
        """The oldest families that are still many."""
        older, newer = 1 / concentration(self._older), 1 / concentration(self._newer)
        return self._older if older > min(_FAMILIES, newer) / 3 else self._newer
