"""Eight rows by one vector of a matrix, held in registers while products are added to them."""

from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from foerster.engine.native import lanes
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, fma, splat, where
from foerster.engine.native.memory import Pointer

TILE = WIDTH
PRODUCT, SUBTRACT, SOLVE = range(3)


class Strided(NamedTuple):
    """A matrix whose element (i, j) is `start[i * down + j * along]`."""

    start: Pointer
    down: int
    along: int


def _signature(out: Any, a: Any, b: Any, *sizes: Any) -> Any:
    return types.void(out, a, b, *[types.int64] * 4)


def _emit(job: int, out: Cursor, a: Strided, b: Cursor, *sizes: Lanes) -> None:
    (stride, rows, shared, columns), (start, down, along), builder = sizes, a, out.builder
    places = [where(rows > i, rows.like(i), 0) for i in range(TILE)]  # a missing row reads row 0
    sums = [lanes.variable(builder, 0.0) for _ in places]

    def number(i: int, j: Lanes) -> Lanes:
        return splat((start + places[i] * down + j * along).first())

    if job != PRODUCT:
        for i, total in zip(places, sums):
            total.set((out + i * stride).get())
    with cgutils.for_range(builder, shared.value) as loop:
        k = Lanes(builder, loop.index)
        line = (b + k * stride).get()
        for row, total in enumerate(sums):
            total.set(fma(number(row, k), line if job == PRODUCT else -line, total.get()))
    for row, total in enumerate(sums):
        with builder.if_then((rows > row).value):
            if job == SOLVE:
                for j in range(row):
                    total.set(fma(-number(row, shared + j), sums[j].get(), total.get()))
                total.set(total.get() / number(row, shared + row))
            (out + stride * row).set_where(lanes.lanes_before(columns), total.get())


# Each is called as (out, a, b, stride, rows, shared, columns), where `stride` is that of out and b,
# and takes the first eight of the rows and columns. They give a b; out - a b; and T⁻¹ (out - a b),
# for the lower triangle T that follows the `shared` columns of a.
multiply, subtract, solve = (
    lanes.primitive(_signature, partial(_emit, job), 7) for job in (PRODUCT, SUBTRACT, SOLVE)
)
