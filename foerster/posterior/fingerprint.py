"""Telling whether a model and its data are those of a saved run.

Arguments are hashed by value. Sites are compared by what they compute at a saved point, within
rounding, which catches changed constants and survives changes to the engine.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array import Array, as_array
from foerster.engine.instructions import TRIANGULAR
from foerster.engine.tape import lower, value
from foerster.model.data import Labels, Table
from foerster.model.joint import Joint
from foerster.model.trace import Site, Trace
from foerster.model.unfold import Unfolding

_POINTS, _TOLERANCE = 2, 1e-10
# A file without this entry had its matrices factored in another order, whose rounding a nearly
# singular one magnifies.
_FACTORS, _TOLERANCE_OF_FACTORS = {"factors": "tiled"}, 1e-3


def _scattered(count: int) -> np.ndarray:
    """Fixed numbers in (0, 1) with no pattern that a model could share."""
    return np.arange(1, count + 1) * 0.6180339887498949 % 1


def _digest(raw: np.ndarray) -> str:
    try:
        numbers = raw.astype(np.float64) + 0.0 if raw.dtype.kind in "fiubO" else None
    except (TypeError, ValueError):
        numbers = None
    if numbers is None:
        raw = raw.astype("datetime64[us]") if raw.dtype.kind == "M" else raw
        content = json.dumps(list(map(str, raw.ravel().tolist()))).encode()
    else:
        content = np.where(np.isnan(numbers), np.nan, numbers).astype("<f8").tobytes()
    return f"{raw.shape} {hashlib.sha256(content).hexdigest()[:32]}"


def _arguments(name: str, given: Any) -> Iterator[tuple[str, str]]:
    if isinstance(given, (Table, dict)):
        for key, item in (given.columns if isinstance(given, Table) else given).items():
            yield from _arguments(f"{name}[{key!r}]", item)
    elif isinstance(given, (list, tuple)):
        for place, item in enumerate(given):
            yield from _arguments(f"{name}[{place}]", item)
    elif isinstance(given, (Array, Labels)):
        yield (
            f"argument {name}",
            _digest(value(given.node) if isinstance(given, Array) else given.raw),
        )
    elif given is None or isinstance(given, (int, float, str, np.generic)):
        yield f"argument {name}", _digest(np.array(given))


def _structure(trace: Trace) -> dict[str, str]:
    found = dict(pair for x in trace.model.arguments.arguments.items() for pair in _arguments(*x))
    for name, site in trace.sites.items():
        found[f"site {name!r}"] = f"{site.role}, shape {site.shape}"
    for name, returned in trace.returned.items():
        found[f"returned value {name!r}"] = f"shape {returned.shape}"
    found["order of latents"] = _digest(np.array([s.name for s in trace.with_role("latent")]))
    for place, groups in enumerate(trace.groups, 1):
        found[f"order of labels in fo.groups call {place}"] = _digest(
            np.fromiter(groups.levels, object)
        )
    return found


def _formulas(trace: Trace, row: graph.Node) -> dict[str, graph.Node]:
    """The numbers of each site and returned value, from a row of latents."""
    latents = list(trace.with_role("latent"))
    given = dict(zip(latents, graph.split(row, [site.shape for site in latents])))

    def choose(site: Site, at: Unfolding) -> dict[str, Any]:
        if site.role != "latent":
            return at.condition(site)
        d, x = at(site.dist), at.this_step(given[site])
        limits = {f"limit {i}": as_array(limit) for i, limit in enumerate(d.support.limits())}
        return {"value": x, **at.score(d, x, inside=True), **limits}

    at = Unfolding(choose)
    arrays = {
        f"density of site {site.name!r}": [
            x for key, x in record.items() if key not in ("value", "guard")
        ]
        for site, record in at.run(trace.items).items()
    } | {f"formula of {name!r}": [at(x).node] for name, x in trace.returned.items()}
    return {name: graph.pack(nodes) for name, nodes in arrays.items()}


def _has_factors(formula: graph.Node) -> bool:
    return any(
        any(map(_has_factors, x.attr.next)) if x.op == "loop" else x.op in TRIANGULAR
        for x in graph.order([formula])
    )


def _readings(trace: Trace, points: np.ndarray) -> dict[str, list[list[float]]]:
    """For each of `_formulas`: weighted sums of its numbers, and the size of each sum."""
    arrays = _formulas(trace, row := graph.placeholder(points.shape[1:]))
    packs = list(arrays.values())
    flat = np.nan_to_num(lower(row, graph.pack(packs)).map(points), posinf=0, neginf=0)
    found = {}
    for name, part in zip(arrays, np.split(flat, np.cumsum([x.size for x in packs]), axis=1)):
        terms = part.clip(-1e200, 1e200) * (1 + _scattered(part.shape[1]))
        found[name] = [terms.sum(1).tolist(), np.abs(terms).sum(1).tolist()]
    return found


def fingerprint(trace: Trace, draws: np.ndarray | None = None) -> dict[str, str]:
    """What `require_same` needs. `draws` are rows of latents at which the model surely runs."""
    size = sum(int(np.prod(site.shape)) for site in trace.with_role("latent"))
    if draws is None and size:
        joint = Joint(trace)
        thetas = _scattered(_POINTS * joint.dimension).reshape(_POINTS, -1) - 0.5
        place_inits = joint.init_tape()
        draws = joint.values_tape().map(place_inits.map(thetas) if place_inits else thetas)
    points = np.empty((_POINTS, 0)) if draws is None else draws[[0, -1], :size]
    readings = {name: json.dumps(x) for name, x in _readings(trace, points).items()}
    saved_points = base64.b64encode(points.astype("<f8").tobytes()).decode()
    return _structure(trace) | readings | _FACTORS | {"points": saved_points}


def differences(stored: dict[str, str], trace: Trace) -> list[str]:
    """How a trace's data and sites differ from those of a fingerprint."""
    found, faults = _structure(trace), []
    for key in found | stored:
        then, now = stored.get(key), found.get(key)
        if key.startswith(("site", "returned")) and then != now:
            faults.append(f"{key} was {then or 'absent'} and is now {now or 'absent'}")
        elif then and now and then != now:
            is_data = key.startswith("argument")
            faults.append(f"{key} holds other data" if is_data else f"the {key} differs")
    if not faults:
        points = np.frombuffer(base64.b64decode(stored["points"]), "<f8").reshape(_POINTS, -1)
        refactored = []
        if not _FACTORS.items() <= stored.items():
            formulas = _formulas(trace, graph.placeholder(points.shape[1:]))
            refactored = [key for key, x in formulas.items() if _has_factors(x)]
        for key, (sums, _) in _readings(trace, points).items():
            expected, sizes = np.array(json.loads(stored[key]))
            tolerance = _TOLERANCE_OF_FACTORS if key in refactored else _TOLERANCE
            if (np.abs(sums - expected) > tolerance * (1 + sizes)).any():
                faults.append(f"the {key} has changed")
    return faults


def require_same(stored: dict[str, str], trace: Trace) -> None:
    """Refuse a trace that differs from the fingerprint, and say how."""
    if faults := differences(stored, trace):
        raise ValueError(
            f"This is not the model that was saved: {'; '.join(faults[:5])}. Pass the same "
            "function with the same data and constants, or fit afresh."
        )
