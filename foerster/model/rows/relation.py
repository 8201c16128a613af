"""How new rows stand to the fitted ones, and the trace from which to predict them."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.traced import Array
from foerster.model.columns import Column, given_leaves, raw
from foerster.model.constants import Constants, Listener
from foerster.model.data import bind
from foerster.model.fingerprint import compare
from foerster.model.rows.axes import (
    Extent,
    constants_of,
    extents_of,
    family,
    growing,
    lengthened,
    recorded,
    row_extents,
    without_starts,
)
from foerster.model.rows.comparison import (
    CHOICES,
    equal_values,
    is_gaussian_process,
    require_read,
    require_same_latents,
    require_same_law,
    require_separate_rows,
)
from foerster.model.rows.feedback import require_traced_lags
from foerster.model.rows.new_rows import NewRows
from foerster.model.rows.populations import require_populations
from foerster.model.trace import Model, Trace, data_behind

RELATIONS = ("after", "same", "apart")


def new_rows(fitted: Trace, draws: np.ndarray, model: Model, rows: str | None) -> NewRows:
    """What a prediction for `model` means. `draws` are rows of the fitted latents."""
    if rows not in (None, *RELATIONS):
        raise ValueError(f"rows must be one of {', '.join(RELATIONS)}, not {rows!r}.")
    fitted = retraced(fitted, draws, model)
    given = given_leaves(model, fitted.model)
    # An outcome is drawn anyway, so a table may leave it blank in the new rows.
    values = (site.value for site in fitted.with_role("observed"))
    outcomes = (graph.column_of(x.node) for x in values if x is not None)
    for name in {x.attr.name for outcome in outcomes for x in data_behind(outcome)}:
        if isinstance(new := given.get(name), Array) and np.isnan(numbers := np.array(new)).any():
            given[name] = bind(name, np.ma.array(numbers, mask=np.isnan(numbers)))
    return relate(fitted, draws, given, rows)


def own_rows(trace: Trace) -> NewRows:
    """A model's own rows, with nothing fitted, under the summaries of its data as they are."""
    trace = recorded(trace)
    constants = constants_of(trace, row_extents(trace, extents_of(trace.model, trace.model.leaves)))
    kept = {key: call for key, call in constants.kept.items() if call.is_known}
    found = trace.model.trace(None, Listener(constants._replace(kept=kept)))
    return NewRows(found, Trace(trace.model), trace)


def following_rows(
    fitted: Trace, draws: np.ndarray, steps: int, given: Mapping[str, Any]
) -> NewRows:
    """The next `steps` rows, with these values in some columns and the others absent."""
    fitted, old = retraced(fitted, draws, fitted.model), fitted.model.leaves
    extents = row_extents(fitted, extents_of(fitted.model, old))
    chosen = [x for x in extents if x.longer]
    chosen = [x for x in chosen if not given or any(0 in x.axes.get(name, ()) for name in given)]
    if len(chosen) != 1:
        raise ValueError(
            "A forecast continues a model's last fo.scan, or else the one set of rows that its "
            f"arguments hold, and {fitted.model.name!r} has neither. Name the future predictors, "
            'as in forecast(3, x=[...]), or use post.predict(model, rows="after").'
        )
    (extent,) = chosen
    extent.change = steps - extent.length
    rest = {name: given.get(name) if axes else steps for name, axes in extent.axes.items()}
    return relate(fitted, draws, old | rest, "after", [extent])


def relate(
    fitted: Trace,
    draws: np.ndarray,
    given: Mapping[str, Any],
    rows: str | None,
    every: list[Extent] | None = None,
) -> NewRows:
    """`new_rows`, from a recorded trace and a value or None for each leaf of its arguments."""
    old = fitted.model.leaves
    require_traced_lags(fitted)
    changed = {name for name, x in given.items() if x is not None and not _equal(x, old[name])}
    changed |= {name for name, x in given.items() if x is None and _is_setting(old[name])}
    every = every or row_extents(fitted, extents_of(fitted.model, given))
    extents = _changing(every, changed, fitted.model) or every * (rows in ("after", "apart"))
    _require_clear_axis(fitted, every, extents, changed, rows)
    lender = _with_other_arguments(fitted, given, changed, extents or every)
    constants = constants_of(lender, extents or every, rows == "same")
    constants = without_starts(constants, lender) if rows in ("same", "apart") else constants
    per_row = _latents_per_row(lender, extents)
    can_join = all(x.longer is not None for x in extents)
    is_cut = rows == "after"
    if rows is None and extents and can_join and _begin_with(given, old, extents):
        given, rows = _without_fitted_rows(given, old, extents), "after"
    if rows == "same" and any(x.change for x in extents):
        raise ValueError(f'With rows="same" there must be as many rows as were fitted. {CHOICES}')
    if rows == "after" and not (extents and can_join and _have_one_row_axis(extents)):
        raise ValueError(
            "These rows cannot be put after the fitted ones: the model fixes their number, or they "
            "do not lie along one axis of each argument. Take every length from the arguments."
        )

    def joined(sorts_labels: bool, masks: bool = True) -> NewRows:
        try:
            both = lengthened(lender.model, extents, given, masks)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                trace = both.trace(fitted, Listener(constants), not sorts_labels, sorts_labels)
        except ValueError:  # labels, and the elements of a multivariate outcome, cannot be masked
            if not masks:
                raise
            return joined(sorts_labels, masks=False)
        absent = {n: both.columns[n] for x in extents for n in x.axes if given[n] is None}
        return NewRows(trace, fitted, lender, True, is_cut, (), absent)

    if rows == "after":
        found = joined(sorts_labels=False)
    else:
        found = _alone(fitted, lender, given, extents, constants)
        found.redrawn = per_row if rows == "apart" else ()
        require_read(
            found.trace, changed.difference(*(x.axes for x in extents if x.longer)), fitted
        )
    both = joined(sorts_labels=True) if extents and can_join else None
    if rows is None and both and is_gaussian_process(both, per_row):
        rows, found = "after", joined(sorts_labels=False)
        found.is_cut = True
        if not _have_one_row_axis(extents):
            raise ValueError(
                "A Gaussian process needs the distances from new rows to fitted ones. Pass the "
                'inputs, and find their distances in the model. rows="apart" gives a replicate.'
            )
    if rows is None and per_row:
        raise ValueError(
            f"The latent {min(per_row)!r} has an element for each fitted row. {CHOICES}"
        )
    require_same_latents(found, per_row)
    if rows is None and not can_join:
        raise ValueError(
            "The model cannot be run on more rows than were fitted, so whether one row reads "
            f"another is unknown. {CHOICES}"
        )
    require_populations(found.trace)
    if both:
        before = NewRows(lender, fitted, lender)
        require_same_law(before, both, draws, bool(per_row))
        if rows is None:
            require_separate_rows(before, found, both, draws)
        elif rows != "after":  # the fitted rows must not change the new ones' constants either
            turned = [Extent(x.length + x.change, -x.change, x.axes) for x in extents]
            model = lengthened(found.trace.model, turned, lender.model.leaves)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                trace = model.trace(fitted, Listener(constants), checked=False)
            require_same_law(found, replace(found, trace=trace), draws, False)
    return found


def retraced(fitted: Trace, draws: np.ndarray, model: Model) -> Trace:
    """The fitted trace, recorded. On the fitted data, the function must still give that model."""
    if model.name != fitted.model.name:
        raise ValueError(
            f"The posterior is of the model {fitted.model.name!r}, not {model.name!r}. "
            "Predict with the same function, called on the new data."
        )
    again = recorded(fitted, Model(model.function, fitted.model.arguments))
    for site in again.sites.values():  # the checks that would find the gaps were not repeated
        site.has_gaps = site.name in fitted.sites and fitted.sites[site.name].has_gaps
    if faults := compare(fitted, again, draws):
        raise ValueError(
            f"The function {model.name!r}, or a value that it reads from outside, has changed "
            f"since the fit: {'; '.join(faults[:5])}. Restore it or fit afresh. Data that differ "
            "in a prediction must be arguments of the model."
        )
    return again


def _is_setting(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, Column)


def _equal(new: Any, old: Any) -> bool:
    if not (isinstance(new, Column) and isinstance(old, Column)):
        return new is old or (np.isscalar(new) and np.isscalar(old) and bool(new == old))
    return equal_values(np.array(new), np.array(old))


def _changing(extents: list[Extent], changed: set[str], fitted: Model) -> list[Extent]:
    """The extents whose rows are new. Where lengths do not tell, a column has one such axis.

    That is the axis along which a vector has changed, or else the longest that may have.
    """

    def evidence(extent: Extent) -> tuple[tuple[bool, ...], int]:
        return _evidence(extent, changed, fitted), extent.length

    chosen: list[Extent] = []
    for extent in sorted(extents, key=evidence, reverse=True):
        if extent.change or changed.intersection(extent.axes).difference(*(x.axes for x in chosen)):
            chosen.append(extent)
    return chosen


def _evidence(extent: Extent, changed: set[str], fitted: Model) -> tuple[bool, ...]:
    vectors = [name in changed for name in extent.axes if np.ndim(fitted.leaves[name]) == 1]
    return bool(extent.change), any(vectors), all(vectors)


def _require_clear_axis(
    fitted: Trace, every: list[Extent], chosen: list[Extent], changed: set[str], rows: str | None
) -> None:
    """Refuse a panel of the fitted shape whose rows could lie on either axis, if that matters."""
    for extent, other in itertools.product(chosen, (x for x in every if x not in chosen)):
        first, second = (_evidence(x, changed, fitted.model) for x in (extent, other))
        if (
            first == second
            and other.longer
            and (names := changed & extent.axes.keys() & other.axes.keys())
        ):
            first_kept, second_kept = (constants_of(fitted, [x]).kept for x in (extent, other))
            if rows == "after" or first_kept.keys() != second_kept.keys():
                raise ValueError(
                    f"{min(names)} has its fitted shape, so its new rows could lie along either "
                    "axis, and the prediction depends on which. Pass another number of rows."
                )


def _have_one_row_axis(extents: list[Extent]) -> bool:
    names = [name for extent in extents for name, axes in extent.axes.items() for _ in axes]
    return len(set(names)) == len(names)


def _others(model: Model, extents: list[Extent]) -> dict[str, Any]:
    """The leaves that hold none of these rows."""
    return {n: x for n, x in model.leaves.items() if all(n not in y.axes for y in extents)}


def _with_other_arguments(
    fitted: Trace, given: Mapping[str, Any], changed: set[str], extents: list[Extent]
) -> Trace:
    """The trace on the fitted rows, with the new values of whatever else has changed.

    A summary of data keeps its fitted value even so, unless it has an axis of what has changed.
    """
    others = {name: given[name] for name in changed if name in _others(fitted.model, extents)}
    if not others:
        return fitted
    found = constants_of(fitted, extents)
    shapes = {n for name in others for n in np.shape(fitted.model.leaves[name])}
    kept = {
        key: call
        for key, call in found.kept.items()
        if call.is_known and all(shapes.isdisjoint(x.shape) for x in call.parts)
    }
    listener = Listener(found._replace(kept=kept, same_settings_only=True))
    try:
        lender = fitted.model.replace(others).trace(fitted, listener, checked=False)
    except (ValueError, TypeError, IndexError):  # they fit only the new rows, so they are rows too
        for extent in extents:
            extent.longer = None
        return fitted
    row_extents(lender, extents)
    return lender


def _latents_per_row(lender: Trace, extents: list[Extent]) -> set[str]:
    latents = list(lender.with_role("latent"))
    found = {name for x in extents if x.longer for name in growing(lender, x.longer)}
    for extent in (x for x in extents if x.longer is None):
        found |= {
            site.name
            for site in latents
            if any(extent.is_near(n) and g is None for n, g in zip(site.shape, site.axes))
        }
    return {family(site.name) for site in latents if site.name in found}


def _first_rows(old: Column) -> tuple[slice, ...]:
    return tuple(map(slice, old.shape))


def _begin_with(given: Mapping[str, Any], old: Mapping[str, Any], extents: list[Extent]) -> bool:
    """Whether the data are longer than the fitted ones, and every column begins with those."""
    names = (name for x in extents for name, axes in x.axes.items() if axes)
    return all(x.change > 0 for x in extents) and all(
        equal_values(np.array(given[name])[_first_rows(old[name])], np.array(old[name]))
        for name in names
        if given[name] is not None
    )


def _without_fitted_rows(
    given: Mapping[str, Any], old: Mapping[str, Any], extents: list[Extent]
) -> dict[str, Any]:
    rest = dict(given)
    for extent in extents:
        for name, axes in extent.axes.items():
            if rest[name] is not None:
                key = tuple(
                    slice(n * (axis in axes), None) for axis, n in enumerate(np.shape(old[name]))
                )
                rest[name] = bind(name, raw(rest[name])[key]) if axes else rest[name] - old[name]
        extent.change -= extent.length
    return rest


def _alone(
    fitted: Trace,
    lender: Trace,
    given: Mapping[str, Any],
    extents: list[Extent],
    constants: Constants,
) -> NewRows:
    """The model on the new rows alone.

    It may compute with a column that is absent, as in y.mean(), which is then given wholly masked.
    """
    absent: dict[str, Any] = {}
    for name, old in fitted.model.columns.items():
        if given[name] is None:
            changes = {axis: x.change for x in extents for axis in x.axes.get(name, ())}
            shape = [max(n + changes.get(axis, 0), 0) for axis, n in enumerate(old.shape)]
            absent[name] = bind(name, np.ma.masked_all(shape))

    def traced(stand_ins: dict[str, Any]) -> NewRows:
        model = fitted.model.replace({**given, **stand_ins})
        trace = model.trace(fitted, Listener(constants))
        return NewRows(trace, fitted, lender, absent=stand_ins)

    try:
        return traced({})
    except (AttributeError, TypeError, ValueError, LookupError):
        if not absent:
            raise
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # means of no values
        return traced(absent)
