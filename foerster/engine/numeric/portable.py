"""The portable functions on a user's own arrays, which have no padding for a sweep to overrun."""

import numpy as np

from foerster.engine.native.jit import inlined, kernel
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, rarely, scalar, sweep
from foerster.engine.native.memory import at, pointer
from foerster.engine.numeric import elementary, vectors

_EXP, _LOG, _LOG1P = 0.0, 1.0, 2.0


def _chosen(x: Lanes, which: Lanes) -> Lanes:
    """One of the three functions of x. In a kernel `which` is constant, and two drop out."""
    found = rarely(which == _EXP, lambda: elementary.exp(x), x)
    found = rarely(which == _LOG, lambda: elementary.log(x), found)
    return rarely(which == _LOG1P, lambda: elementary.log1p(x), found)


_on_number = scalar(_chosen)


@sweep
def _on_vectors(x: Cursor, which: Lanes) -> None:
    x.set(_chosen(x.get(), which))


@sweep
def take_logs(x: Cursor) -> None:
    x.set(elementary.log(x.get()))


@inlined
def _in_place(x: np.ndarray, which: float) -> None:
    whole = len(x) // WIDTH * WIDTH
    _on_vectors(whole, pointer(x), which)
    for i in range(whole, len(x)):
        x[i] = _on_number(x[i], which)


exp_in_place = kernel(lambda x: _in_place(x, _EXP))
log_in_place = kernel(lambda x: _in_place(x, _LOG))
log1p_in_place = kernel(lambda x: _in_place(x, _LOG1P))


@kernel
def total(x: np.ndarray) -> float:
    whole = len(x) // WIDTH * WIDTH
    result = vectors.total(whole, pointer(x))
    for i in range(whole, len(x)):
        result += x[i]
    return result


@kernel
def row_products(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """a bᵀ, for contiguous matrices whose rows are equally long."""
    n = a.shape[1]
    whole = n // WIDTH * WIDTH
    for i in range(len(a)):
        for j in range(len(b)):
            result = vectors.dot(whole, at(pointer(a), i * n), at(pointer(b), j * n))
            for k in range(whole, n):
                result += a[i, k] * b[j, k]
            out[i, j] = result
