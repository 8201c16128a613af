"""Whether a model means the same on new rows as it did on the fitted ones.

A trace cannot see `len(x)` or `float(x.mean())`, which reach it as plain numbers. Their effect can
be seen: the model is traced with fitted rows beside the new ones, which should change nothing.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from foerster.dist import MvNormal
from foerster.engine import graph
from foerster.engine.array.traced import Array, data
from foerster.engine.compile.tape import lower
from foerster.model.data import Labels, Table
from foerster.model.trace import Model, Scan, Site, Trace
from foerster.model.unfold import Unfolding
from foerster.posterior.verdict import InferenceWarning

_COMPANY = 101  # the most fitted rows that are put beside the new ones


def _columns(now: Any, then: Any) -> Iterator[tuple[Any, Any]]:
    """Each new array of rows, with the fitted one in whose place it stands."""
    if isinstance(now, (Table, dict)) and isinstance(then, (Table, dict)):
        new, old = (x.columns if isinstance(x, Table) else x for x in (now, then))
        for key in (key for key in new if key in old):
            yield from _columns(new[key], old[key])
    elif all(isinstance(x, (Array, Labels)) and x.ndim for x in (now, then)):
        yield now, then


def _is_kept(now: Any, then: Any) -> bool:
    """Whether a column starts with the fitted rows. A constant one cannot show that."""
    new, old = np.asarray(now)[: len(then)], np.asarray(then)
    same = new.shape == old.shape and ((new == old) | (new != new) & (old != old)).all()
    return bool(same and (old != old[:1]).any())


def _joined(now: Any, then: Any, rows: tuple[int, int], new_first: bool) -> Any:
    """Arguments with some fitted rows added to each column that has `rows` (new, fitted)."""
    if isinstance(now, (Table, dict)) and isinstance(then, (Table, dict)):
        new, old = (x.columns if isinstance(x, Table) else x for x in (now, then))
        found = {key: _joined(new[key], old[key], rows, new_first) for key in new if key in old}
        return Table(found, len(next(iter(found.values())))) if isinstance(now, Table) else found
    if not any(_columns(now, then)) or (len(now), len(then)) != rows:
        return now
    chosen = np.linspace(0, len(then) - 1, min(len(then), _COMPANY)).astype(int)
    raw = np.concatenate([np.asarray(now), np.asarray(then)[chosen]][:: 1 if new_first else -1])
    if isinstance(now, Labels):
        categories = [*(getattr(then, "categories", None) or ()), *(now.categories or ())]
        return Labels(
            now.name, raw, now.categories and list(dict.fromkeys(categories)), now.is_ordered
        )
    gaps = np.isnan(raw)
    name = now.node.attr.name if now.node.op == "data" else "a table"
    return data(name, raw, gaps if gaps.any() else None)


def _in_company(trace: Trace, fitted: Trace, rows: tuple[int, int], new_first: bool) -> Any:
    """The trace on the joined rows, or None if the model cannot take that many."""
    bound, then = copy.copy(trace.model.arguments), fitted.model.arguments.arguments
    try:
        with warnings.catch_warnings(action="ignore"):
            bound.arguments = _joined(bound.arguments, then, rows, new_first)
            return Model(trace.model.function, bound).trace(fitted)
    except Exception:  # these rows are ours, so whatever the model raises is no fault of its user
        return None


def _parameters(trace: Trace, draw: dict[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
    """Each outcome's parameters under one draw, with a first axis for its rows."""

    def choose(site: Site, at: Unfolding) -> dict[str, Any]:
        if site.role == "factor":
            return {}
        if site.role == "latent":
            added = [(0, now - then) for now, then in zip(site.shape, draw[site.name].shape)]
            return {"value": np.pad(draw[site.name], added, "edge") if added else draw[site.name]}
        d = at(site.dist)
        batch = site.shape[: len(site.shape) - len(d.event_shape)]
        found = {
            str(i): np.broadcast_to(x, batch + x.shape[x.ndim - domain.event_ndim :])
            for i, (_, x, domain) in enumerate(d.requirements())
            if batch and x.shape[: x.ndim - domain.event_ndim] in (batch, (), batch[1:])
        }
        return found | {"value": np.ones(site.shape)}

    found = {}
    for site, record in Unfolding(choose).run(trace.items).items():
        if nodes := [node for key, node in record.items() if key != "value"]:
            flat = lower(graph.placeholder((0,)), graph.pack(nodes)).map(np.empty((1, 0)))[0]
            parts = np.split(flat, np.cumsum([node.size for node in nodes]))
            found[site.name] = [part.reshape(node.shape) for part, node in zip(parts, nodes)]
    return found


def _moved(alone: dict[str, Any], joined: dict[str, Any], count: int, new_first: bool) -> list[str]:
    """The outcomes whose new rows change in company. A lag may change the first and the last."""
    inner = slice(1, -1) if count > 2 else slice(None)
    ours = slice(count) if new_first else slice(-count, None)
    return [
        name
        for name in alone
        for a, b in zip(alone[name], joined.get(name, ()))
        if len(a) == count < len(b) and a.shape[1:] == b.shape[1:]
        if not np.allclose(a[inner], b[ours][inner], 1e-6, 1e-9, equal_nan=True)
    ]


def require_separate_rows(trace: Trace, fitted: Trace, draw: dict[str, np.ndarray]) -> None:
    """Refuse new rows that would take the fitted rows' latents, or that depend on each other.

    Dependence on earlier rows alone, as in `t - t[0]` or `np.cumsum(x)`, is right for a series of
    its own and wrong for a continuation. Only the user knows which it is, so that is a warning.
    """
    pairs = list(_columns(trace.model.arguments.arguments, fitted.model.arguments.arguments))
    lengths = {site.shape[0] for site in fitted.with_role("observed") if site.shape}
    sizes = {(len(now), len(then)) for now, then in pairs if len(then) in lengths and len(now)}
    for rows in sorted(sizes):
        columns = [(now, then) for now, then in pairs if (len(now), len(then)) == rows]
        are_fitted = any(_is_kept(*pair) for pair in columns)
        if rows[0] == rows[1] and (are_fitted or all(np.array_equal(*pair) for pair in columns)):
            continue  # the fitted rows, perhaps under another treatment
        joined = _in_company(trace, fitted, rows, new_first=True)
        for site in trace.with_role("latent"):
            other = joined and joined.sites.get(site.name)
            by_row = any(n == rows[0] and g is None for n, g in zip(site.shape, site.axes))
            if rows[0] == rows[1] and by_row and (not other or other.shape != site.shape):
                raise ValueError(
                    f"The latent {site.name!r} has an element for each fitted row, and these are "
                    "other rows. Give it fo.groups of a row label as its shape, or use "
                    "post.forecast for later steps. If the rows are the fitted ones, pass their "
                    "outcome too."
                )
        for site in trace.with_role("observed"):
            over_rows = (site.shape, fitted.sites.get(site.name, site).shape) == (
                rows[:1],
                rows[1:],
            )
            if over_rows and isinstance(site.dist, MvNormal):
                warnings.warn(
                    f"{site.name!r} is one MvNormal over all rows, so this is an independent "
                    "replicate that ignores the fitted outcomes. For a Gaussian process at new "
                    "points, compute the conditional mean and covariance with post.derive.",
                    InferenceWarning,
                    stacklevel=4,
                )
        shapes = _latent_shapes(trace)
        if _latent_shapes(joined) != shapes or any(isinstance(x, Scan) for x in trace.items):
            continue
        alone = _parameters(trace, draw)
        if moved := _moved(alone, _parameters(joined, draw), rows[0], new_first=True):
            raise ValueError(
                f"The prediction of {moved[0]!r} for a row depends on which other rows are passed, "
                "so it would not match the fit. Look for len(x), np.unique, float(x.mean()) or a "
                "SciPy function of a column. Use x.mean() and its like, which keep their fitted "
                "values, fo.groups for labels, or compute the column before calling the model."
            )
        if are_fitted:
            continue
        joined = _in_company(trace, fitted, rows, new_first=False)
        if _latent_shapes(joined) == shapes and (
            moved := _moved(alone, _parameters(joined, draw), rows[0], new_first=False)
        ):
            warnings.warn(
                f"{moved[0]!r} depends on the rows before, as with t - t[0], np.arange(len(t)) or "
                "np.cumsum, so the new rows start a series of their own. To continue the fitted "
                "one, use t - t.min(), or pass the fitted rows followed by the new ones.",
                InferenceWarning,
                stacklevel=4,
            )


def _latent_shapes(trace: Trace | None) -> dict[str, graph.Shape] | None:
    return None if trace is None else {s.name: s.shape for s in trace.with_role("latent")}
