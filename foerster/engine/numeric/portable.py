"""The portable functions on a user's own arrays, which have no padding for a sweep to overrun."""

import numpy as np

from foerster.engine.native.jit import kernel
from foerster.engine.native.lanes import WIDTH, Cursor, sweep
from foerster.engine.native.memory import at, pointer
from foerster.engine.numeric import elementary, scalars, vectors


@sweep
def _exp(x: Cursor) -> None:
    x.set(elementary.exp(x.get()))


@sweep
def take_logs(x: Cursor) -> None:
    x.set(elementary.log(x.get()))


@sweep
def _log1p(x: Cursor) -> None:
    x.set(elementary.log1p(x.get()))


@kernel
def exp_in_place(x: np.ndarray) -> None:
    whole = len(x) // WIDTH * WIDTH
    _exp(whole, pointer(x))
    for i in range(whole, len(x)):
        x[i] = scalars.exp(x[i])


@kernel
def log_in_place(x: np.ndarray) -> None:
    whole = len(x) // WIDTH * WIDTH
    take_logs(whole, pointer(x))
    for i in range(whole, len(x)):
        x[i] = scalars.log(x[i])


@kernel
def log1p_in_place(x: np.ndarray) -> None:
    whole = len(x) // WIDTH * WIDTH
    _log1p(whole, pointer(x))
    for i in range(whole, len(x)):
        x[i] = scalars.log1p(x[i])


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
