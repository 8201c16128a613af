"""Condensing a long sum must change neither its value nor its gradient."""

import numpy as np
import pytest

from foerster.engine import graph
from foerster.engine.array.traced import Array
from foerster.engine.compile.rows import Rows
from foerster.engine.compile.tape import lower, total
from foerster.engine.graph.gradient import gradient
from foerster.engine.vm.instructions import Op

RNG = np.random.default_rng(0)
N = 9000
X, Y = RNG.normal(size=(N, 4)), RNG.normal(size=N)
FEW, MANY, FLAG = RNG.integers(5, size=N), RNG.integers(60, size=N), RNG.integers(2, size=N)

# Each sum, and the longest array that its tape may hold.
SUMS = {
    "regression": (lambda t: ((Y - t[0] - X @ t[1:5]) / np.exp(t[5])) ** 2, 70),
    "collinear": (lambda t: (Y - X[:, [0, 0, 1]] @ t[:3] - t[3] * X[:, 0]) ** 2, 70),
    "weighted": (lambda t: ((t[:5][FEW] * X[:, 1] - Y) / (1 + FLAG)) ** 2, 70),
    "grouped": (lambda t: (Y - t[:60][MANY] - t[60] * FLAG) ** 2, 120),
    "varying scale": (lambda t: ((Y - t[:60][MANY]) / np.exp(t[60] * FLAG)) ** 2, 1024),
    "repeated": (lambda t: FLAG * t[:5][FEW] - np.logaddexp(0, t[:5][FEW]), 70),
    "logistic": (lambda t: FLAG * (X @ t[:4]) - np.logaddexp(0, X @ t[:4]), 1024),
    "coupled": (lambda t: np.cumsum(t[0] * Y) ** 2 / N, N),
}


def tape_of(formula, condensed):
    theta = graph.placeholder((64,))
    varying, known = total([formula(Array(theta)).node], condensed)
    return lower(theta, graph.pack([*gradient(varying, [theta]), varying + known]))


@pytest.mark.parametrize("name", SUMS)
def test_condensed_sum_keeps_its_value_and_gradient(name):
    formula, longest = SUMS[name]
    thetas = np.random.default_rng(1).normal(size=(3, 64))
    tape = tape_of(formula, condensed=True)
    found = tape.map(thetas)
    np.testing.assert_allclose(found[:, -1], [formula(t).sum() for t in thetas], rtol=1e-11)
    np.testing.assert_allclose(found, tape_of(formula, False).map(thetas), rtol=1e-9, atol=1e-8)
    assert tape.code[:, 5].max() <= longest


def test_the_root_of_a_variance_is_skipped_and_a_negative_one_is_still_refused():
    def normal(t):
        sd = np.sqrt(t[0] + t[1] * X[:, 0] ** 2)
        return -0.5 * (Y / sd) ** 2 - np.log(sd)

    thetas = np.ones((2, 64))
    thetas[1, 0] = -1
    tape = tape_of(normal, condensed=True)
    assert Op.sqrt not in tape.code[:, 0]
    np.testing.assert_allclose(tape.map(thetas)[:, -1], [normal(thetas[0]).sum(), np.nan])
    assert np.isnan(
        tape_of(lambda t: (Y / np.sqrt(t[0] * X[:, 0] ** 2)) ** 2, True).map(thetas)[1, -1]
    )


def test_least_squares_survives_a_huge_offset():
    x = 1e8 + X[:, 0]
    y = 3 * x + 1e-3 * Y
    theta = np.zeros((1, 64))
    theta[0, 1] = 3
    found = tape_of(lambda t: (y - t[0] - t[1] * x) ** 2, condensed=True).map(theta)[0, -1]
    assert found == pytest.approx(((y - 3 * x) ** 2).sum(), rel=1e-3)


@pytest.mark.parametrize("name", SUMS)
def test_selected_rows_are_those_of_the_whole(name):
    theta, index = graph.placeholder((64,)), np.array([7, 0, N - 1, 7])
    (some,) = Rows([SUMS[name][0](Array(theta)).node]).select(index)
    point = np.random.default_rng(2).normal(size=64)
    np.testing.assert_allclose(lower(theta, some).map(point[None])[0], SUMS[name][0](point)[index])
