"""What a graph's structure says of a node's range, so that needless checks cost nothing."""

import math
from collections.abc import Callable

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
_POSITIVE: Range = (0.0, math.inf)
_FIXED: dict[str, Range] = {
    **dict.fromkeys(("exp", "square", "sqrt", "absolute", "softplus"), _POSITIVE),
    **dict.fromkeys(("expit", "ndtr", "less", "less_equal", "equal", "not_equal"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1.0, 1.0)),
}
_MOVES = ("reshape", "segment", "take", "broadcast", "transpose", "max", "observed")


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _if_positive(*ranges: Range) -> Range:
    return _POSITIVE if _hull(*ranges)[0] >= 0 else ANY


_RULES: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "negative": lambda a: (-a[1], -a[0]),
    "multiply": _product,
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "power": lambda a, b: _if_positive(a),
    "where": lambda condition, a, b: _hull(a, b),
    "pack": _hull,
    **dict.fromkeys(("divide", "reciprocal", "sum", "cumsum", "matmul"), _if_positive),
    **dict.fromkeys(_MOVES, lambda a, *index: a),
}


def bounds(node: Node, ranges: dict[Node, Range]) -> Range:
    """An interval that holds every element that is not NaN. `ranges` remembers what is found."""
    for part in graph.order([node], lambda x: x.known or x in ranges or x.op not in _RULES):
        if part in ranges:
            continue
        if part.known and part.size == 1:
            found = (value(part).item(),) * 2
        elif part.known:
            found = (float(value(part).min()), float(value(part).max())) if part.size else ANY
        elif part.op in _RULES:
            found = _RULES[part.op](*(ranges[arg] for arg in part.args))
        else:
            found = _FIXED.get(part.op, ANY)
        ranges[part] = found if found[0] <= found[1] else ANY
    return ranges[node]
