"""Counters that threads share inside kernels. Each operation is sequentially consistent."""

from functools import partial

from numba import types

from foerster.engine.native.lanes import INT64, Cursor, Lanes, primitive


@partial(primitive, lambda counter: types.int64(counter))
def read(counter: Cursor) -> Lanes:
    builder = counter.builder
    return Lanes(builder, builder.load_atomic(counter.value, "seq_cst", 8, typ=INT64))


@partial(primitive, lambda counter, amount: types.int64(counter, types.int64))
def add(counter: Cursor, amount: Lanes) -> Lanes:
    builder = counter.builder
    return Lanes(builder, builder.atomic_rmw("add", counter.value, amount.value, "seq_cst"))


@partial(primitive, lambda counter, number: types.boolean(counter, types.int64))
def claim(counter: Cursor, number: Lanes) -> Lanes:
    """Whether this thread moved the counter on from `number`, which it does unless another has."""
    exchange = counter.builder.cmpxchg(counter.value, number.value, (number + 1).value, "seq_cst")
    return Lanes(counter.builder, counter.builder.extract_value(exchange, 1))
