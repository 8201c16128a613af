"""A posterior in ArviZ's layout, in memory or as a file."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING

import numpy as np

from foerster.model.fingerprint import fingerprint
from foerster.model.rows.continuation import lengths_of
from foerster.model.series import Series
from foerster.posterior.carried import signatures
from foerster.posterior.fit import Axis, Fit, axes_of, holds_all_latents, variables_of
from foerster.posterior.pointwise import Pointwise
from foerster.storage.netcdf import FilePath, Labelled, Names, from_extra, write
from foerster.storage.options import described

if TYPE_CHECKING:
    import xarray

_DRAW_AXES = ("chain", "draw")


class _Names(Names):
    """The names of variables and axes, and the axes' labels."""

    def __init__(self) -> None:
        super().__init__(_DRAW_AXES)
        self.labels: dict[str, np.ndarray] = {}

    def axes(self, owner: str, shape: tuple[int, ...], axes: Sequence[Axis]) -> list[str]:
        """The names of a variable's axes. Those beyond `axes`, or None there, are numbered."""
        names: list[str] = []
        for place, (length, axis) in enumerate(zip(shape, chain(axes, repeat(None)))):
            wanted, labels = axis or (f"{owner}_dim_{place}", range(length))
            name = self(wanted, "axis", tuple(labels))
            names.append(self(wanted, "axis", tuple(labels), place) if name in names else name)
            is_plain = all(isinstance(label, (int, float)) for label in labels)
            self.labels[names[-1]] = np.array(labels if is_plain else list(map(str, labels)))
        return names


def groups_of(
    post: Fit, log_likelihood: bool
) -> tuple[dict[str, dict[str, Labelled]], dict[str, str]]:
    """Each group's variables and labels, and the name that each quantity has among them."""
    names, groups = _Names(), {}
    names.labels = {"chain": np.arange(post.chains), "draw": np.arange(post.draws)}
    renamed = {name: names(name) for name in post.layout}
    groups["posterior"] = {
        renamed[name]: ([*_DRAW_AXES, *names.axes(name, x.shape, x.axes)], post[name])
        for name, x in post.layout.items()
    }
    groups["sample_stats"] = {name: (list(_DRAW_AXES), x) for name, x in post.stats.items()}
    if post.trace and holds_all_latents(post) and (found := Pointwise(post, ())).terms:
        groups["observed_data"], groups["log_likelihood"] = {}, {}
        for name, terms in found.terms.items():
            site, present = post.trace.sites[name], found.present[name]
            shape, rows = terms.shape, Ellipsis
            axes = axes_of(site.axes) if name in found.outcomes else ()
            if not present.all():  # ArviZ has no masks, so these are labelled by flat position
                shape, rows = (int(present.sum()),), present.reshape(shape)  # type: ignore[assignment]
                axes = ((f"{name}_dim_0", list[Hashable](np.flatnonzero(present).tolist())),)
            if name in found.outcomes:
                outcomes = found.outcomes[name].reshape(shape + site.dist.event_shape)
                dims = names.axes(name, outcomes.shape, axes)
                groups["observed_data"][names(name)] = dims, outcomes
            if log_likelihood:
                dims = [*_DRAW_AXES, *names.axes(name, shape, axes)]
                groups["log_likelihood"][names(name)] = dims, found.of(name)[:, :, rows]
    for variables in groups.values():
        used = dict.fromkeys(axis for axes, _ in variables.values() for axis in axes)
        variables |= {axis: ([axis], names.labels[axis]) for axis in used}
    return {
        group: {name: Labelled(*x) for name, x in variables.items()}
        for group, variables in groups.items()
        if variables
    }, renamed


def to_tree(post: Fit, log_likelihood: bool) -> xarray.DataTree:
    xr = from_extra("xarray")
    datasets = {
        group: xr.Dataset(variables, attrs={"inference_library": "foerster"})
        for group, variables in groups_of(post, log_likelihood)[0].items()
    }
    return xr.DataTree.from_dict(datasets)


def save(post: Fit, path: FilePath, log_likelihood: bool) -> None:
    """Write ArviZ's groups, and beside them the group `foerster` with all that `fo.load` needs."""
    groups, renamed = groups_of(post, log_likelihood)
    stored = post.fingerprint
    if post.trace is not None:
        draws = post.table[0] if holds_all_latents(post) else None
        stored = fingerprint(post.trace, draws)
        if post.trace.fitted:  # it is a stream's, under the constants of its first rows
            stored["lengths"] = lengths_of(post.trace.fitted)
        if post.record.get("carried"):
            stored["signatures"] = signatures(Series(post.trace))
    saved = {
        "kind": "posterior",
        "variables": {n: x | {"draws": renamed[n]} for n, x in variables_of(post).items()},
        "stats": list(post.stats),
        "method": described(post.method),
        "seed": post.seed,
        "partial": post.partial,
        "chains": post.states,
        "record": post.record or None,
        "fingerprint": stored,
    }
    write(path, groups | {"foerster": saved})
