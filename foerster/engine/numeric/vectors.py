"""Vector loops that the interpreter and the samplers share. Each is called with a length first."""

import math

from foerster.engine.native.jit import inner
from foerster.engine.native.lanes import Cursor, Lanes, fma, sweep, where
from foerster.engine.native.memory import Pointer


@inner
def largest(n: int, x: Pointer) -> float:
    """The maximum, where NaN counts as -inf."""
    top = -math.inf
    for i in range(n):
        top = x[i] if x[i] > top else top
    return top


@sweep
def fill(out: Cursor, value: Lanes) -> None:
    out.set(value)


@sweep
def copy(out: Cursor, x: Cursor) -> None:
    out.set(x.get())


@sweep
def add(out: Cursor, x: Cursor, y: Cursor) -> None:
    out.set(x.get() + y.get())


@sweep
def multiply(out: Cursor, x: Cursor, y: Cursor) -> None:
    out.set(x.get() * y.get())


@sweep
def scaled(out: Cursor, factor: Lanes, x: Cursor) -> None:
    out.set(factor * x.get())


@sweep
def add_scaled(out: Cursor, x: Cursor, factor: Lanes, y: Cursor) -> None:
    out.set(fma(factor, y.get(), x.get()))


@sweep
def total(x: Cursor) -> Lanes:
    return x.get()


@sweep
def dot(x: Cursor, y: Cursor) -> Lanes:
    return x.get() * y.get()


@sweep
def gated_dot(gate: Cursor, x: Cursor, y: Cursor) -> Lanes:
    return where(gate.get() == 0.0, 0.0, gate.get() * (x.get() * y.get()))


@sweep
def gated_total(gate: Cursor, x: Cursor) -> Lanes:
    return where(gate.get() == 0.0, 0.0, gate.get() * x.get())


@sweep
def four_dots(
    x: Cursor, a: Cursor, b: Cursor, c: Cursor, d: Cursor
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    shared = x.get()
    return shared * a.get(), shared * b.get(), shared * c.get(), shared * d.get()


@sweep
def add_four(
    out: Cursor, p: Lanes, a: Cursor, q: Lanes, b: Cursor, r: Lanes, c: Cursor, s: Lanes, d: Cursor
) -> None:
    out.set(fma(s, d.get(), fma(r, c.get(), fma(q, b.get(), fma(p, a.get(), out.get())))))
