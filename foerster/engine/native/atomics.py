"""Counters that threads share inside kernels. Each operation is sequentially consistent."""

from llvmlite.ir import IRBuilder, Value
from numba import types

from foerster.engine.native.lanes import INT64
from foerster.engine.native.memory import primitive


@primitive(lambda counter: types.int64(counter))
def read(builder: IRBuilder, counter: Value) -> Value:
    return builder.load_atomic(counter, "seq_cst", 8, typ=INT64)


@primitive(lambda counter, amount: types.int64(counter, types.int64))
def add(builder: IRBuilder, counter: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", counter, amount, "seq_cst")


@primitive(lambda counter, number: types.boolean(counter, types.int64))
def claim(builder: IRBuilder, counter: Value, number: Value) -> Value:
    """Whether this thread moved the counter on from `number`, which it does unless another has."""
    following = builder.add(number, INT64(1))
    return builder.extract_value(builder.cmpxchg(counter, number, following, "seq_cst"), 1)
