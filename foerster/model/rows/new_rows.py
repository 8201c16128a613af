"""A trace on new rows, and the place of the fit in it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.traced import Array
from foerster.engine.array.ufuncs import where
from foerster.engine.graph import Node
from foerster.model.interpret import Interpreter, Policy, Record, interpret
from foerster.model.labels import Column
from foerster.model.rows.axes import (
    family,
)
from foerster.model.trace import Site, Trace


@dataclass
class NewRows:
    """The trace to predict from, and how its latents follow from the fitted ones.

    `lender` is the trace whose formulas it borrows. With `continues`, it begins with the fitted
    rows, and with `is_cut` only the rest are wanted. The latents in `redrawn` belong to rows that
    were not fitted, and `absent` has the stand-in for each column that was not given.
    """

    trace: Trace
    fitted: Trace
    lender: Trace
    continues: bool = False
    is_cut: bool = False
    redrawn: Collection[str] = ()
    absent: dict[str, Column] = field(default_factory=dict)

    def places(self, site: Site) -> np.ndarray:
        """Where each element of a site lies in the fitted site of that name, or -1."""
        old = self.fitted.sites.get(site.name)
        if old is None or family(site.name) in self.redrawn or len(old.shape) != len(site.shape):
            return np.full(site.shape, -1)
        found = np.arange(math.prod(old.shape)).reshape(old.shape)
        found = np.pad(found, (0, 1), constant_values=-1) if old.shape else found
        for axis, (length, groups) in enumerate(zip(site.shape, site.axes)):
            picks = np.arange(length) if groups is None else groups.fitted_places
            found = found.take(np.where(picks < old.shape[axis], picks, -1), axis)
        return found

    def wanted(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The sites and returned values, without the fitted rows if only the rest are wanted."""
        then: dict[str, Any] = self.lender.returned | self.lender.sites if self.is_cut else {}
        grown = {family(name) for name in arrays if name not in then}
        found = {}
        for name, x in arrays.items():
            if name not in then:
                found[name] = x
            elif family(name) not in grown:
                axes = zip(then[name].shape, x.shape, x.axes or [None] * x.ndim)
                key = tuple(slice(n if n < m and g is None else None, None) for n, m, g in axes)
                found[name] = x[key] if key else x
        return found

    def borrowed(self, latents: Mapping[str, Node]) -> dict[Node, Node]:
        """What the trace borrows from the fit, in terms of the fitted latents."""
        formulas = self.trace.listener.borrowed if self.trace.listener else {}
        if not formulas:
            return {}
        lent = NewRows(self.lender, self.fitted, self.lender)
        at = interpret(self.lender, latents=lent.as_fitted(latents), outcomes=filled)
        return {node: at.node(formula) for node, formula in formulas.items()}

    def as_fitted(self, latents: Mapping[str, Node]) -> Policy:
        """The policy of fitted latents, in which any fitted element stands in for a new one."""

        def policy(site: Site, at: Interpreter) -> Record:
            places = np.maximum(self.places(site), 0)
            known = latents.get(site.name) or graph.constant(np.ones(site.shape))
            return {"value": at.this_step(graph.rearrange(known, lambda x: x.ravel()[places]))}

        return policy


def filled(site: Site, at: Interpreter) -> Record:
    """An outcome's data, with 1 standing in for what is missing. A factor is passed over."""
    if site.role == "factor":
        return {}
    given = 1.0 if site.value is None else at(site.value)
    return {"value": where(np.isnan(given), 1.0, given)}
