"""Whether a chain lies in a mode that holds no mass.

Height alone cannot tell, since a low mode may be wide. So a bound from above on the chain's mode is
set against a bound from below on a higher one, and whatever is in doubt counts for the chain.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from foerster.engine.numeric.random import normals
from foerster.engine.vm.machine import Machine
from foerster.inference.gaussian import Gaussian
from foerster.math import log

JUDGED_DRAWS = 200  # a fixed number, so that a short run and its extension equal a long one
_FEWEST_DRAWS = 20  # that give a usable sd
_SHRINKAGES = np.repeat([1.0, 0.5, 0.1, 0.01], 16)  # a narrower Gaussian may fit inside a ridge
_LOG_ROOT_TWO_PI_E = 1.4189385332046727  # the entropy of a standard normal


class Visit(NamedTuple):
    """Successive draws of one chain, and their log densities."""

    thetas: np.ndarray
    heights: np.ndarray


def height_margin(dimension: int) -> float:
    """A gap in log density that two draws of one mode seldom show. Its sd is about √dimension."""
    return 5 + 3 * math.sqrt(dimension)


def mass_margin(dimension: int) -> float:
    """The gap in log mass at which a mode is empty. It allows for sds that came out too small."""
    return 8 + dimension / 2


def stay(visit: Visit) -> int:
    """How many draws come before the first that is far higher than the start."""
    risen = visit.heights > visit.heights[0] + height_margin(visit.thetas.shape[1])
    return int(risen.argmax()) or len(risen)


def shortfall(low: Visit, high: Visit, density: Machine, key: tuple[int, int]) -> float:
    """A lower bound on the log of the posterior's mass over that of the mode where `low` began.

    A mode's log mass is its mean log density plus its entropy, and no law has more entropy than
    independent normals with its sds. A chain that is stuck shows too small an sd, so none counts as
    less than that of `high`.
    """
    length = stay(low)
    sds = np.maximum(low.thetas[: max(length, _FEWEST_DRAWS)].std(0), high.thetas.std(0))
    most = low.heights[:length].mean() + (log(sds) + _LOG_ROOT_TWO_PI_E).sum()
    return float(_least_log_mass(high.thetas, density, key) - most)


def _least_log_mass(thetas: np.ndarray, density: Machine, key: tuple[int, int]) -> float:
    """A lower bound on the posterior's log mass, by importance sampling around these draws.

    The mean weight is unbiased, so however badly the Gaussian fits, the chance that it is k times
    too large is under 1/k. The largest weight stands in for the sum.
    """
    fit, count, n = Gaussian(thetas), len(_SHRINKAGES), thetas.shape[1]
    z = normals(key, count * n).reshape(count, n)
    heights = density.map(fit.place(z * _SHRINKAGES[:, None]))[:, -1]
    weights = heights + 0.5 * (z * z).sum(1) + fit.log_volume + n * log(_SHRINKAGES)
    return weights[weights < np.inf].max(initial=-np.inf) - log(count)
