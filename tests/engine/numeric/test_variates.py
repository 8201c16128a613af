from itertools import product

import numba
import numpy as np
import pytest
from scipy import special, stats

from foerster.engine.numeric.variates import binomial_variate, log_gamma_variate, poisson_variate

GAMMA, POISSON, BINOMIAL = range(3)
U, JITTER = np.random.default_rng(0).random((2, 100_000))


@numba.njit
def fill(out, kind, first, second, u):
    for i in range(len(u)):
        if kind == GAMMA:
            out[i] = log_gamma_variate(first, u[i])
        elif kind == POISSON:
            out[i] = poisson_variate(first, u[i])
        else:
            out[i] = binomial_variate(first, second, u[i])


def draw(kind, first, second=0.0, u=U):
    out = np.empty(len(u))
    fill(out, kind, float(first), float(second), np.array(u, float))
    return out


def assert_uniform(values):
    assert stats.kstest(values, "uniform").pvalue > 1e-5
    assert abs(np.mean(special.ndtri(values) ** 2) - 1) < 5 * np.sqrt(2 / len(values))


def assert_counts_follow(counts, distribution):
    assert (counts == np.floor(counts)).all()
    if distribution.var() > 1e10:  # normal, as far as this many draws can tell
        assert_uniform(special.ndtr((counts - distribution.mean()) / distribution.std()))
    else:
        values, index = np.unique(counts, return_inverse=True)
        assert_uniform(distribution.cdf(values)[index] - JITTER * distribution.pmf(values)[index])


@pytest.mark.parametrize("shape", [0.001, 0.3, 1, 2.5, 100, 1e5])
def test_gamma(shape):
    assert_uniform(stats.loggamma(shape).cdf(draw(GAMMA, shape)))


def test_gamma_of_huge_shape():
    assert_uniform(special.ndtr((draw(GAMMA, 1e18) - np.log(1e18)) * 1e9))


@pytest.mark.parametrize("rate", [0.01, 1, 9.99, 10, 37.5, 1e4, 1e15, 1e22])
def test_poisson(rate):
    assert_counts_follow(draw(POISSON, rate), stats.poisson(rate))


@pytest.mark.parametrize(
    ("n", "p"),
    [(1, 0.3), (19, 0.5), (20, 0.5), (30, 0.9), (100, 0.8), (1e4, 0.3), (1e12, 2e-12), (1e18, 0.4)],
)
def test_binomial(n, p):
    assert_counts_follow(draw(BINOMIAL, n, p), stats.binom(n, p))


def test_certain_outcomes():
    assert (draw(POISSON, 0) == 0).all()
    for n, p in [(0, 0.3), (0, 1), (7, 0), (7, 1), (1e300, 1)]:
        assert (draw(BINOMIAL, n, p) == n * p).all()


def test_nan_exactly_for_invalid_input():
    values = [np.nan, -np.inf, -1, 0, 5e-324, 2**-53, 0.5, 1 - 2**-53, 1, 9, 1e40, 1e308, np.inf]
    u = np.concatenate([values, U[:100]])
    valid = (u > 0) & (u < 1)
    for x, p in product(values, values):
        size = 0 <= x < np.inf
        assert (np.isnan(draw(GAMMA, x, u=u)) != (valid & size & (x > 0))).all()
        assert ((draw(POISSON, x, u=u) >= 0) == (valid & size)).all()
        counts, possible = draw(BINOMIAL, x, p, u), size and x % 1 == 0 and 0 <= p <= 1
        assert (((counts >= 0) & (counts <= x)) == (valid & possible)).all()
