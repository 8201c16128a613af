import subprocess
import sys

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import foerster as fo
from foerster.engine.array.traced import data
from tests.engine.checker import check, close, run, traced

RNG = np.random.default_rng(0)
A, V = RNG.uniform(0.1, 2, (3, 11)), RNG.uniform(0.1, 2, 11)
SQUARE = RNG.uniform(0.1, 1, (3, 3)) + 2 * np.eye(3)


def along_axes(f, a):
    return f(a), f(a, 0), f(a, axis=-1)


def solves(f, a, b):
    return f(a, b), f(a, b[:, 0], lower=True), f(a, b, "T"), f(a, b, trans=1, lower=True)


def products(f, a, v):
    return f(v, v), f(a, v), f(v, a.T), f(a, a.T)


CASES = {
    "logsumexp": (scipy.special.logsumexp, along_axes, A),
    "softmax": (scipy.special.softmax, along_axes, A),
    "log_softmax": (scipy.special.log_softmax, along_axes, A),
    "softplus": (scipy.special.softplus, lambda f, a: f(30 * (a - 1)), A),
    "solve_triangular": (scipy.linalg.solve_triangular, solves, SQUARE, A[:, :2]),
    "cho_solve": (
        scipy.linalg.cho_solve,
        lambda f, a, b: (f((a, True), b), f((a, False), b)),
        SQUARE,
        V[:3],
    ),
    "take": (np.take, lambda f, a: (f(a, [2, 0], 0), f(a, 4, 1)), A),
    **{
        name: (getattr(np, name), lambda f, a: (f(a), f(a.T), f(a[0, 0]), f(a[:0])), A)
        for name in ("exp", "log", "log1p", "sum")
    },
    "dot": (np.dot, products, A, V),
}


@pytest.mark.parametrize("name", fo.math.__all__)
def test_on_traced_and_plain_arrays(name):
    reference, how, *arrays = CASES[name]
    function = getattr(fo.math, name)
    check(lambda *x: how(function, *x), *arrays, reference=lambda *x: how(reference, *x))
    for found, expected in zip(how(function, *arrays), how(reference, *arrays), strict=True):
        assert isinstance(found, (np.ndarray, float))
        close(found, expected)


def test_logsumexp_at_the_extremes():
    rows = [[1000, 1000], [-np.inf, -np.inf], [-np.inf, 0], [np.inf, 0]]
    for padding in (0, 5):  # short rows take another formula
        padded = np.pad(rows, ((0, 0), (0, padding)), constant_values=-np.inf)
        close(fo.math.logsumexp(padded, axis=1), [1000 + np.log(2), -np.inf, 0, np.inf])


def test_a_latent_indexes_a_list():
    source, (node,) = traced(lambda a, k: fo.math.take([a, 5.0, 2 * a], k), [V[0], V[0]])
    close([run(source, node, np.array([3.0, k]))[0] for k in range(4)], [3, 5, 6, np.nan])


def test_numba_python_and_the_tape_give_the_same_bits():
    def everything(a, v):
        logs = fo.math.exp(a.T), fo.math.log(v), fo.math.log1p(v[::2]), fo.math.exp(v[0])
        products = fo.math.dot(v, v), fo.math.dot(a, v), fo.math.dot(v, a.T), fo.math.dot(a, a.T)
        return logs + products + (fo.math.sum(a), fo.math.log(3))

    plain = everything(A, V)
    for found, expected in zip(numba.njit(everything)(A, V), plain, strict=True):
        assert np.array_equal(found, expected)
    for found, expected in zip(everything(data("a", A), data("v", V))[:4], plain):
        assert np.array_equal(np.asarray(found), expected)


def test_dot_refuses_unequal_lengths():
    with pytest.raises(ValueError, match="as long as"):
        fo.math.dot(V, V[1:])


def test_numba_may_be_the_first_to_use_it():
    code = "import numba, foerster as fo; print(numba.njit(lambda x: fo.math.exp(x))(0.0))"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout == "1.0\n"
