"""Leave-one-out predictive densities by Pareto-smoothed importance sampling.

Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling", with the tail
length and the prior on k that ArviZ uses.
"""

import math

import numpy as np

from foerster.engine.native.jit import kernel
from foerster.engine.native.memory import pointer
from foerster.posterior.diagnostics import in_chunks

_SHORTEST_TAIL = 5
_ROUNDING = 1e-8  # log likelihoods this close are one number, even after terms of 1e6 cancel


@kernel
def _mean_logs(rates: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """The mean of log(1 - rate·x) for each rate of each row, by logs of running products."""
    n, count = x.shape[1], rates.shape[1]
    for entry in range(len(x) * count):
        rate, start = pointer(rates)[entry], entry // count * n
        total, product = 0.0, 1.0
        for i in range(start, start + n):
            factor = 1.0 - rate * pointer(x)[i]
            if not 1e-300 < product * factor < 1e300:
                total, product = total + math.log(product), 1.0
            product *= factor
        pointer(out)[entry] = (total + math.log(product)) / n


def _fit_pareto(x: np.ndarray, quartile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shape k and scale of a generalised Pareto law for each ascending row, as columns.

    Zhang and Stephens (2009) average the rate -k/scale over a grid, weighted by profile likelihood.
    Then k shrinks towards 0.5 as if by ten more draws.
    """
    n = x.shape[1]
    count = 30 + math.isqrt(n)
    rates = (1 - np.sqrt(count / np.arange(0.5, count))) / (3 * quartile) + 1 / x[:, -1:]
    shapes = np.empty(rates.shape)
    _mean_logs(rates, x, shapes)
    inverse_scales = np.where(shapes == 0, 1 / x.mean(axis=1, keepdims=True), -rates / shapes)
    profile = n * (np.log(inverse_scales) - shapes)
    weights = np.exp(profile - profile.max(axis=1, keepdims=True))
    rate = (rates * weights).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    k = np.log1p(-rate * x).mean(axis=1, keepdims=True)
    return (n * k + 10 * 0.5) / (n + 10), -k / rate


def _smooth(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Smoothed log ratios and k, from rows that hold a cut-off and then a tail ascending to 0."""
    tail, cutoff = logs[:, 1:], np.exp(logs[:, :1])
    n = tail.shape[1]
    if n < _SHORTEST_TAIL:
        return tail, np.full(len(tail), np.nan)
    excess, quarter = np.exp(tail) - cutoff, int(n / 4 - 0.5)
    quartile = excess[:, quarter, None]
    k, scale = _fit_pareto(excess, quartile)
    k[np.isnan(k)] = np.inf  # ratios too far apart for doubles
    underflows = (quartile < np.finfo(float).tiny) & (tail[:, quarter, None] > tail[:, :1])
    k[quartile <= excess[:, :1]] = np.nan
    k[underflows & (tail[:, quarter, None] < -1)] = np.inf
    exponential = -np.log1p(-np.arange(0.5, n) / n)
    quantiles = cutoff + scale * np.where(k == 0, exponential, np.expm1(k * exponential) / k)
    return np.where(np.isfinite(k), np.minimum(np.log(quantiles), 0), tail), k[:, 0]


def _log_sum_exp(x: np.ndarray) -> np.ndarray:
    top = np.nan_to_num(x.max(axis=1, initial=-np.inf), neginf=0.0)
    terms = x - top[:, None]
    return top + np.log(np.exp(terms, out=terms).sum(axis=1))


def psis_loo(
    log_likelihood: np.ndarray, reff: float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each observation's elpd, lppd and Pareto k, from an array (observation, chain, draw).

    elpd = log(Σ w·p / Σ w), where the weights w are 1/p with their largest smoothed. `reff`, the
    posterior's mean ESS per draw, sets how many those are; NaN counts as 1. Where the tail nearly
    all ties or has under five draws, k is NaN and nothing is smoothed. Where a few weights dwarf
    the rest beyond the range of doubles, k is infinite. A likelihood that is constant, up to
    rounding, needs no weights, and its k is 0.
    """
    size = math.prod(log_likelihood.shape[1:])
    reff = reff if reff > 0 else 1.0
    length = int(3 * math.sqrt(size / reff)) if size * reff > 225 else size // 5

    def pointwise(chunk: np.ndarray) -> np.ndarray:
        chunk = chunk.reshape(len(chunk), size)
        least = chunk.min(axis=1)
        ratios = least[:, None] - chunk
        ratios.partition(size - length - 1)
        ratios[:, -length - 1 :].sort()
        smoothed, k = _smooth(ratios[:, -length - 1 :])
        # Outside the tail, w·p is the same for every draw.
        gain = _log_sum_exp(smoothed - ratios[:, size - length :])
        ratios[:, size - length :] = smoothed
        elpd = least + np.logaddexp(math.log(size - length), gain) - _log_sum_exp(ratios)
        elpd[least == -np.inf], k[least == -np.inf] = -np.inf, np.inf
        is_constant = chunk.max(axis=1) - least < _ROUNDING + 1e-14 * np.abs(least)
        k[is_constant & (length >= _SHORTEST_TAIL)] = 0.0
        k[np.isnan(elpd)] = np.nan
        return np.array([elpd, _log_sum_exp(chunk) - math.log(size), k])

    elpd, lppd, k = in_chunks(pointwise, log_likelihood)
    return elpd, lppd, k
