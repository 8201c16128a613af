"""The sum of a log density as a few terms, which take as few passes over its rows as possible."""

from __future__ import annotations

import math
from collections.abc import Iterable

from foerster.engine.graph import ONE, Node, apply, reshape, times

Term = tuple[Node, Node]  # (scale, array), which stands for scale × sum(array)
_SAME_ELEMENTS = ("reshape", "transpose", "sum", "pack")  # their sum is that of their operands


def _factor(x: Node) -> Term:
    """x as a single number times an array."""
    scale = ONE
    while not x.known and x.op in ("multiply", "divide", "negative", "square", "reshape"):
        first, last = x.args[0], x.args[-1]
        if x.op == "square":
            inner_scale, inner = _factor(first)
            if inner_scale is ONE:
                break
            return times(scale, apply("square", inner_scale)), apply("square", inner)
        if x.op in ("negative", "reshape"):
            scale, x = times(scale, -1.0) if x.op == "negative" else scale, first
        elif last.size == 1 and (x.size != 1 or last.known):
            factor = reshape(last, ()) if x.op == "multiply" else apply("reciprocal", last)
            scale, x = times(scale, reshape(factor, ())), first
        elif first.size == 1 and (x.size != 1 or first.known) and x.op == "multiply":
            scale, x = times(scale, reshape(first, ())), last
        else:
            break
    return scale, x


def _is_guarded(x: Node) -> bool:
    """Whether it is an array, or else -inf throughout, as `logpdf` is for an invalid parameter."""
    if x.op != "where" or x.args[0].known or x.args[2].op != "literal":
        return False
    return x.args[2].attr == -math.inf and x.args[0].size == 1 < x.args[1].size


def terms_of(arrays: Iterable[Node]) -> list[Term]:
    """Terms that add up to the sum of all the arrays' elements.

    A sum distributes over additions and leaves single-number factors outside, so that the log of a
    scale is taken once and multiplied by n, and a sum of squares is one dot product.
    """
    terms: list[Term] = []
    stack = [(ONE, x) for x in arrays][::-1]
    opened: set[Node] = set()  # a sum that is used twice is opened once, or terms could multiply
    while stack:
        outer, x = stack.pop()
        scale, x = _factor(x)
        scale = times(outer, scale)
        seen = x in opened
        opened.add(x)
        if x.known or x.size == 0 or seen:
            terms.append((scale, x))
        elif x.op in _SAME_ELEMENTS:
            stack += [(scale, arg) for arg in x.args[::-1]]
        elif x.op == "broadcast":
            stack.append((times(scale, x.attr.n), x.args[0]))
        elif _is_guarded(x):
            holds, inner, impossible = x.args
            terms.append((scale, apply("where", holds, 0.0, impossible)))
            stack.append((scale, inner))
        elif x.op in ("add", "subtract"):
            for arg, sign in zip(x.args[::-1], (1.0 if x.op == "add" else -1.0, 1.0)):
                stack.append((times(scale, sign * (x.size // arg.size)), arg))
        else:
            terms.append((scale, x))
    return terms


def without_roots(terms: list[Term]) -> list[Term]:
    """The terms with a² / v for (a / √v)², where a term log v keeps a negative v NaN."""
    logged = {x.args[0] for _, x in terms if x.op == "log"}

    def simpler(x: Node) -> Node:
        if x.op != "square" or x.args[0].op != "divide":
            return x
        a, root = x.args[0].args
        is_root = root.op == "sqrt" and root.args[0] in logged and not root.known
        return apply("square", a) / root.args[0] if is_root else x

    return [(scale, simpler(x)) for scale, x in terms]
