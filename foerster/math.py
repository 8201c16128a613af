"""Functions for models and blocks. All work on traced arrays and on plain ones.

`logsumexp`, `softmax`, `solve_triangular` and `take` stand in for what NumPy and SciPy do not hand
over to a traced array. `exp`, `log`, `log1p`, `sum` and `dot` give the same bits on every CPU,
which NumPy's own do not, and a block's numba function can call them too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import extending, types

from foerster.engine.array import functions, ufuncs
from foerster.engine.array.context import intercepted
from foerster.engine.array.traced import Array, as_array, plain
from foerster.engine.native.hooks import announce_overloads
from foerster.engine.numeric import portable, scalars

__all__ = [
    "logsumexp", "softmax", "log_softmax", "softplus", "solve_triangular", "cho_solve", "take",
    "exp", "log", "log1p", "sum", "dot",
]  # fmt: skip


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """log Σ exp(a) along an axis, or over all of `a`, without overflow."""
    return plain(intercepted("logsumexp", functions.logsumexp, (a, axis), {"keepdims": keepdims}))


def log_softmax(x: Any, axis: Any = None) -> Any:
    """x − logsumexp(x). As in SciPy, the default is over all of `x`."""
    return plain(as_array(x) - functions.logsumexp(x, axis, keepdims=True))


def softmax(x: Any, axis: Any = None) -> Any:
    """exp(x) / Σ exp(x). As in SciPy, the default is over all of `x`: give `axis=-1` for rows."""
    return exp(log_softmax(x, axis))


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), without overflow."""
    return plain(ufuncs.softplus(x))


def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False) -> Any:
    """Solve a x = b, or aᵀ x = b with `trans="T"`. As in SciPy, `a` is upper unless `lower`."""
    return plain(functions.solve_triangular(a, b, lower, trans))


def cho_solve(factor: tuple[Any, bool], b: Any) -> Any:
    """Solve A x = b, given `(np.linalg.cholesky(A), True)` or an upper factor and `False`."""
    triangle, lower = factor
    half = functions.solve_triangular(triangle, b, lower, int(not lower))
    return plain(functions.solve_triangular(triangle, half, lower, int(lower)))


def take(a: Any, indices: Any, axis: int = 0) -> Any:
    """`a[indices]` along an axis, where a latent may index a list or a plain array.

    An index that a latent puts out of range gives NaN.
    """
    return plain(intercepted("take", functions.take, (a, indices, axis), {}))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Array) or (isinstance(x, (list, tuple)) and any(map(_is_traced, x)))


def _elementwise(name: str, in_place: Any, x: Any) -> Any:
    if _is_traced(x):
        return ufuncs.elementwise(name, x)
    result = np.array(x, np.float64, order="C")
    in_place(result.ravel())
    return result[()]


def exp(x: Any) -> Any:
    """eˣ, with the same bits on every CPU."""
    return _elementwise("exp", portable.exp_in_place, x)


def log(x: Any) -> Any:
    """The natural logarithm, with the same bits on every CPU."""
    return _elementwise("log", portable.log_in_place, x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate for small x, with the same bits on every CPU."""
    return _elementwise("log1p", portable.log1p_in_place, x)


def sum(x: Any) -> Any:
    """The sum of all elements, added in one fixed order."""
    if _is_traced(x):
        return np.sum(as_array(x))
    return np.float64(portable.total(np.asarray(x, np.float64).ravel()))


@extending.register_jitable
def _row_products(a: Any, b: Any) -> Any:
    if a.shape[1] != b.shape[1]:
        raise ValueError("fo.math.dot: the last axis of a must be as long as the first axis of b.")
    out = np.empty((len(a), len(b)))
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    portable.row_products(np.ascontiguousarray(a), np.ascontiguousarray(b), out)
    return out


_PRODUCTS: dict[tuple[int, int], Callable[..., Any]] = {
    (1, 1): lambda a, b: _row_products(a[None], b[None])[0, 0],
    (2, 1): lambda a, b: _row_products(a, b[None]).ravel(),
    (1, 2): lambda a, b: _row_products(a[None], b.T).ravel(),
    (2, 2): lambda a, b: _row_products(a, b.T),
}


def dot(a: Any, b: Any) -> Any:
    """`a @ b` for vectors and matrices, added in one fixed order."""
    if _is_traced(a) or _is_traced(b):
        return intercepted("dot", functions.dot, (a, b), {})
    a, b = np.asarray(a), np.asarray(b)
    product = _PRODUCTS.get((a.ndim, b.ndim))
    return product(a, b) if product else plain(functions.dot(a, b))


# The same functions for numba.


def _overload_elementwise(function: Any, on_number: Any, in_place: Any) -> None:
    def on_array(x):  # type: ignore[no-untyped-def]  # numba compares the signatures
        result = np.asarray(x, np.float64).copy()
        in_place(result.ravel())
        return result

    def on_scalar(x):  # type: ignore[no-untyped-def]
        return on_number(np.float64(x))

    extending.overload(function)(lambda x: on_array if isinstance(x, types.Array) else on_scalar)


_overload_elementwise(exp, scalars.exp, portable.exp_in_place)
_overload_elementwise(log, scalars.log, portable.log_in_place)
_overload_elementwise(log1p, scalars.log1p, portable.log1p_in_place)
extending.overload(sum)(lambda x: lambda x: portable.total(np.asarray(x, np.float64).ravel()))
extending.overload(dot)(lambda a, b: _PRODUCTS.get((a.ndim, b.ndim)))
# This module is imported on first use, which may be while numba is typing a function that uses it.
announce_overloads()
