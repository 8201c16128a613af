"""Gathering chains of logaddexp into one logsumexp, and expanding that into what a tape runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.columns import is_narrow
from foerster.engine.graph import Node, apply, reshape
from foerster.engine.graph.provenance import elements
from foerster.engine.graph.rewrite import transform, with_steps
from foerster.engine.graph.rules import spread

_FEW_TERMS = 4  # up to here, an instruction for each term is quicker than loops along the axis


def gather_logaddexp(outputs: Sequence[Node], fewest: int = 3) -> list[Node]:
    """The same values, with one logarithm for each chain of logaddexp of `fewest` terms or more."""
    nodes = graph.order(outputs, graph.is_known)
    if len(sums := [y for y in nodes if y.op == "add_logs"]) < fewest - 1:
        return list(outputs)
    readers = Counter([*outputs, *[x for y in nodes if y.op != "decay_apart" for x in y.args]])
    links = {x for y in sums for x in y.args if readers[x] == 1 and x.size == y.size}
    chains: dict[Node, list[Node]] = {}

    def gather(node: Node, rebuilt: Node) -> Node | None:
        operands = (rebuilt.args[0] if rebuilt.op == "reshape" else rebuilt).args[:2]
        terms, later = (chains.pop(old, [new]) for old, new in zip(node.args, operands))
        terms += later
        if node in links:
            chains[node] = terms
        elif len(terms) >= fewest:
            return graph.reduce("logsumexp", graph.stack(terms, node.shape), 0)
        return None

    return transform(outputs, gather, ["add_logs"])


def _expanded(node: Node) -> Node:
    """peak + log Σ exp(x - peak), term by term or along the axis."""
    (x,), (outer, n, inner) = node.args, node.attr
    is_stacked = x.op == "reshape" and x.args[0].op == "pack" and len(x.args[0].args) == n
    if not x.size or not (n <= _FEW_TERMS or is_stacked or is_narrow(node.size, n)):
        largest = Node("max", (x,), node.shape, node.attr)
        peak = apply("peak", largest, largest, largest)
        shares = apply("share", x, spread(node, peak))
        return apply("log", Node("sum", (shares,), node.shape, node.attr)) + peak
    firsts = (np.arange(outer)[:, None] * (n * inner) + np.arange(inner)).ravel()
    peak, *_ = terms = [elements(x, firsts + k * inner) for k in range(n)]
    if n == 2:
        found = apply("logaddexp", *terms)
    else:
        for k in range(1, n, 2):
            peak = apply("peak", peak, terms[k], terms[min(k + 1, n - 1)])
        found = apply("log", graph.add_all([apply("share", term, peak) for term in terms])) + peak
    return reshape(graph.broadcast_to(found, (node.size,)), node.shape)


def expand_logsumexp(outputs: Sequence[Node]) -> list[Node]:
    """The same values, with no "logsumexp" node, inside loops either."""

    def expand(original: Node, node: Node) -> Node:
        return with_steps(node, expand_logsumexp) if node.op == "loop" else _expanded(node)

    return transform(outputs, expand, ["logsumexp", "loop"])
