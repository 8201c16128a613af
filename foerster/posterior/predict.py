"""Prior and posterior predictive draws."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.traced import Array, as_array
from foerster.engine.array.ufuncs import where
from foerster.engine.compile.tape import lower
from foerster.engine.graph import Node, rewrite
from foerster.engine.numeric.random import stream_key
from foerster.model.data import Labels, Table, as_row, bind
from foerster.model.fingerprint import compare
from foerster.model.trace import Model, Site, Trace, as_model, site_name
from foerster.model.unfold import Unfolding
from foerster.options import choose_seed, require_count
from foerster.posterior.new_rows import require_separate_rows
from foerster.posterior.pointwise import fitted_latents, map_draws
from foerster.posterior.unseen import require_populations, unseen_axes
from foerster.posterior.verdict import InferenceWarning


class Draws(dict[str, np.ndarray]):
    """An array for each site and returned value. `seed` reproduces them."""

    seed: int

    def __missing__(self, name: Any) -> np.ndarray:
        if (name := site_name(name)) in self:
            return self[name]
        if family := [x for other, x in self.items() if other.startswith(f"{name}[")]:
            return np.stack(family, axis=self._draw_axes)  # the sites of a plain loop
        raise KeyError(f"There are no draws of {name!r}, only of {', '.join(list(self)[:20])}.")

    _draw_axes = 1


def draw_site(site: Site, at: Unfolding) -> Array:
    """A fresh value of a latent or an outcome, which is NaN where a parameter is invalid."""
    d, shape = at(site.dist), site.result.shape
    if not d.proper:
        raise ValueError(
            f"Site {site.name!r} has an improper distribution, which cannot be simulated. "
            "Give it a proper one."
        )
    drawn, batch = as_array(d.draw(at.random, shape)), shape[: len(shape) - len(d.event_shape)]
    for holds in d.validity(at.ranges):
        fits = holds.ndim <= len(batch) and all(
            a in (1, b) for a, b in zip(holds.shape[::-1], batch[::-1])
        )
        holds = holds.reshape(holds.shape + (1,) * len(d.event_shape)) if fits else holds.all()
        drawn = where(holds, drawn, math.nan)
    return drawn


def _refuse_factor(site: Site) -> ValueError:
    return ValueError(
        f"Cannot simulate through the factor {site.name!r}: it changes the density, and gives no "
        "way to draw from it. Write it with fo.sample or fo.observe."
    )


def _run(row: Node, nodes: dict[str, Node], table: np.ndarray, seed: int, use: str) -> Draws:
    """The value of each node for each row of `table`, which has an axis or two of draws."""
    *size, width = table.shape
    tape = lower(row, graph.pack(list(nodes.values())))
    flat = map_draws(tape, table.reshape(math.prod(size), width), stream_key(seed, use))
    found, start, broken = Draws(), 0, []
    found.seed, found._draw_axes = seed, len(size)
    for name, node in nodes.items():
        part = flat[:, start : start + node.size]
        found[name], start = part.reshape(*size, *node.shape), start + node.size
        if count := np.isnan(part.max(1, initial=0)).sum():
            broken.append(f"{count:,} of {len(flat):,} draws of {name!r} hold NaN")
    if broken:
        advice = "a parameter there is missing, invalid or too large. Check the priors and the data"
        warnings.warn(f"{broken[0]}: {advice}.", InferenceWarning, stacklevel=4)
    return found


def simulate(model: Any, draws: int = 1000, *, seed: int | None = None) -> Draws:
    """Draws from the prior of every latent, outcome and returned value, each (draw, *shape).

    An outcome has the shape of its data or, if those are `None`, of its distribution.
    """
    require_count("draws", draws)
    trace = as_model(model).trace()

    def choose(site: Site, at: Unfolding) -> dict[str, Any]:
        if site.role == "factor":
            raise _refuse_factor(site)
        return {"value": draw_site(site, at)}

    at = Unfolding(choose)
    nodes = {site.name: record["value"] for site, record in at.run(trace.items).items()}
    nodes |= {name: at(x).node for name, x in trace.returned.items()}
    return _run(graph.placeholder((0,)), nodes, np.empty((draws, 0)), choose_seed(seed), "simulate")


def _with_stand_ins(now: Any, then: Any, absent: dict[Node, str], name: str = "") -> Any:
    """Arguments, or columns, with a wholly masked array for each fitted one that is now missing."""
    new, old = (x.columns if isinstance(x, Table) else x for x in (now, then))
    shapes = {key: x.shape for key, x in old.items() if isinstance(x, (Array, Labels))}
    rows = {
        shape[:1]: new[key].shape[:1]
        for key, shape in shapes.items()
        if isinstance(new.get(key), (Array, Labels)) and new[key].shape[:1] != shape[:1]
    }
    filled = dict(new)
    for key, x in old.items():
        label = f"{name}[{key!r}]" if name else key
        if isinstance(x, (Table, dict)):
            if isinstance(new.get(key), (Table, dict)):
                filled[key] = _with_stand_ins(new[key], x, absent, label)
        elif (isinstance(x, Array) or (isinstance(x, Labels) and x.is_ordered)) and new.get(
            key
        ) is None:
            shape = rows.get(x.shape[:1], x.shape[:1]) + x.shape[1:]
            filled[key] = bind(label, np.ma.masked_all(shape))
            absent[filled[key].node] = label
    return Table(filled, len(now)) if isinstance(now, Table) else filled


def _in_fitted_order(now: Any, then: Any) -> Any:
    """Arguments whose tables have their columns as fitted, since `table @ beta` goes by place."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: _in_fitted_order(x, then.get(key)) for key, x in now.items()}
    if not (isinstance(now, Table) and isinstance(then, Table)):
        return now
    shared, extra = [key for key in then if key in now], [key for key in now if key not in then]
    ordered = now[shared + extra]
    # No other column may slip into the place of a missing one.
    return ordered[shared] if extra and len(shared) < len(then.columns) else ordered


def _require_same_function(model: Model, fitted: Trace, draws: np.ndarray) -> None:
    """On the fitted data, the function must still give the fitted model."""
    if model.name != fitted.model.name:
        raise ValueError(
            f"The posterior is of the model {fitted.model.name!r}, not {model.name!r}. "
            "Predict with the same function, called on the new data."
        )
    again = Model(model.function, fitted.model.arguments).trace()
    if faults := compare(fitted, again, draws):
        raise ValueError(
            f"The function {model.name!r}, or a value that it reads from outside, has changed "
            f"since the fit: {'; '.join(faults[:5])}. Restore it or fit afresh. Data that differ "
            "in a prediction must be arguments of the model."
        )


def _retrace(model: Model, fitted: Trace) -> tuple[Trace, dict[Node, str]]:
    """The trace on new data, and the arguments in it that stand in for missing ones."""
    absent: dict[Node, str] = {}
    bound, then = copy.copy(model.arguments), fitted.model.arguments.arguments
    given = {
        name: as_row(name, x) if isinstance(then.get(name), Table) else x
        for name, x in bound.arguments.items()
    }
    bound.arguments = _in_fitted_order(given, then)
    try:
        return Model(model.function, bound).trace(fitted), absent
    except (AttributeError, TypeError, ValueError, LookupError):
        # The model may compute with an outcome that is None, as in y.mean(), or read its column.
        bound.arguments = _in_fitted_order(_with_stand_ins(bound.arguments, then, absent), then)
        if not absent:
            raise
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # means of no values
        return Model(model.function, bound).trace(fitted), absent


def _require_same_latents(trace: Trace, fitted: Trace) -> None:
    now, then = ({s.name: s for s in one.with_role("latent")} for one in (trace, fitted))
    advice = (
        "A latent for new rows needs fo.groups as its shape, and later steps need post.forecast."
    )
    if differ := sorted(now.keys() ^ then.keys()):
        raise ValueError(f"Only one of this model and the fitted one has {differ[:5]}. {advice}")
    for name, site in now.items():
        new = {axis: len(groups.unseen) for axis, groups in unseen_axes(site).items()}
        if tuple(n - new.get(axis, 0) for axis, n in enumerate(site.shape)) != then[name].shape:
            raise ValueError(
                f"The latent {name!r} was fitted with shape {then[name].shape}, and these data "
                f"give it shape {site.shape}. {advice}"
            )


def predict(post: Any, model: Any, seed: int | None) -> Draws:
    trace = fitted = post.fitted("predict")
    row, latents = fitted_latents(post, fitted)
    absent: dict[Node, str] = {}
    if model is not None:
        model, draws = as_model(model), post.table[0]
        _require_same_function(model, fitted, draws)
        trace, absent = _retrace(model, fitted)
        _require_same_latents(trace, fitted)
        require_populations(trace)

    def choose(site: Site, at: Unfolding) -> dict[str, Any]:
        if site.role != "latent":
            is_factor = site.role == "factor"
            return {"terms": at(site.value)} if is_factor else {"value": draw_site(site, at)}
        known = latents[site.name]
        if known.shape == site.shape:
            return {"value": at.this_step(known)}
        added = [(0, now - then) for now, then in zip(site.shape, known.shape)]
        is_fitted = graph.constant(np.pad(np.ones(known.shape), added))
        padded = graph.rearrange(known, lambda places: np.pad(places, added))
        return {"value": where(at.this_step(is_fitted), at.this_step(padded), draw_site(site, at))}

    at = Unfolding(choose)
    records = at.run(trace.items)
    factors = {site: records.pop(site)["terms"] for site in trace.with_role("factor")}
    behind = graph.order(factors.values())
    drawn = rewrite.dependents(behind, {x for x in behind if x.op in ("uniform", "normal")})
    for site in (site for site, terms in factors.items() if terms in drawn):
        raise _refuse_factor(site)
    nodes = {site.name: record["value"] for site, record in records.items()}
    nodes |= {name: at(x).node for name, x in trace.returned.items()}
    for node in graph.order(nodes.values(), lambda node: node.op == "summary") if absent else ():
        if node in absent:
            raise ValueError(
                f"The prediction needs the values of {absent[node]}, which are missing. Pass "
                "them. To build on a simulated outcome, use what fo.observe returns."
            )
    if model is not None:
        require_separate_rows(trace, fitted, {name: post[name][0, 0] for name in latents})
    return _run(row, nodes, post.table, choose_seed(seed), "predict")
