"""Finding the elements whose gradient would be 0 × ∞ although their value is fine.

A row with x = 0 makes `(x / k) ** s` constant in k and s, and yet the chain rule meets an infinite
slope there. A value that varies with the latents is almost never exactly at a pole, so an element
that is at one is constant, and passes no gradient. The test costs a pass over the array, and so it
is made only where the graph shows that data can hold an element there.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node, apply

# The operand that can make each of these infinite.
_INFINITE_AT = {
    **dict.fromkeys(("log", "scaled_log", "log1p", "reciprocal", "power", "ndtri", "gammaln"), 0),
    **dict.fromkeys(("divide", "log_gammainc", "log_betainc"), -1),
}
# The operand whose infinity each of these can turn into a finite value.
_SATURATES_IN = {
    **dict.fromkeys(("exp", "expm1", "expit", "softplus", "tanh", "arctan", "erf", "erfc"), 0),
    **dict.fromkeys(("erfcx", "ndtr", "log_ndtr", "reciprocal", "power"), 0),
    **dict.fromkeys(("divide", "log_gammainc", "log_gammaincc"), -1),
}
# The size of the first operand at which each of these has a finite value and an infinite slope.
_STEEP_AT = {"sqrt": 0.0, "power": 0.0, "arcsin": 1.0}
_PRODUCTS = ("multiply", "divide", "gate", "matmul", "power")
_STEPS = ("floor", "less", "less_equal", "equal", "not_equal")


class Facts(NamedTuple):
    """What some element of a node may be, whatever the latents are."""

    constant: bool
    absorbing: bool  # so constant that a product with it is too: zero or infinite
    infinite: bool


class Poles:
    """The facts of a graph's nodes. Its inputs vary if they are latents, and not a loop's rows."""

    def __init__(self, inputs_vary: bool) -> None:
        self._inputs = Facts(*[not inputs_vary] * 3)
        self._facts: dict[Node, Facts] = {}

    def gate(self, node: Node) -> Node | None:
        """1 where an elementwise node passes a gradient on, or None if it does so everywhere."""
        tests, op = [], node.op
        if op in _STEEP_AT and self._of(x := node.args[0]).absorbing:
            size = apply("absolute", x) if _STEEP_AT[op] else x
            tests.append(apply("not_equal", size, _STEEP_AT[op]))
        if op in _SATURATES_IN and self._of(x := node.args[_SATURATES_IN[op]]).infinite:
            tests.append(apply("not_equal", apply("absolute", x), np.inf))
        return tests[0] * tests[1] if len(tests) > 1 else next(iter(tests), None)

    def _of(self, output: Node) -> Facts:
        for node in graph.order([output], lambda x: x.known or x in self._facts):
            if node not in self._facts:
                self._facts[node] = self._derive(node)
        return self._facts[output]

    def _derive(self, node: Node) -> Facts:
        if node.known:
            x = value(node)
            infinite = bool(x.size) and (x.max() == np.inf or x.min() == -np.inf)
            return Facts(True, infinite or not x.all(), infinite)
        if not node.args:
            return self._inputs
        op = node.op
        args = [self._facts[x] for x in (node.args[:1] if op in ("take", "scatter") else node.args)]
        if op in _PRODUCTS:
            constant = any(x.absorbing for x in args) or (op == "power" and args[0].constant)
        elif op in ("add", "subtract"):  # a[:, None] - a has a diagonal of zeros
            cancels = op == "subtract" and all(_is_spread(x) for x in node.args)
            constant = cancels or all(x.constant for x in args)
        elif op in ("recurrence", "matrix_recurrence"):
            constant = any(x.constant for x in args[1:])
        else:
            constant = op in _STEPS or op == "scatter" or any(x.constant for x in args)
        has_pole = op in _INFINITE_AT and args[_INFINITE_AT[op]].absorbing
        return Facts(constant, constant, has_pole or any(x.infinite for x in args))


def _is_spread(node: Node) -> bool:
    """Whether it repeats or picks the elements of a latent array."""
    node = node.args[0] if node.op == "reshape" else node
    return not node.known and node.op in ("broadcast", "take", "transpose")
