"""What a graph's structure says of a node's range, so that needless checks cost nothing."""

from foerster.engine.graph import Node, order
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.rules import REAL, Range
from foerster.engine.graph.values import value


def bounds(node: Node) -> Range:
    """An interval that holds every element that is not NaN.

    It is kept on the node, so that asking at each step of a loop takes linear time.
    """

    def is_leaf(x: Node) -> bool:
        return x.known or x.bounds is not None or type(OPERATIONS[x.op].range) is tuple

    for part in () if node.bounds else order([node], is_leaf):
        if part.bounds:
            continue
        found = OPERATIONS[part.op].range
        if part.known and part.size == 1:
            found = (value(part).item(),) * 2
        elif part.known:
            found = (float(value(part).min()), float(value(part).max())) if part.size else REAL
        elif callable(found):
            found = found(*[arg.bounds for arg in part.args])
        part.bounds = found if found[0] <= found[1] else REAL
    return node.bounds or REAL
