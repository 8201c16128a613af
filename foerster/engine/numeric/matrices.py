"""Row-major matrix kernels on raw pointers."""

import math

from foerster.engine.native import tiles
from foerster.engine.native.jit import inner
from foerster.engine.native.memory import Pointer, at
from foerster.engine.native.tiles import TILE, Strided
from foerster.engine.numeric.vectors import add_four, add_scaled, copy, dot, fill, four_dots


@inner
def dot_rows(out: Pointer, matrix: Pointer, x: Pointer, rows: int, n: int, stride: int) -> None:
    """out = matrix @ x, four rows at a time so that x is read a quarter as often."""
    whole = rows & -4
    for row in range(0, whole, 4):
        a = at(matrix, row * stride)
        out[row], out[row + 1], out[row + 2], out[row + 3] = four_dots(
            n, x, a, at(a, stride), at(a, 2 * stride), at(a, 3 * stride)
        )
    for row in range(whole, rows):
        out[row] = dot(n, x, at(matrix, row * stride))


@inner
def add_rows(out: Pointer, x: Pointer, matrix: Pointer, rows: int, n: int, stride: int) -> None:
    """out += x @ matrix."""
    whole = rows & -4
    for row in range(0, whole, 4):
        a, w = at(matrix, row * stride), at(x, row)
        b, c, d = at(a, stride), at(a, 2 * stride), at(a, 3 * stride)
        add_four(n, out, w[0], a, w[1], b, w[2], c, w[3], d)
    for row in range(whole, rows):
        add_scaled(n, out, out, x[row], at(matrix, row * stride))


@inner
def matmul(
    out: Pointer, a: Pointer, b: Pointer, rows: int, shared: int, columns: int, stride: int
) -> None:
    """`stride` is that of b's rows or, if b is one column, of a's."""
    if columns == 1:
        dot_rows(out, a, b, rows, shared, stride)
    elif rows < 3:
        for row in range(rows):
            target = at(out, row * columns)
            fill(columns, target, 0.0)
            add_rows(target, at(a, row * shared), b, shared, columns, stride)
    else:
        for j in range(0, columns, TILE):
            for i in range(0, rows, TILE):
                left, target = Strided(at(a, i * shared), shared, 1), at(out, i * columns + j)
                tiles.multiply(target, left, at(b, j), columns, rows - i, shared, columns - j)


@inner
def _factor_corner(upper: Pointer, stride: int, n: int) -> None:
    for i in range(n):
        row = at(upper, i * stride)
        row[i] = math.sqrt(row[i]) if row[i] > 0.0 else math.nan
        for j in range(i + 1, n):
            row[j] /= row[i]
            for k in range(i + 1, j + 1):
                upper[k * stride + j] -= row[k] * row[j]


@inner
def cholesky(out: Pointer, a: Pointer, n: int) -> None:
    """The lower factor, from the lower triangle. NaN where `a` is not positive definite.

    It is found as its transpose, whose rows are the vectors that each step combines.
    """
    for i in range(n):
        for j in range(i + 1):
            out[j * n + i] = a[i * n + j]
    for i in range(0, n, TILE):
        lower, corner = Strided(at(out, i), 1, n), at(out, i * n + i)
        if i:
            tiles.subtract(corner, lower, at(out, i), n, n - i, i, n - i)
        _factor_corner(corner, n, min(n - i, TILE))
        for j in range(i + TILE, n, TILE):
            tiles.solve(at(out, i * n + j), lower, at(out, j), n, n - i, i, n - j)
    for i in range(n):
        for j in range(i):
            out[i * n + j], out[j * n + i] = out[j * n + i], 0.0


@inner
def solve_lower(out: Pointer, lower: Pointer, b: Pointer, n: int, columns: int) -> None:
    """Forward substitution."""
    if columns == 1:
        for i in range(n):
            out[i] = (b[i] - dot(i, at(lower, i * n), out)) / lower[i * n + i]
        return
    copy(n * columns, out, b)
    for i in range(0, n, TILE):
        for j in range(0, columns, TILE):
            left, target = Strided(at(lower, i * n), n, 1), at(out, i * columns + j)
            tiles.solve(target, left, at(out, j), columns, n - i, i, columns - j)


@inner
def _substitute_back(x: Pointer, lower: Pointer, n: int, columns: int, is_lower: bool) -> None:
    """x = L⁻ᵀ x, or only its lower triangle. Read backwards, Lᵀ is a lower triangle too."""
    last = at(x, (n - 1) * columns)
    for i in range(0, n, TILE):
        left = Strided(at(lower, n * n - 1 - i), -1, -n)
        for j in range(0, n - i if is_lower else columns, TILE):
            tiles.solve(
                at(last, j - i * columns), left, at(last, j), -columns, n - i, i, columns - j
            )


@inner
def solve_transposed(out: Pointer, lower: Pointer, b: Pointer, n: int, columns: int) -> None:
    copy(n * columns, out, b)
    _substitute_back(out, lower, n, columns, False)


@inner
def cholesky_slopes(out: Pointer, lower: Pointer, g: Pointer, n: int) -> None:
    """The slopes in a matrix's lower triangle, from those `g` in its factor L.

    They are those of L⁻ᵀ S L⁻¹, halved on the diagonal, where the symmetric S has the lower
    triangle of Lᵀ g (Murray 2016, arXiv:1602.07527).
    """
    for i in range(0, n, TILE):
        left = Strided(at(lower, i * n + i), 1, n)
        for j in range(0, i + 1, TILE):
            tiles.multiply(at(out, i * n + j), left, at(g, i * n + j), n, n - i, n - i, n - j)
    for i in range(n):
        for j in range(i):
            out[j * n + i] = out[i * n + j]
    _substitute_back(out, lower, n, n, False)
    for i in range(n):
        for j in range(i):
            out[i * n + j] = out[j * n + i]
    _substitute_back(out, lower, n, n, True)
    for i in range(n):
        out[i * n + i] *= 0.5
        for j in range(i + 1, n):
            out[i * n + j] = 0.0
