"""Derivatives of derivatives, where `test_operations.py` does not reach: loops, ties and blocks."""

import numpy as np
import pytest
from scipy import special

import foerster as fo
from foerster.engine import graph
from foerster.engine.array.traced import Array
from foerster.engine.compile.tape import total
from foerster.engine.graph.gradient import gradient
from foerster.math import cho_solve, logsumexp, softplus, solve_triangular
from foerster.model.joint import Joint
from tests.engine.checker import check, check_curvature, close, run

RNG = np.random.default_rng(0)
Y, A, B = RNG.normal(size=6), RNG.normal(size=(10, 10)), RNG.normal(size=(10, 3))


@pytest.mark.parametrize("x", [-30.0, -1.0, 0.0, 1.0])
@pytest.mark.parametrize("function", [softplus, lambda x: np.logaddexp(x + 1, 1.0)])
def test_four_derivatives_of_softplus(function, x):
    source, p = graph.placeholder(()), special.expit(x)
    node, variance = function(Array(source)).node, p * (1 - p)
    for expected in (p, variance, variance * (1 - 2 * p), variance * (1 - 6 * variance)):
        (node,) = gradient(node, [source])
        np.testing.assert_allclose(run(source, node, np.array([x])), expected, 1e-12, 1e-17)


@pytest.mark.parametrize("shape", [(2, 3), (3, 4), (7, 2), (70, 5)])
def test_logsumexp(shape):
    def both(f):
        return lambda a: (f(a), f(a, 0), f(a, 1, keepdims=True))

    check(both(logsumexp), RNG.normal(size=shape), reference=both(special.logsumexp))


def test_the_beta_function_is_smooth_where_its_arguments_are_equal():
    check(special.betaln, 1.5, 1.5)


def test_triangular_solves():
    def solves(a, b):
        lower = np.linalg.cholesky(a @ a.T + np.eye(10))
        return cho_solve((lower, True), b), solve_triangular(lower.T, b[:, 0], trans="T")

    check(solves, A, B)


STEPS = {
    "sum": lambda s, y, t: s + t[0] * y,
    "linear": lambda s, y, t: t[2:6].reshape(2, 2) @ s + y,
    "moving": lambda s, y, t: s[::-1] * np.tanh(y * t[0]) + t[1],
    "curved": lambda s, y, t: np.tanh(s[::-1] * s + y * t[0]),
    "single": lambda s, y, t: s * np.tanh(y * t[0]) + t[1],
    "chain": lambda s, y, t: logsumexp(s[:, None] + t[2:6].reshape(2, 2), 0) + y * t[:2],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("condensed", [False, True])
def test_a_scan_is_differentiated_twice_or_refused(name, condensed):
    @fo.model
    def model():
        t = fo.sample("t", fo.dist.Flat(), shape=8)
        start = t[6] if name == "single" else t[6:]
        fo.factor("y", np.sin(fo.scan(lambda s, y: STEPS[name](s, y, t), start, Y, keep=True)))

    joint = Joint(model().trace())
    (slopes,) = gradient(total(joint.likelihood, condensed)[0], [joint.theta])
    if name == "chain" and condensed:
        with pytest.raises(TypeError, match="log_recurrence_slopes has no gradient"):
            gradient(graph.sum_all(slopes), [joint.theta])
    else:
        check_curvature(joint.theta, slopes, RNG.normal(size=8) / 2)


def test_the_passes_keep_second_derivatives():
    theta, x = graph.placeholder((6,)), RNG.normal(size=(60, 2))
    t = Array(theta)
    mixture = np.logaddexp(np.logaddexp(t[0] * x, t[1] * x**2), t[2])
    arrays = [mixture, logsumexp(x @ t.reshape(2, 3), 1), (x[:, 0] - x @ t[:2] * t[2]) ** 2]
    hessians = []
    for condensed in (False, True):
        (slopes,) = gradient(total([x.node for x in arrays], condensed)[0], [theta])
        check_curvature(theta, slopes, Y)
        hessians.append(run(theta, gradient(graph.sum_all(slopes), [theta])[0], Y))
    close(*hessians, 1e-9)


def test_what_has_no_second_derivative_is_refused():
    x = graph.placeholder((2,))
    block = graph.segment(graph.call("a block", x, 3), 0, ())
    for node in (block, graph.sum_all(graph.apply("digamma", x))):
        (slopes,) = gradient(node, [x])
        with pytest.raises(TypeError, match="has no gradient"):
            gradient(graph.sum_all(slopes), [x])
