from itertools import product

import mpmath as mp
import numba
import numpy as np
import pytest

from foerster.engine.numeric.incomplete import log_betainc, log_gamma_tail

SHAPES = [1e-12, 0.019, 0.021, 0.5, 1, 7.5, 40, 900.5]
Z = [-30, -3, -0.9, 0, 0.2, 1.1, 30]


@numba.njit
def tails(a, b, x):
    return log_betainc(a, b, x), log_gamma_tail(a, x, -1.0), log_gamma_tail(a, x, 1.0)


def beta(a, b, x):
    return tails(float(a), float(b), float(x))[0]


def gamma(a, x):
    return tails(float(a), 1.0, float(x))[1:]


def close(exact):
    return pytest.approx(exact, rel=1e-11, abs=1e-300)


def logs(lower, upper):
    """Both logarithms, from whichever tail is smaller."""
    if lower < upper:
        return float(mp.log(lower)), float(mp.log1p(-lower))
    return float(mp.log1p(-upper)), float(mp.log(upper))


def by_quadrature(log_density, x, mean, spread):
    """Both logarithms for large shapes, where mpmath's series are too slow."""
    step = (1 if x > mean else -1) * spread / max(1, abs(x - mean) / spread)
    peak = log_density(x)
    cuts = [0, 2, 6, 15, 45]
    area = mp.quad(
        lambda t: mp.exp(log_density(x + step * t) - peak), cuts, method="gauss-legendre"
    )
    near = area * abs(step) * mp.exp(peak)
    return logs(1 - near, near) if x > mean else logs(near, 1 - near)


@pytest.fixture(autouse=True)
def precision():
    with mp.workdps(40):
        yield


@pytest.mark.parametrize("a", SHAPES)
def test_gamma(a):
    for x in [1e-300, 1e-9, 0.3, 1, 1.1, 5, 600, 1e5, a / 2, a, a + 0.99, a + 1.01, 1.5 * a]:
        lower = mp.gammainc(a, 0, x, regularized=True)
        assert gamma(a, x) == close(logs(lower, mp.gammainc(a, x, regularized=True))), x


@pytest.mark.parametrize(("a", "b"), list(product(SHAPES, SHAPES)))
def test_beta(a, b):
    for x in [1e-200, 1e-9, 0.01, 0.4, 0.7, 0.999, 1 - 1e-12, (a + 1) / (a + b + 2)]:
        lower = mp.betainc(a, b, 0, x, regularized=True)
        upper = mp.betainc(b, a, 0, 1 - mp.mpf(x), regularized=True) if lower > 0.5 else 1 - lower
        assert beta(a, b, x) == close(logs(lower, upper)[0]), x


@pytest.mark.parametrize("a", [1e5, 9e8, 2e9, 1e17])
def test_gamma_of_large_shape(a):
    a, constant = mp.mpf(a), mp.loggamma(a)
    for z in Z:
        x = mp.mpf(float(a + z * mp.sqrt(a)))
        exact = by_quadrature(lambda t: (a - 1) * mp.log(t) - t - constant, x, a, mp.sqrt(a))
        assert gamma(a, x) == close(exact), z


@pytest.mark.parametrize(("a", "b"), [(1e5, 3e5), (9e8, 9e8), (2e9, 7e9), (1e4, 1e16), (1e14, 1e4)])
def test_beta_of_large_shapes(a, b):
    a, b = mp.mpf(a), mp.mpf(b)
    constant, mean, spread = mp.log(mp.beta(a, b)), a / (a + b), mp.sqrt(a * b / (a + b) ** 3)

    def log_density(t):
        return (a - 1) * mp.log(t) + (b - 1) * mp.log(1 - t) - constant

    for z in Z:
        x = mp.mpf(float(mean + z * spread))
        assert beta(a, b, x) == close(by_quadrature(log_density, x, mean, spread)[0]), z


def test_ends_of_the_range():
    assert (beta(2, 3, 0), beta(2, 3, 1)) == (-np.inf, 0)
    assert (gamma(2, 0), gamma(2, np.inf)) == ((-np.inf, 0), (0, -np.inf))


def test_a_log_probability_exactly_for_valid_input():
    values = [np.nan, -1, 0, 1e-300, 1e-20, 0.5, 1 - 2**-53, 1, 3, 1e20, 1e300, np.inf]
    for a, b, x in product(values, repeat=3):
        valid = 0 < a < np.inf and x >= 0
        assert all(tail <= 0 if valid else np.isnan(tail) for tail in gamma(a, x)), (a, x)
        valid = valid and 0 < b < np.inf and x <= 1
        assert beta(a, b, x) <= 0 if valid else np.isnan(beta(a, b, x)), (a, b, x)
