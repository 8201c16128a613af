"""1 - p from the formula of p, without the subtraction that rounds it away where p is near 1."""

from __future__ import annotations

import math

from foerster.engine import graph
from foerster.engine.graph import Node, apply
from foerster.engine.graph.bounds import bounds
from foerster.engine.graph.operations import OPERATIONS

_DEEPEST = 8  # operations between p and the function that saturates, which bounds a search


def shortfall(p: Node, top: float = 1.0, depth: int = _DEEPEST) -> Node | None:
    """top - p, or None if the graph shows no form of it that is more accurate than that one."""
    if p.known or not depth or not 0 < top < math.inf:
        return None
    if OPERATIONS[p.op].kind == "move" and p.op != "pack" and top == 1:
        whole, *index = p.args
        # Kept on the node, so that a loop over p[t] finds one array and stays linear.
        whole.complement = whole.complement or shortfall(whole, top, depth)
        how = None if p.op == "reshape" else p.attr
        return whole.complement and Node(p.op, (whole.complement, *index), p.shape, how)
    found = _shortfall(p, top, depth - 1)
    return found and graph.broadcast_to(found, p.shape)


def accurate_sum(a: Node, b: Node) -> Node | None:
    """c + c erf(x), or the same of tanh, from the tail that is small. None for any other sum."""
    floor, term = (a, b) if a.op == "literal" else (b, a)
    if floor.op != "literal" or term.known:
        return None
    for factor, odd in _both_ways(term, "multiply") or [(graph.ONE, term)]:
        if odd.op in ("erf", "tanh") and (factor.op, factor.attr) == ("literal", floor.attr):
            rest = shortfall(apply(odd.op, -odd.args[0]))
            return rest and rest * factor
    return None


def accurate_difference(a: Node, b: Node) -> Node | None:
    """a - b, for a number or for two cumulative probabilities, which may both be near 1."""
    if a.op == "literal":
        return shortfall(b, a.attr)
    if not (_is_cumulative(a) and _is_cumulative(b)):
        return None
    first, second, is_high = shortfall(a), shortfall(b), apply("less", 0.5, b)
    if first and second:
        return apply("where", is_high, second, a) - apply("where", is_high, first, b)
    return None


def _is_cumulative(p: Node) -> bool:
    while OPERATIONS[p.op].kind == "move" and p.op != "pack":
        p = p.args[0]
    return p.op in ("ndtr", "expit") and not p.known


def _shortfall(p: Node, top: float, depth: int) -> Node | None:
    op = p.op
    if complement := OPERATIONS[op].complement:
        return complement(*p.args) if top == 1 else None
    if op == "erfc":
        return apply("erfc", -p.args[0]) if top == 2 else None
    if op == "where":
        condition, *branches = p.args
        found = [shortfall(x, top, depth) for x in branches]
        rests = (rest or top - x for rest, x in zip(found, branches))
        return apply("where", condition, *rests) if any(found) else None
    if op == "negative":
        return apply("exp", *p.args[0].args) if (p.args[0].op, top) == ("expm1", 1) else None
    if op in ("add", "subtract"):
        return _of_sum(p, top, depth)
    if op not in ("multiply", "divide", "reciprocal"):
        return None
    a, b = (graph.ONE, *p.args)[-2:]
    if op == "multiply" and a.op == "literal":
        a, b = b, a
    if b.op == "literal" and b.attr > 0:
        rest = shortfall(a, top / b.attr if op == "multiply" else top * b.attr, depth)
        return rest and apply(op, rest, b)
    return None if top != 1 else _of_product(a, b, depth) if op == "multiply" else _of_ratio(a, b)


def _of_sum(p: Node, top: float, depth: int) -> Node | None:
    (a, b), sign = p.args, 1.0 if p.op == "add" else -1.0
    if b.op == "literal":
        return shortfall(a, top - sign * b.attr, depth)
    if a.op == "literal":
        return shortfall(b, top - a.attr, depth) if sign > 0 else b if a.attr == top else None
    if sign < 0:
        return (rest := shortfall(a, top, depth)) and rest + b
    # A floor and a share of what is left, as in guess + (1 - guess) * p.
    for floor, product in _both_ways(p, "add"):
        left = shortfall(floor, top, depth) or top - floor
        for weight, share in _both_ways(product, "multiply"):
            if _same(weight, left) and (rest := shortfall(share, 1.0, depth)):
                return weight * rest
    return None


def _of_product(a: Node, b: Node, depth: int) -> Node | None:
    """1 - a b for two chances: the first fails, or it holds and the second fails."""
    first, second = (shortfall(x, 1.0, depth) for x in (a, b))
    if first and second and all(max(map(abs, bounds(x))) <= 1 for x in (a, b)):
        return first + a * second
    return None


def _of_ratio(a: Node, total: Node) -> Node | None:
    """1 - a / (a + b), in a form that also holds where either is zero or infinite."""
    for first, b in _both_ways(total, "add"):
        if _same(first, a):
            return apply("reciprocal", a / b + 1)
    return None


def _both_ways(node: Node, op: str) -> list[tuple[Node, ...]]:
    return [node.args, node.args[::-1]] if node.op == op else []


def _same(a: Node, b: Node, depth: int = _DEEPEST) -> bool:
    """Whether two nodes are one formula, written twice."""
    if a is b or not (depth and a.args) or OPERATIONS[a.op].kind in ("host", "label"):
        return a is b
    alike = (a.op, a.shape, a.attr, len(a.args)) == (b.op, b.shape, b.attr, len(b.args))
    return alike and all(_same(x, y, depth - 1) for x, y in zip(a.args, b.args))
