"""The values of known nodes, which are computed when they are first asked for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from foerster.engine.graph import Node, order
from foerster.engine.graph.operations import OPERATIONS

# From a node and its operands' values to its own, where NumPy's bits would differ from a tape's.
# `compile/tape.py` supplies it, so that this folder needs no compiler.
run_operation: Callable[[Node, list[np.ndarray]], np.ndarray]


def value(node: Node) -> np.ndarray:
    """The value of a known node, with the bits that a tape would give it. Do not write to it."""
    if node.cached is None:
        assert node.known
        with np.errstate(all="ignore"):
            for part in order([node], lambda part: part.cached is not None):
                if part.cached is None:
                    found = _evaluate(part, [arg.cached for arg in part.args])
                    part.cached = found if found.shape == part.shape else found.reshape(part.shape)
    return node.cached


def _evaluate(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
    operation = OPERATIONS[node.op]
    if operation.exact and operation.kind == "elementwise":
        return np.asarray(operation.exact(*arrays), np.float64)
    found = operation.exact(node, *arrays) if operation.exact else None
    return run_operation(node, arrays) if found is None else found  # noqa: F821
