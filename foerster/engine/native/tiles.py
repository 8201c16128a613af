"""Eight rows by one vector of a matrix, held in registers while products are added to them."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from foerster.engine.native import lanes
from foerster.engine.native.lanes import DOUBLE, INT64, VECTOR, WIDTH, Cursor, Lanes, fma, splat
from foerster.engine.native.memory import Pointer, primitive

TILE = WIDTH
PRODUCT, SUBTRACT, SOLVE = range(3)


class Strided(NamedTuple):
    """A matrix whose element (i, j) is `start[i * down + j * along]`."""

    start: Pointer
    down: int
    along: int


def _tile(job: int) -> Any:
    typed = primitive(lambda out, a, b, *sizes: types.void(out, a, b, *[types.int64] * 4))
    return typed(lambda builder, out, a, b, s, i, k, j: _emit(builder, job, out, a, b, s, i, k, j))


def _emit(builder: ir.IRBuilder, job: int, out: Any, a: Any, b: Any, *sizes: ir.Value) -> None:
    (stride, rows, shared, columns), (start, down, along) = sizes, cgutils.unpack_tuple(builder, a)
    exists = [builder.icmp_signed("<", INT64(i), rows) for i in range(TILE)]
    places = [builder.select(there, INT64(i), INT64(0)) for i, there in enumerate(exists)]
    lines = [builder.gep(start, [builder.mul(i, down)]) for i in places]

    def row_of(matrix: ir.Value, i: ir.Value) -> Cursor:
        return Cursor(builder, builder.gep(matrix, [builder.mul(i, stride)]), DOUBLE)

    def number(i: int, j: ir.Value) -> Lanes:
        return splat(Lanes(builder, builder.load(builder.gep(lines[i], [builder.mul(j, along)]))))

    firsts = (
        VECTOR([0.0] * WIDTH) if job == PRODUCT else row_of(out, i).get().value for i in places
    )
    sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
    with cgutils.for_range(builder, shared) as loop:
        line = row_of(b, loop.index).get()
        line = line if job == PRODUCT else -line
        for i, total in enumerate(sums):
            grown = fma(number(i, loop.index), line, Lanes(builder, builder.load(total)))
            builder.store(grown.value, total)
    results = [Lanes(builder, builder.load(total)) for total in sums]
    for i in range(TILE):
        with builder.if_then(exists[i]):
            if job == SOLVE:
                for j in range(i):
                    solved = Lanes(builder, builder.load(sums[j]))
                    results[i] = fma(-number(i, builder.add(shared, INT64(j))), solved, results[i])
                results[i] = results[i] / number(i, builder.add(shared, INT64(i)))
                builder.store(results[i].value, sums[i])
            row_of(out, INT64(i)).set_where(lanes.lanes_before(Lanes(builder, columns)), results[i])


# Each is called as (out, a, b, stride, rows, shared, columns), where `stride` is that of out and b,
# and takes the first eight of the rows and columns. They give a b; out - a b; and T⁻¹ (out - a b),
# for the lower triangle T that follows the `shared` columns of a.
multiply, subtract, solve = map(_tile, (PRODUCT, SUBTRACT, SOLVE))
