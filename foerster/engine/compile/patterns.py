"""Replacing the parts of a sampler's graph that have a faster form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from foerster.engine import graph
from foerster.engine.compile.hidden_chains import as_log_recurrence
from foerster.engine.compile.linear_loops import as_matrix_recurrence
from foerster.engine.graph import Node, apply
from foerster.engine.graph.rewrite import rebuild


def _log_sum(terms: list[Node]) -> Node:
    """One logarithm, where a chain of logaddexp takes one for every term."""
    peak = terms[0]
    for first in range(1, len(terms), 2):
        peak = apply("peak", peak, terms[first], terms[min(first + 1, len(terms) - 1)])
    return apply("log", graph.add_all([apply("share", x, peak) for x in terms])) + peak


def _faster_loop(loop: Node, args: tuple[Node, ...]) -> Node:
    body = loop.attr
    if found := as_log_recurrence(body, args) or as_matrix_recurrence(body, args):
        return found
    return Node("loop", args, loop.shape, replace(body, next=tuple(in_better_forms(body.next))))


def in_better_forms(outputs: Sequence[Node]) -> list[Node]:
    """The same values, inside loops too."""
    nodes = graph.order(outputs, graph.is_known)
    if not any(node.op in ("loop", "add_logs") for node in nodes):
        return list(outputs)
    readers = Counter([*outputs, *(x for y in nodes if y.op != "decay_apart" for x in y.args)])
    links = {
        x
        for y in nodes
        for x in y.args
        if x.op == y.op == "add_logs" and readers[x] == 1 and x.size == y.size and not x.known
    }
    new: dict[Node, Node] = {}

    def terms_of(chain: Node) -> list[Node]:
        terms, waiting = [], [chain]
        while waiting:
            if (x := waiting.pop()) is chain or x in links:
                waiting += x.args[1::-1]
            else:
                terms.append(new[x])
        return terms

    for node in nodes:
        args = node.args if node.known else tuple([new[x] for x in node.args])
        if node.op == "add_logs" and node not in links and not links.isdisjoint(node.args):
            new[node] = graph.reshape(_log_sum(terms_of(node)), node.shape)
        elif node.op == "loop" and not node.known:
            new[node] = _faster_loop(node, args)
        else:
            new[node] = node if args == node.args else rebuild(node, args)
    return [new[node] for node in outputs]
