"""The elementary and special functions against mpmath, and their special values against SciPy."""

from functools import cache

import mpmath as mp
import numba
import numpy as np
import pytest
import scipy.special as sp

from foerster.engine.native import lanes
from foerster.engine.native.memory import pointer
from foerster.engine.numeric import elementary, special

TINY, HUGE = 5e-324, np.finfo(float).max
EDGES = np.array([0, TINY, 1e-310, 1e-300, 0.5, 1, 2, 3, 2.0**53, 1e300, HUGE, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])
COUNT = 150


@cache
def compiled(formula):
    """`formula` on arrays. It also checks that vectors and single doubles give the same bits."""
    binary = formula in (elementary.power, special.log_rising)

    def either(x, y):
        return formula(x, y) if binary else formula(x)

    single = lanes.scalar(either)
    vector = lanes.sweep(lambda out, x, y: out.set(either(x.get(), y.get())))

    @numba.njit(_nrt=False)
    def both(n, x, y, first, second):
        vector(n, pointer(first), pointer(x), pointer(y))
        for i in range(n):
            second[i] = single(x[i], y[i])

    def run(x, y=0.0):
        n = len(x)
        arrays = np.zeros((4, n + lanes.WIDTH))
        arrays[0, :n], arrays[1, :n] = x, y
        both(n, *arrays)
        np.testing.assert_array_equal(arrays[2, :n], arrays[3, :n])
        return arrays[2, :n]

    return run


def points(*ranges):
    """Uniform on each range, or uniform in the logarithm if it spans orders of magnitude."""
    u = np.random.default_rng(0).random(COUNT)
    return np.concatenate(
        [
            np.sign(a) * np.exp(np.log(abs(a)) * (1 - u) + np.log(abs(b)) * u)
            if np.sign(a) == np.sign(b) and abs(b) / 1e3 > abs(a)
            else a + (b - a) * u
            for a, b in ranges
        ]
    )


def ulps(formula, exact, *arguments, at_least=0.0):
    with mp.workdps(50):
        truths = [exact(*map(mp.mpf, row)) for row in zip(*arguments)]
        units = np.spacing(np.maximum(np.abs(np.array(truths, float)), at_least))
        results = compiled(formula)(*arguments)
        return np.max([float(abs(r - t) / u) for r, t, u in zip(results, truths, units)])


def exact_erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e6 else (1 - 0.5 / x**2) / (x * mp.sqrt(mp.pi))


def exact_log_ndtr(x):
    if x < 0:
        return mp.log(exact_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2
    return mp.log1p(-mp.ncdf(-x))


def exact_ndtri(p):
    x = mp.mpf(sp.ndtri(float(p)))
    return x - (mp.ncdf(x) - p) / mp.npdf(x)


def exact_trigamma(x):
    return mp.psi(1, x)


def scipy_trigamma(x):
    return np.where((x <= 0) & (x == np.floor(x)), np.inf, sp.polygamma(1, np.clip(x, -9, None)))


def scipy_gammaln(x):
    """SciPy overflows for subnormal x, and gives -inf at -inf."""
    return np.where(abs(x) < 1e-300, -np.log(abs(x)), abs(sp.gammaln(x)))


def within_reach(function):
    return lambda x: np.where(abs(x) <= 2.0**48, function(x), np.nan)


SMALL, POSITIVE = (1e-320, 1), (1e-320, 1e305)
ANGLES = [(-7, 7), SMALL, (1, 2.0**48), (2.0**47, 2.0**48)]
# formula: (mpmath's, SciPy's, the bound in ulp, the ranges)
CASES = {
    elementary.exp: (mp.exp, np.exp, 2, [(-1, 1), (-746, 709.78), (-746, -707), (709, 709.78)]),
    elementary.expm1: (mp.expm1, np.expm1, 2, [(-1, 1), (-45, 45), SMALL, (709, 709.78)]),
    elementary.log: (mp.log, np.log, 2, [(0.3, 3), (0.999, 1.001), POSITIVE]),
    elementary.log1p: (mp.log1p, np.log1p, 2, [(-1, 2), (-1e-20, -1), POSITIVE, (1e307, HUGE)]),
    elementary.tanh: (mp.tanh, np.tanh, 4, [(-1, 1), (-25, 25), SMALL]),
    elementary.sin: (mp.sin, within_reach(np.sin), 2, ANGLES),
    elementary.cos: (mp.cos, within_reach(np.cos), 2, ANGLES),
    elementary.arcsin: (mp.asin, np.arcsin, 4, [(-1, 1), (0.9999, 1), SMALL]),
    elementary.arctan: (mp.atan, np.arctan, 4, [(-4, 4), POSITIVE]),
    elementary.floor: (mp.floor, np.floor, 0, [(-4, 4), (1, 1e18), (-1e-3, -1e18)]),
    special.erf: (mp.erf, sp.erf, 8, [(-2, 2), (-7, 7), SMALL]),
    special.erfc: (mp.erfc, sp.erfc, 8, [(-6, 6), (0, 28)]),
    special.erfcx: (exact_erfcx, sp.erfcx, 8, [(-26.6, 0), (0, 9), (1, 1e25), POSITIVE]),
    special.ndtr: (mp.ncdf, sp.ndtr, 8, [(-4, 4), (-39, 9)]),
    special.log_ndtr: (exact_log_ndtr, sp.log_ndtr, 8, [(-4, 4), (-39, 39), (-1, -1e150)]),
    special.ndtri: (exact_ndtri, sp.ndtri, 8, [(0, 1), (1e-9, 0.1), SMALL, (1 - 1e-12, 1)]),
    special.gammaln: (mp.loggamma, scipy_gammaln, 8, [(0, 3), (0, 20), (1.99, 2.01), POSITIVE]),
    special.digamma: (mp.digamma, sp.digamma, 8, [(0, 3), (0, 20), (1.46, 1.47), (1e-300, 1e300)]),
    special.trigamma: (exact_trigamma, scipy_trigamma, 8, [(0, 20), (1, 1e25), (1e-150, 1e300)]),
}
every_formula = pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)


@every_formula
def test_accuracy(formula):
    exact, _, bound, ranges = CASES[formula]
    assert ulps(formula, exact, points(*ranges)) <= bound


@every_formula
def test_special_values(formula):
    with np.errstate(all="ignore"):
        expected = CASES[formula][1](EDGES)
    result = compiled(formula)(EDGES)
    np.testing.assert_allclose(result, expected, rtol=1e-14, atol=2 * TINY)
    if formula.__module__ == elementary.__name__:
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(result[zero]), np.signbit(expected[zero]))


def test_values_that_are_exact():
    zero = np.zeros(1)
    assert compiled(special.ndtr)(zero) == 0.5
    for formula in (elementary.exp, elementary.cos, special.erfc, special.erfcx):
        assert compiled(formula)(zero) == 1


def test_gamma_functions_of_negative_arguments():
    x = points((-30, 0), (-1e-100, -1e3))
    assert ulps(special.gammaln, lambda x: mp.loggamma(x).real, x, at_least=8) <= 8
    assert ulps(special.digamma, mp.digamma, x, at_least=8) <= 8
    assert ulps(special.trigamma, exact_trigamma, x) <= 8


def test_power_is_accurate_up_to_overflow():
    x = points((0.5, 2), (0.999, 1.001), (1e-320, 1e300))
    y = np.random.default_rng(1).uniform(-740, 709, len(x)) / np.log(x)
    assert ulps(elementary.power, mp.power, x, y) <= 2


def test_power_special_values():
    x, y = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        expected = np.power(x, y)
    result, number = compiled(elementary.power)(x, y), ~np.isnan(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-15)
    np.testing.assert_array_equal(np.signbit(result[number]), np.signbit(expected[number]))


def test_whole_powers_are_exact():
    pairs = [(x, y) for x in range(-300, 300) for y in range(54) if abs(x**y) < 2**53]
    result = compiled(elementary.power)(*np.array(pairs).T)
    np.testing.assert_array_equal(result, [x**y for x, y in pairs])


def test_log_rising():
    a = np.append(points((0.01, 20), (1, 1e20), (1, 1e20)), 6e16)
    n = np.append(np.random.default_rng(1).permutation(points((0, 3), (0, 50), (1e-9, 1e20))), 39)
    exact = lambda a, n: mp.loggamma(a + n) - mp.loggamma(a)  # noqa: E731
    assert ulps(special.log_rising, exact, a, n, at_least=8) <= 8
    a, n = [1e-9, 50, np.inf, np.inf, 2, -1, 1, np.nan], [0, 0, 0, 1, np.inf, 1, -1, 0]
    expected = [0, 0, 0, np.inf, np.inf, np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(compiled(special.log_rising)(a, n), expected)
