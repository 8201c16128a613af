"""Giving every site of a trace a value. Each method is one way of choosing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foerster.dist.base import Random
from foerster.engine import graph
from foerster.engine.array.functions import broadcast_to
from foerster.engine.array.traced import Array, as_array, tracing
from foerster.engine.array.ufuncs import where
from foerster.engine.graph import Node, Shape, rewrite
from foerster.engine.graph.bounds import Range
from foerster.model.checks import is_missing
from foerster.model.trace import Scan, Site

# From a site to its "value", and to any other arrays worth keeping, such as its log density.
Choice = Callable[[Site, "Unfolding"], dict[str, Any]]
Records = dict[Site, dict[str, Node]]


class Unfolding:
    """Walks a trace. A choice sees one step of a scan; what it records comes back stacked."""

    def __init__(self, choose: Choice, given: dict[Node, Node] | None = None) -> None:
        self.choose = choose
        self.replacements = dict(given or {})
        self.ranges: dict[Node, Range] = {}
        self.random = Random(self._noise)
        self._scans: list[tuple[int, dict[Node, Node]]] = []

    def node(self, node: Node) -> Node:
        """A node of the trace, in terms of the values chosen so far."""
        if node.op == "literal":
            return node
        return self.replacements.get(node) or rewrite.substitute([node], self.replacements)[0]

    def __call__(self, item: Any) -> Any:
        """The same for an array or a distribution."""
        if not isinstance(item, Array):
            return item.map(self)
        node = self.node(item.node)
        return item if node is item.node else item.like(node, item.axes)

    def this_step(self, stacked: Node) -> Array:
        """The current step's part of an array that has a first axis for each open scan."""
        for _, rows in self._scans:
            row = graph.placeholder(stacked.shape[1:])
            rows[row], stacked = rewrite.batch_last(stacked), row
        return Array(stacked)

    def _noise(self, kind: str, shape: Shape) -> Node:
        steps = tuple(length for length, _ in self._scans)
        return self.this_step(graph.noise(kind, steps + shape)).node

    def run(self, items: Sequence[Site | Scan]) -> Records:
        records: Records = {}
        with tracing():
            for item in items:
                if isinstance(item, Scan):
                    records.update(self._scan(item))
                    continue
                record = {key: as_array(x).node for key, x in self.choose(item, self).items()}
                if "value" in record:
                    record["value"] = graph.broadcast_to(record["value"], item.result.shape)
                    if not (item.result.node.known and record["value"] is item.result.node.args[0]):
                        self.replacements[item.result.node] = record["value"]
                records[item] = record
        return records

    def _scan(self, scan: Scan) -> Records:
        rows = {row: rewrite.batch_last(self.node(stack)) for row, stack in scan.rows.items()}
        self._scans.append((scan.length, rows))
        records = self.run(scan.items)
        self._scans.pop()
        starts = {state: self.node(start) for state, start in scan.starts.items()}
        histories = rewrite.recur(starts, list(map(self.node, scan.following)), rows, scan.length)
        self.replacements.update(zip(scan.histories, histories))
        states = dict(zip(starts, map(rewrite.before_steps, histories)))
        stack = rewrite.Batch(rows | states, scan.length)
        return {
            site: {key: rewrite.batch_first(stack(node)) for key, node in record.items()}
            for site, record in records.items()
        }

    def score(self, d: Any, x: Any, *, inside: bool = False, gaps: bool = False) -> dict[str, Any]:
        """The "log_density" of each value, and a "guard" that is -inf where it does not hold.

        The two are kept apart so that the density's sum can be simplified. `inside` vouches that x
        is in the support, and `gaps` says to skip NaN.
        """
        shape, support = x.shape[: x.ndim - len(d.event_shape)], d.support
        missing = is_missing(x, len(d.event_shape)) if gaps else None
        safe = (
            where(np.isnan(x), 0.0, x) if gaps and (support.discrete or support.event_ndim) else x
        )
        terms = broadcast_to(d.log_density(safe), shape)
        conditions = d.validity(self.ranges)
        if not inside and not support.surely_contains(x, self.ranges):
            conditions.append(support.contains(x))
        guard = None
        for holds in conditions:
            if not holds.node.known:  # data were checked when the model was traced
                holds = holds if missing is None else holds | missing
                penalty = where(holds, 0.0, -math.inf)
                penalty = penalty if penalty.shape in (shape, ()) else penalty.sum()
                guard = penalty if guard is None else guard + penalty
        record = {"log_density": terms if missing is None else where(missing, 0.0, terms)}
        return record if guard is None else record | {"guard": guard}

    def condition(self, site: Site, gaps: bool = False) -> dict[str, Any]:
        """The choice that every kind of inference makes at an outcome or a factor."""
        if site.value is None:
            raise ValueError(
                f"Site {site.name!r} observes None, which is for simulation and prediction only. "
                "Pass its data to the model."
            )
        value = self(site.value)
        if site.role == "factor":
            pointwise = {} if site.pointwise is None else {"pointwise": self(site.pointwise)}
            return {"log_density": value, **pointwise}
        return {"value": value, **self.score(self(site.dist), value, gaps=gaps or site.has_gaps)}


def parts(records: Records, roles: tuple[str, ...], *keys: str) -> list[Node]:
    """What the sites with these roles recorded under these keys."""
    chosen = (record for site, record in records.items() if site.role in roles)
    return [record[key] for record in chosen for key in keys if key in record]
