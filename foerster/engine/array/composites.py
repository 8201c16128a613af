"""NumPy functions that are short formulas in the others: order, interpolation and elimination."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foerster.engine.array.dispatch import on_host
from foerster.engine.array.functions import (
    broadcast_to,
    concatenate,
    implements,
    largest,
    require_square,
    stack,
    take_along_axis,
    total,
)
from foerster.engine.array.traced import FUNCTIONS, Array, as_array
from foerster.engine.array.ufuncs import where

_LARGEST_ELIMINATION = 100  # its memory grows with the cube of the size


def _last(a: Array, axis: int | None) -> Any:
    return a.ravel() if axis is None else FUNCTIONS["moveaxis"](a, axis, -1)


@implements("argmax")
def argmax(a: Array, axis: int | None = None) -> Array:
    rows = _last(a, axis)
    places = np.arange(rows.shape[-1])
    is_first = (rows == largest(rows, -1, keepdims=True)) | (rows != rows)
    return -largest(where(is_first, -places, -len(places)), -1)


@implements("argsort")
def argsort(a: Array, axis: int | None = -1) -> Array:
    """The stable order, from a count of the elements below each, which takes quadratic time."""
    if a.node.known:  # NumPy's own only compares, so it is portable, and it is not quadratic
        return on_host("argsort", np.argsort, a, axis, "stable")
    rows = _last(a, axis)
    ours, theirs, places = rows[..., None], rows[..., None, :], np.arange(rows.shape[-1])
    ranks = total(where(places < places[:, None], theirs <= ours, theirs < ours), -1)
    order = total((ranks[..., None, :] == places[:, None]) * places, -1)
    return order if axis is None else FUNCTIONS["moveaxis"](order, -1, axis)


@implements("sort")
def _sort(a: Array, axis: int | None = -1) -> Array:
    if a.node.known:
        return on_host("sort", np.sort, a, axis)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    has_nan = total(a != a, axis, keepdims=True)
    return where(has_nan, math.nan, take_along_axis(a, argsort(a, axis), axis))


@implements("searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    a, v = as_array(a), as_array(v)
    if a.node.known and v.node.known:
        return on_host("searchsorted", np.searchsorted, a, v, side)
    return total(a < v[..., None] if side == "left" else a <= v[..., None], -1)


@implements("interp")
def _interp(x: Any, xp: Any, fp: Any) -> Array:
    x, xp, fp = as_array(x), as_array(xp), as_array(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) < 2:
        raise ValueError(
            f"np.interp needs two or more knots and values, not {xp.shape}, {fp.shape}."
        )
    left = searchsorted(xp[1:-1], x, "right")
    share = np.clip((x - xp[left]) / (xp[left + 1] - xp[left]), 0, 1)
    return where(share == 1, fp[left + 1], fp[left] + share * (fp[left + 1] - fp[left]))


@implements("polyval")
def _polyval(p: Any, x: Any) -> Array:
    x, (result, *rest) = as_array(x), as_array(p)
    for coefficient in rest:
        result = result * x + coefficient
    return result if rest else broadcast_to(result, x.shape)


@implements("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Array:
    short, long = sorted((as_array(v).ravel(), as_array(a).ravel()), key=len)
    spare = len(short) - 1
    widths = {"full": (spare, spare), "same": (len(short) // 2, spare // 2), "valid": (0, 0)}
    padded = FUNCTIONS["pad"](long, widths[mode])
    return FUNCTIONS["sliding_window_view"](padded, len(short)) @ short[::-1]


@implements("select")
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


@implements("kron")
def _kron(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    spread = a.reshape([m for n in left for m in (n, 1)])
    return (spread * b.reshape([m for n in right for m in (1, n)])).reshape(
        [m * n for m, n in zip(left, right)]
    )


def _eliminate(a: Array, b: Array) -> tuple[Any, Any]:
    """a⁻¹ b and the factors of det a, by Gauss-Jordan elimination with partial pivoting."""
    n, lead = a.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    both: Any = concatenate([broadcast_to(x, lead + x.shape[-2:]) for x in (a, b)], -1)
    rows, factors = np.arange(n)[:, None], []
    for k in range(n):
        best = argmax(where(rows >= k, abs(both[..., :1]), -1.0), -2)[..., None]
        lead_row = total(where(rows == best, both, 0.0), -2, keepdims=True)
        both = where(rows == best, both[..., k : k + 1, :], both)
        pivot = lead_row[..., :1]
        lead_row = lead_row[..., 1:] / where(pivot == 0, 1.0, pivot)
        both = where(rows == k, lead_row, both[..., 1:] - both[..., :1] * lead_row)
        factors.append(where(best == k, pivot, -pivot)[..., 0, 0])
    pivots = stack(factors, -1)
    return where(total(pivots == 0, -1)[..., None, None], math.nan, both), pivots


def _by_elimination(name: str, formula: Callable[..., Any]) -> Callable[..., Any]:
    def function(a: Any, *others: Any) -> Any:
        a = require_square(a, f"np.linalg.{name}")
        if a.shape[-1] <= _LARGEST_ELIMINATION:
            return formula(a, *map(as_array, others))
        use = f"np.linalg.{name} beyond {_LARGEST_ELIMINATION} rows (use fo.math.cho_solve)"
        return on_host(use, getattr(np.linalg, name), a, *others)

    return function


def _solve(a: Array, b: Array) -> Array:
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"Cannot solve a system of shapes {a.shape} and {b.shape}.")
    return _eliminate(a, b[:, None])[0][..., 0] if b.ndim == 1 else _eliminate(a, b)[0]


class _SignAndLog(NamedTuple):
    sign: Any
    logabsdet: Any


def _slogdet(a: Array) -> _SignAndLog:
    _, pivots = _eliminate(a, a[..., :0])
    return _SignAndLog(np.prod(np.sign(pivots), -1), total(np.log(abs(pivots)), -1))


FUNCTIONS.update(
    argmin=lambda a, axis=None: argmax(-a, axis),
    solve=_by_elimination("solve", _solve),
    inv=_by_elimination("inv", lambda a: _solve(a, as_array(np.eye(a.shape[-1])))),
    det=_by_elimination("det", lambda a: np.prod(_eliminate(a, a[..., :0])[1], -1)),
    slogdet=_by_elimination("slogdet", _slogdet),
)
