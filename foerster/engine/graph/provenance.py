"""Where the elements of an array come from, through the operations that only move them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from foerster.engine import graph
from foerster.engine.graph import Node
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.rules import Origins
from foerster.engine.graph.values import value


def origins(node: Node, positions: np.ndarray) -> Origins | None:
    """The operand that a move copies each of these flat positions from, and its position there.

    The operand is one number if it is the same for all. A position is -1 where an index is out of
    range. The result is None if the node is no move, or its index is not known.
    """
    operation = OPERATIONS[node.op]
    if operation.index_map is None or not positions.size:
        return None
    if operation.index_operand is None:
        return operation.index_map(node, positions)
    index = node.args[operation.index_operand]
    return operation.index_map(node, positions, value(index)) if index.known else None


def source_of(
    node: Node, positions: np.ndarray, is_leaf: Callable[[Node], bool] | None = None
) -> tuple[Node, np.ndarray]:
    """The earliest node of which these elements are all copies, and their flat positions in it.

    It stops at a leaf, at anything but a move, at a "pack" of which they span several pieces, and
    at a "take" whose index is unknown or out of range.
    """
    while not (is_leaf and is_leaf(node)) and (found := origins(node, positions)):
        operand, earlier = found
        if not isinstance(operand, int) or earlier.min() < 0:
            break
        node, positions = node.args[operand], earlier
    return node, positions


def elements(node: Node, positions: np.ndarray) -> Node:
    """`node.flat[positions]` for a vector of positions, read straight from their source.

    It is a single number if they are all copies of one element.
    """
    x, at = source_of(node, positions, graph.is_known)
    if at.size and at.min() == at.max():
        return graph.segment(x, int(at[0]), ())
    return graph.with_value("constant", value(x).ravel()[at]) if x.known else graph.pick(x, at)
