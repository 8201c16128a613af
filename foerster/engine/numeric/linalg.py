"""Dense linear algebra that gives the same bits on every CPU, which BLAS and LAPACK do not.

Vectors are rows, so that every inner loop is contiguous. Kernels work on copies padded with zeros,
where a sweep's overshoot changes nothing. Section numbers are those of Golub and Van Loan, Matrix
Computations, 4th edition.
"""

import math
from typing import Any

import numpy as np

from foerster.engine.native.jit import brief_kernel, inner
from foerster.engine.native.lanes import Cursor, Lanes, fma, sweep
from foerster.engine.native.memory import Pointer, address_of, aligned_zeros, at, doubles, pointer
from foerster.engine.numeric.heap import Matrix, matrix_size, open_heap, row, top, zeros
from foerster.engine.numeric.matrices import add_rows
from foerster.engine.numeric.portable import row_products
from foerster.engine.numeric.vectors import add_scaled, dot, fill, scaled

_EPSILON = 2.0**-52
_NEGLIGIBLE = 1e-140  # beside entries scaled to about 1; its square is still a normal number
_DEPENDENT = 1e-10  # a row with less than this share of its length outside the span adds nothing
_PATIENCE = 30  # QL steps for an eigenvalue, which as a rule needs two or three
_BLOCK = 256  # rows of a long matrix that are reduced at a time, in cache

_Four = tuple[Lanes, Lanes, Lanes, Lanes]


@sweep
def _sixteen_dots(
    a: Cursor, b: Cursor, c: Cursor, d: Cursor, w: Cursor, x: Cursor, y: Cursor, z: Cursor
) -> tuple[*_Four, *_Four, *_Four, *_Four]:
    terms: Any = [left.get() * right.get() for left in (a, b, c, d) for right in (w, x, y, z)]
    return terms


@sweep
def _subtract_two(target: Cursor, a: Lanes, x: Cursor, b: Lanes, y: Cursor) -> None:
    target.set(target.get() - (a * x.get() + b * y.get()))  # no fma, so symmetry stays exact


@sweep
def _rotate(x: Cursor, y: Cursor, cosine: Lanes, sine: Lanes) -> None:
    first, second = x.get(), y.get()
    x.set(fma(cosine, first, -sine * second))
    y.set(fma(sine, first, cosine * second))


def _row_scales(a: np.ndarray) -> np.ndarray:
    """Powers of two that bring each row to about 1: exactly, and so that no square overflows."""
    largest = np.maximum(a.max(axis=1, initial=0.0), -a.min(axis=1, initial=0.0))
    return np.ldexp(1.0, -np.maximum(np.frexp(largest)[1], -1000))


@inner
def add_products(out: Matrix, a: Matrix, b: Matrix) -> None:
    """out += a bᵀ, in tiles of four rows by four, so that each load serves four products."""
    n, s, t = a.columns, a.stride, b.stride
    for i in range(0, a.rows, 4):
        for j in range(0, b.rows, 4):
            x, y = row(a, i), row(b, j)
            dots = _sixteen_dots(
                n, x, at(x, s), at(x, 2 * s), at(x, 3 * s), y, at(y, t), at(y, 2 * t), at(y, 3 * t)
            )
            for entry in range(16):
                row(out, i + (entry >> 2))[j + (entry & 3)] += dots[entry]


@inner
def add_combinations(out: Matrix, weights: Matrix, b: Matrix) -> None:
    """out += weights b."""
    for i in range(weights.rows):
        add_rows(row(out, i), row(weights, i), b.start, b.rows, b.columns, b.stride)


@inner
def _matrix(a: np.ndarray) -> Matrix:
    return Matrix(pointer(a), len(a), a.shape[1], a.shape[1])


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b.T."""
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"a @ b.T needs rows of one length, but got {a.shape} and {b.shape}.")
    out = np.empty((len(a), len(b)))
    row_products(*(np.require(x, np.float64, ["C", "W"]) for x in (a, b)), out)
    return out


@inner
def _tridiagonalise(
    n: int, stride: int, a: Pointer, diagonal: Pointer, off: Pointer, work: Pointer
) -> None:
    """Householder's reduction (8.3.1). Row i of `a` becomes the v of its reflection I - v v'."""
    for i in range(n - 1, 0, -1):
        v = at(a, i * stride)
        diagonal[i] = v[i]
        for j in range(i, stride):
            v[j] = work[j] = 0.0
        off[i - 1] = last = v[i - 1]
        rest = dot(i - 1, v, v)
        if rest < _NEGLIGIBLE * _NEGLIGIBLE:
            fill(i, v, 0.0)
            continue
        norm = math.copysign(math.sqrt(rest + last * last), last)
        off[i - 1], v[i - 1] = -norm, last + norm
        scaled(i, v, 1.0 / math.sqrt(norm * v[i - 1]), v)
        for j in range(i):
            work[j] = dot(i, at(a, j * stride), v)
        add_scaled(i, work, work, -0.5 * dot(i, work, v), v)
        for j in range(i):
            _subtract_two(i, at(a, j * stride), v[j], work, work[j], v)
    diagonal[0] = a[0]


@inner
def _chase(
    first: int, last: int, diagonal: Pointer, off: Pointer, stride: int, vectors: Pointer
) -> None:
    """One implicit QL step with Wilkinson's shift (8.3.5), on an unreduced block."""
    gap = (diagonal[first + 1] - diagonal[first]) / (2.0 * off[first])
    root = gap + math.copysign(math.sqrt(gap * gap + 1.0), gap)
    pivot = diagonal[last] - diagonal[first] + off[first] / root
    sine, cosine, moved = 1.0, 1.0, 0.0
    for i in range(last - 1, first - 1, -1):
        bulge, coupling = sine * off[i], cosine * off[i]
        off[i + 1] = radius = math.sqrt(bulge * bulge + pivot * pivot)
        diagonal[i + 1] -= moved
        if radius < _NEGLIGIBLE:  # the block has split here
            off[last] = 0.0
            return
        sine, cosine = bulge / radius, pivot / radius
        turn = (diagonal[i] - diagonal[i + 1]) * sine + 2.0 * cosine * coupling
        moved, pivot = sine * turn, cosine * turn - coupling
        diagonal[i + 1] += moved
        _rotate(stride, at(vectors, i * stride), at(vectors, (i + 1) * stride), cosine, sine)
    diagonal[first] -= moved
    off[first], off[last] = pivot, 0.0


@inner
def diagonalise(heap: Pointer, given: Matrix) -> tuple[Pointer, Matrix]:
    """Eigenvalues in no order, and eigenvectors as rows, of the symmetric part of a matrix.

    All are NaN if any entry is not finite.
    """
    n, largest, poison = given.rows, 1e-300, 0.0
    a, vectors, lines = zeros(heap, n, n), zeros(heap, n, n), zeros(heap, 3, n)
    diagonal, off = row(lines, 0), row(lines, 1)
    for i in range(n):
        for j in range(n):
            largest, poison = max(largest, abs(row(given, i)[j])), poison + 0.0 * row(given, i)[j]
    for i in range(n):
        for j in range(n):
            row(a, i)[j] = 0.5 * (row(given, i)[j] / largest + row(given, j)[i] / largest)
    _tridiagonalise(n, a.stride, a.start, diagonal, off, row(lines, 2))
    for i in range(n):
        row(vectors, i)[i] = 1.0
        for j in range(i):
            x = row(vectors, j)
            add_scaled(i, x, x, -dot(i, x, row(a, i)), row(a, i))
    first = steps = 0
    while first < n and steps < 2 * _PATIENCE:
        # Small eigenvalues get relative accuracy if they will take it, and otherwise absolute.
        floor = _NEGLIGIBLE if steps < _PATIENCE else _EPSILON
        last = first
        while last < n - 1:
            if abs(off[last]) <= floor + _EPSILON * (abs(diagonal[last]) + abs(diagonal[last + 1])):
                break
            last += 1
        if last == first:
            first, steps = first + 1, 0
        else:
            _chase(first, last, diagonal, off, a.stride, vectors.start)
            steps += 1
    scaled(n, diagonal, largest, diagonal)
    if first < n or poison != 0.0:
        fill(n, diagonal, math.nan)
        fill(n * a.stride, vectors.start, math.nan)
    return diagonal, vectors


@brief_kernel
def _eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, memory: np.ndarray) -> None:
    found, directions = diagonalise(open_heap(memory), _matrix(a))
    for i in range(len(a)):
        values[i] = found[i]
        for j in range(len(a)):
            vectors[i, j] = row(directions, i)[j]


def eigh(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`diagonalise` with ascending values: a = vectors.T @ diag(values) @ vectors."""
    n = len(a)
    if a.shape != (n, n):
        raise ValueError(f"Eigenvalues need a square matrix, but got shape {a.shape}.")
    values, vectors = np.empty(n), np.empty((n, n))
    _eigh(np.array(a, np.float64, order="C"), values, vectors, np.empty(3 * matrix_size(n + 1, n)))
    order = values.argsort(kind="stable")  # other sorts break ties by CPU
    return values[order], vectors[order]


@inner
def orthonormalise(a: Matrix) -> Matrix:
    """Orthonormal rows with the same span, in place. A row that depends on earlier ones is dropped.

    Gram-Schmidt (5.2.8) runs twice: the second pass removes what rounding left in the first.
    """
    n, kept = a.columns, 0
    for i in range(a.rows):
        x = row(a, i)
        before = dot(n, x, x)
        for j in range(2 * kept):
            add_scaled(n, x, x, -dot(n, x, row(a, j % kept)), row(a, j % kept))
        after = dot(n, x, x)
        if after <= _DEPENDENT * _DEPENDENT * before:
            continue
        scaled(n, row(a, kept), 1.0 / math.sqrt(after), x)
        kept += 1
    return top(a, kept)


@inner
def fold_into_triangle(r: Matrix, columns: Matrix, size: int) -> None:
    """Add C Cᵀ to RᵀR, for upper triangular R and the first `size` numbers of each row of C.

    Householder QR (5.2.2), which unlike a Cholesky factor does not square the condition number.
    """
    for j in range(r.rows):
        column, line = row(columns, j), row(r, j)
        rest = dot(size, column, column)
        if rest < _NEGLIGIBLE * _NEGLIGIBLE:
            continue
        # Reflect (line[j], column) onto -norm, then negate the line: its diagonal stays positive.
        norm = math.sqrt(rest + line[j] * line[j])
        head, line[j] = line[j] + norm, norm
        for later in range(j + 1, r.rows):
            other = row(columns, later)
            factor = (head * line[later] + dot(size, column, other)) / (norm * head)
            line[later] = factor * head - line[later]
            add_scaled(size, other, other, -factor, column)


@brief_kernel
def _triangular(address: int, n: int, scales: np.ndarray, block: np.ndarray, r: np.ndarray) -> None:
    for start in range(0, n, _BLOCK):
        size = min(n - start, _BLOCK)
        for j in range(len(scales)):
            source, column = at(doubles(address), j * n + start), row(_matrix(block), j)
            for i in range(size):
                column[i] = scales[j] * source[i]
        fold_into_triangle(_matrix(r), _matrix(block), size)


def triangular_factor(columns: np.ndarray) -> np.ndarray:
    """The upper triangular R, with no negative diagonal, for which RᵀR = columns @ columns.T."""
    columns = np.ascontiguousarray(columns, dtype=np.float64)
    k, n = columns.shape
    scales, r = _row_scales(columns), np.zeros((k, k))
    _triangular(address_of(columns), n, scales, aligned_zeros(k * _BLOCK).reshape(k, _BLOCK), r)
    return r / scales
