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
from foerster.engine.graph import Node, apply
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.values import value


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
        gate, row = None, OPERATIONS[node.op]
        if row.steep_at is not None and self._of(x := node.args[0]).absorbing:
            gate = apply("not_equal", apply("absolute", x) if row.steep_at else x, row.steep_at)
        if row.saturates_in is not None and self._of(x := node.args[row.saturates_in]).infinite:
            gate = (gate or graph.ONE) * apply("not_equal", apply("absolute", x), np.inf)
        return gate

    def _of(self, output: Node) -> Facts:
        for node in graph.order([output], lambda x: x.known or x in self._facts):
            if node not in self._facts:
                self._facts[node] = self._derive(node)
        return self._facts[output]

    def _derive(self, node: Node) -> Facts:
        if node.op == "literal":
            return Facts(True, abs(node.attr) in (0, np.inf), abs(node.attr) == np.inf)
        if node.known:
            x = value(node)
            infinite = bool(x.size) and (x.max() == np.inf or x.min() == -np.inf)
            return Facts(True, infinite or not x.all(), infinite)
        if not node.args:
            return self._inputs
        row = OPERATIONS[node.op]
        args = [self._facts[x] for x in node.args[: row.index_operand]]
        constants, absorbing, infinites = zip(*args)
        if row.absorbs:  # a power is constant in its exponent at a base of 1 too
            constant = True in absorbing or (not row.linear and constants[0])
        elif row.linear and row.kind == "elementwise":  # a[:, None] - a has a diagonal of zeros
            cancels = node.op == "subtract" and all(map(_is_spread, node.args))
            constant = cancels or False not in constants
        else:
            carried = constants[row.linear[0]] if row.linear else constants
            constant = row.has_constants or True in carried
        has_pole = row.infinite_at is not None and absorbing[row.infinite_at]
        return Facts(constant, constant, has_pole or True in infinites)


def _is_spread(node: Node) -> bool:
    """Whether it repeats or picks the elements of a latent array."""
    node = node.args[0] if node.op == "reshape" else node
    return not node.known and node.op in ("broadcast", "take", "transpose")
