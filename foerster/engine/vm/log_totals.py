"""Sums of logarithms as the logarithms of products, which take a multiplication an element."""

from collections.abc import Callable, Sequence

from foerster.engine.native import lanes
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, fma, rarely, steps, where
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


def emit_total(op: str, n: Lanes, arrays: Sequence[Cursor]) -> Lanes:
    """The sum of `op` over n > 0 elements. Under log1p a product is held less 1, for accuracy."""
    empty, run, total = float(op == "log"), _FACTORS * WIDTH, lanes.variable(n.builder, 0.0)
    with steps(n.like(0), n, run) as first:
        product = lanes.variable(n.builder, empty)
        with steps(first, where(first + run < n, first + run, n), WIDTH) as at:
            inside = lanes.lanes_before(n - at)
            a, b = SPLITS[op](*((x + at).get() for x in arrays))
            b = where(inside, b, empty)
            total.set(total.get() + where(inside, a, 0))
            product.set(product.get() * b if empty else fma(product.get(), b + 1, b))
        total.set(total.get() + (log if empty else log1p)(product.get()))
    return lanes.across(total.get())
