import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from foerster.engine.native.memory import pointer
from foerster.engine.numeric.heap import lay_out, matrix_size, open_heap, row, zeros
from foerster.engine.numeric.linalg import (
    add_products,
    eigh,
    orthonormalise,
    product,
    triangular_factor,
)

EPSILON = np.finfo(float).eps


@numba.njit
def _orthonormal(rows, memory):
    found = orthonormalise(lay_out(open_heap(memory), pointer(rows), *rows.shape))
    for i in range(found.rows):
        for j in range(found.columns):
            rows[i, j] = row(found, i)[j]
    return found.rows


@numba.njit
def _tiled_product(a, b, memory):
    heap, found = open_heap(memory), np.empty((len(a), len(b)))
    out = zeros(heap, *found.shape)
    add_products(out, lay_out(heap, pointer(a), *a.shape), lay_out(heap, pointer(b), *b.shape))
    for i, j in np.ndindex(found.shape):
        found[i, j] = row(out, i)[j]
    return found


def orthonormal(rows, room=None):
    rows = rows.copy()
    return rows[: _orthonormal(rows, np.empty(room or matrix_size(*rows.shape)))]


def test_a_heap_that_is_too_small_is_not_overrun():
    with pytest.raises(MemoryError):
        orthonormal(np.eye(9), room=81)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize(
    ("m", "p", "n"), [(1, 1, 1), (5, 3, 9), (8, 4, 16), (33, 70, 101), (0, 2, 3), (2, 3, 0)]
)
def test_product_of_integers_is_exact(m, p, n):
    a, b = np.round(9 * normal(m, n)), np.round(9 * normal(n, p)).T
    assert_array_equal(product(a, b), a @ b.T)
    assert_array_equal(product(a, a), a @ a.T)
    assert_array_equal(_tiled_product(a, b.copy(), np.empty(20_000)), a @ b.T)


def test_product_keeps_nan_to_its_row():
    a = normal(5, 3)
    a[1, 0] = np.nan
    assert_array_equal(np.isnan(product(a, a)), np.isnan(a @ a.T))


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="one length"):
        product(normal(2, 3), normal(2, 4))
    with pytest.raises(ValueError, match="square"):
        eigh(normal(2, 3))


def symmetric_matrices(n):
    a, grades = normal(n, n), np.logspace(0, -100, n)
    yield from (a + a.T, 1e300 * (a + a.T), 1e-300 * (a + a.T))
    yield from (np.zeros((n, n)), np.eye(n), np.ones((n, n)), np.diag(a[0]))
    yield a[:2].T @ a[:2]
    yield np.eye(n) + a[:2].T @ a[:2]
    yield np.eye(n, k=1) + np.eye(n, k=-1)
    yield np.diag(abs(np.arange(n) - n // 2)) + np.eye(n, k=1) + np.eye(n, k=-1)  # Wilkinson's
    for scales in (grades, grades[::-1], grades[a[0].argsort()]):
        yield a @ a.T * np.outer(scales, scales)


@pytest.mark.parametrize("n", [1, 2, 3, 8, 9, 21, 100, 300])
def test_eigh_is_backward_stable(n):
    for a in symmetric_matrices(n):
        values, vectors = eigh(a)
        expected = np.linalg.eigvalsh(a)
        bound = 10 * n * EPSILON
        assert (np.diff(values) >= 0).all()
        assert abs(values - expected).max() <= bound * abs(expected).max()
        assert abs(vectors.T * values @ vectors - a).max() <= bound * abs(expected).max()
        assert abs(vectors @ vectors.T - np.eye(n)).max() <= bound


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows(bad):
    a = np.eye(3)
    a[2, 1] = bad
    assert all(np.isnan(part).all() for part in eigh(a))
    assert not np.isfinite(orthonormal(a)).all()
    assert not np.isfinite(triangular_factor(a)).all()


def test_orthonormal_drops_only_dependent_rows():
    a, b, c, d = normal(4, 13)
    rows = np.array([0 * a, 1e100 * a, 1e-100 * b, a - 3 * b, c, c + 1e-8 * d])
    basis = orthonormal(rows)
    assert_allclose(basis @ basis.T, np.eye(4), atol=130 * EPSILON)
    for x in rows:
        assert abs(x @ basis.T @ basis - x).max() <= 130 * EPSILON * abs(x).max()
    assert orthonormal(normal(20, 3)).shape == (3, 3)
    assert orthonormal(np.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (3, 0), (5, 2), (4, 256), (9, 1001), (3, 100_000)])
def test_triangular_factor_with_dependent_columns(k, n):
    columns = normal(n, k).T
    columns = np.vstack([columns[:1], np.zeros((1, n)), columns])
    r = triangular_factor(columns)
    assert_array_equal(r, np.triu(r))
    assert (np.diag(r) >= 0).all()
    assert_allclose(r.T @ r, columns @ columns.T, rtol=0, atol=1e-13 * n)


def test_triangular_factor_does_not_square_the_condition_number():
    x, noise = normal(2, 1000)
    columns = np.array([x, x + 1e-10 * noise])
    expected = abs(np.linalg.qr(columns.T, mode="r"))
    for scale in (1.0, 1e200, 1e-200):
        assert_allclose(triangular_factor(scale * columns), scale * expected, rtol=1e11 * EPSILON)


def test_same_bits_on_a_cpu_without_vectors_or_fma(tmp_path):
    script = """
import hashlib, numpy as np
from foerster.engine.numeric.linalg import *
a = np.random.default_rng(0).random((37, 301))
parts = product(a, a), *eigh(product(a, a)), triangular_factor(a)
print(hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest())
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    here, there = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | extra, cwd=Path(__file__).parents[2]
        )
        for extra in ({}, generic)
    )
    assert here == there
