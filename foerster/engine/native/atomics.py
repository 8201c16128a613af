"""Counters that threads share inside kernels. Each operation is sequentially consistent."""

from typing import Any

from numba import types

from foerster.engine.native.lanes import INT64
from foerster.engine.native.memory import intrinsic


@intrinsic
def read(context: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", 8, typ=INT64)

    return types.int64(counter), emit


@intrinsic
def add(context: Any, counter: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], values[1], "seq_cst")

    return types.int64(counter, types.int64), emit


@intrinsic
def claim(context: Any, counter: Any, number: Any) -> Any:
    """Move the counter on from `number`, unless another thread has. Say whether this one did."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        following = builder.add(values[1], INT64(1))
        return builder.extract_value(builder.cmpxchg(*values, following, "seq_cst"), 1)

    return types.boolean(counter, types.int64), emit
