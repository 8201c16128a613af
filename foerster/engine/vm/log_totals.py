"""Sums of logarithms as the logarithms of products, which take a multiplication an element."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from foerster.engine.native.lanes import (
    DOUBLE,
    INT64,
    VECTOR,
    WIDTH,
    Cursor,
    Lanes,
    across,
    fma,
    lanes_before,
    rarely,
    where,
)
from foerster.engine.numeric.elementary import log, log1p

_LARGEST, _FACTORS = 1e9, 32  # so many factors of this size do not overflow


def _log(x: Lanes) -> tuple[Lanes, Lanes]:
    is_tame = (x > 1 / _LARGEST) & (x < _LARGEST)
    return rarely(~is_tame, lambda: log(x), x.like(0)), where(is_tame, x, 1)


def _log1p(x: Lanes) -> tuple[Lanes, Lanes]:
    is_tame = (x >= 0) & (x < _LARGEST)
    return rarely(~is_tame, lambda: log1p(x), x.like(0)), where(is_tame, x, 0)


# Each operation as (a, b) with the value a + log1p(b) or, for the first, a + log(b).
SPLITS: dict[str, Callable[..., tuple[Lanes, Lanes]]] = {
    "log": _log,
    "log1p": _log1p,
    "softplus": lambda x, decay: (where(x > 0, x, 0), decay),
    "add_logs": lambda a, b, decay: (where(a > b, a, b), decay),
}


def emit_total(builder: ir.IRBuilder, op: str, n: ir.Value, arrays: Sequence[ir.Value]) -> ir.Value:
    """The sum of `op` over n elements. Under log1p a product is held less 1, for accuracy."""
    empty, run = float(op == "log"), INT64(_FACTORS * WIDTH)
    total = cgutils.alloca_once_value(builder, VECTOR([0.0] * WIDTH))
    product = cgutils.alloca_once(builder, VECTOR)

    def read(variable: ir.Value) -> Lanes:
        return Lanes(builder, builder.load(variable))

    with cgutils.for_range_slice(builder, INT64(0), n, run) as (first, _):
        builder.store(VECTOR([empty] * WIDTH), product)
        end = builder.add(first, run)
        end = builder.select(builder.icmp_signed("<", end, n), end, n)
        with cgutils.for_range_slice(builder, first, end, INT64(WIDTH)) as (at, _):
            inside = lanes_before(builder, builder.sub(n, at))
            a, b = SPLITS[op](
                *(Cursor(builder, builder.gep(x, [at]), DOUBLE).get() for x in arrays)
            )
            b = where(inside, b, empty)
            builder.store((read(total) + where(inside, a, 0)).value, total)
            grown = read(product) * b if empty else fma(read(product), b + 1, b)
            builder.store(grown.value, product)
        builder.store((read(total) + (log if empty else log1p)(read(product))).value, total)
    return across(read(total))
