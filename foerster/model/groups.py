"""Group labels, as a shape and as an index."""

from __future__ import annotations

from datetime import date, datetime
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.traced import Array, as_array
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node
from foerster.engine.native.memory import LARGE
from foerster.model.data import bind
from foerster.model.labels import Labels, folded, refuse_twins, tidy
from foerster.model.trace import Trace, current, data_behind


def _plain(label: Any) -> Any:
    """One form for a label, whatever held it: a number, or text. Dates become ISO text."""
    if isinstance(label, date) and getattr(label, "tzinfo", None) is None:
        label = np.datetime64(label)
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    label = label.item() if isinstance(label, (np.number, np.bool_, np.str_)) else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, (str, int, float)) else str(label)


def _value(label: Any) -> Any:
    """What makes labels equal however they are stored: an instant, or a number in float32."""
    if isinstance(label, float):
        return np.float32(label).item()
    try:
        return datetime.fromisoformat(label) if label[-6] in "+-" and label[-3] == ":" else label
    except (TypeError, ValueError, IndexError):
        return label


def _loosely(label: Any) -> str:
    text = folded("".join(str(label).split()))
    try:
        return repr(float(text))
    except ValueError:
        return text


def _encode(name: str, raw: np.ndarray, order: list[Any] | None) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each row's place among them."""
    gaps = np.flatnonzero(raw != raw)
    if gaps.size:
        raise ValueError(
            f"fo.groups: {name} has a missing label at index {gaps[0]}. "
            "Drop that row, or give it a label of its own."
        )
    if raw.dtype.kind != "O":
        distinct = np.unique(raw)
        flat, codes = raw.ravel(), np.empty(raw.size, np.min_scalar_type(len(distinct)))
        for start in range(0, raw.size, LARGE):  # in far less memory than return_inverse takes
            codes[start : start + LARGE] = distinct.searchsorted(flat[start : start + LARGE])
        labels = distinct if raw.dtype.kind == "M" else distinct.tolist()
        return [_plain(label) for label in labels], codes.reshape(raw.shape)
    items = raw.ravel().tolist()
    present = set(items)
    try:
        levels = sorted(present) if order is None else [x for x in order if x in present]
    except TypeError:
        examples = list({type(label): label for label in items}.values())
        raise TypeError(f"fo.groups: {name} mixes labels of different types: {examples}.") from None
    place = {label: code for code, label in enumerate(levels)}
    codes = np.fromiter(map(place.__getitem__, items), np.int64, len(items))
    return [_plain(label) for label in levels], codes.reshape(raw.shape)


def _merge(levels: list[Any], codes: np.ndarray, keep_order: bool) -> tuple[list[Any], np.ndarray]:
    """The same, with labels that differ only in stray spaces made one."""
    tidied = list(map(tidy, levels))
    if tidied == levels:
        return levels, codes
    distinct = list(dict.fromkeys(tidied)) if keep_order else sorted(set(tidied))
    place = {label: code for code, label in enumerate(distinct)}
    return distinct, np.array([place[label] for label in tidied], codes.dtype)[codes]


class Groups(Array):
    """Each row's group, as a number. `levels` are the labels, fitted ones first at prediction."""

    written: list[Any]  # the labels with any stray spaces, by which a saved run knows them

    def __init__(
        self,
        name: str,
        levels: list[Any],
        codes: np.ndarray,
        fitted: Groups | None,
        keeps_order: bool = False,
    ) -> None:
        self.name, self.levels, self.fitted = name, levels, fitted
        self.predictors: list[np.ndarray] = []
        self.fitted_places = np.arange(len(levels))  # of each level, or -1 if it is unseen
        if fitted is not None:
            codes = self._match(fitted, keeps_order)[codes]
        super().__init__(graph.with_value("groups", codes.astype(np.float64), attr=self), "i")
        self.grouping = self

    def _match(self, fitted: Groups, keeps_order: bool) -> np.ndarray:
        """Where each of our levels goes, once it has the spelling of the fitted one that it equals.

        The fitted levels come first, unless we hold them all and keep our order.
        """
        place = {label: code for code, label in enumerate(fitted.levels)}
        equal = {_value(label): label for label in fitted.levels}
        similar = {_loosely(label): label for label in fitted.levels}
        ours = [x if x in place else equal.get(_value(x), x) for x in self.levels]
        for label in ours:
            if label not in place and _loosely(label) in similar:
                raise ValueError(
                    f"fo.groups: the label {label!r} in {self.name} was not fitted, but "
                    f"{similar[_loosely(label)]!r} was. Write it the same way, or give a new group "
                    "a clearly different label."
                )
        order = [*ours, *fitted.levels] if keeps_order else [*fitted.levels, *ours]
        codes = {label: code for code, label in enumerate(dict.fromkeys(order))}
        self.levels, self.fitted_places = list(codes), np.array([place.get(x, -1) for x in codes])
        return np.array([codes[x] for x in ours], np.int64)

    @property
    def unseen(self) -> list[Any]:
        """The labels that the fitted data did not have."""
        return [label for label, place in zip(self.levels, self.fitted_places) if place < 0]

    @property
    def has_unseen_last(self) -> bool:
        return bool((self.fitted_places[: len(self.levels) - len(self.unseen)] >= 0).all())

    def _describe(self) -> str:
        more = ", ..." if len(self.levels) > 3 else ""
        return f"the groups of {self.name} ({', '.join(map(repr, self.levels[:3]))}{more})"

    def require_same(self, other: Groups | None, relation: str) -> None:
        if other is not None and other is not self and other.levels != self.levels:
            raise ValueError(
                f"An array over {other._describe()} cannot be {relation} {self._describe()}. "
                "Index each array by its own groups."
            )

    def require_axis(self, labels: Groups | None, length: int) -> None:
        """Refuse to index an axis that is not one element per group."""
        self.require_same(labels, "indexed by")
        if length != len(self.levels):
            unseen = f" These labels were not fitted: {self.unseen}." if self.unseen else ""
            raise ValueError(
                f"An axis of length {length} cannot be indexed by {self._describe()}, of which "
                f"there are {len(self.levels)}. Pass the groups as the latent's shape.{unseen}"
            )

    def _column(self, column: Any, use: str) -> Array:
        column = as_array(bind("the column", column))
        if self.ndim != 1 or column.shape[:1] != self.shape:
            raise ValueError(f"{use} needs one value per row: {self.shape}, not {column.shape}.")
        return column

    def _predictor(self, values: np.ndarray, column: Array, keep_fitted: bool) -> Array:
        """Fitted groups without rows here take their fitted values; all do, with `keep_fitted`."""
        if self.fitted is not None:
            fitted = self.fitted.predictors[len(self.predictors)][self.fitted_places]
            kept = (self.fitted_places >= 0) & (keep_fitted | (self._counts() == 0))
            values[kept] = fitted[kept]
        self.predictors.append(values)
        node = graph.with_value("summary", values, (column.node,), "a group-level predictor")
        return Array(
            node, column.kind if not keep_fitted else "f", (self, *[None] * (values.ndim - 1))
        )

    def _counts(self) -> np.ndarray:
        return np.bincount(np.asarray(self), minlength=len(self.levels))

    def per_group(self, column: Any) -> Any:
        """A column that is the same within each group, as one value per group."""
        if isinstance(column, Groups):
            outer = self.per_group(column.like(column.node))
            outer.grouping = column
            return outer
        column, codes = self._column(column, "per_group"), np.asarray(self)
        rows = column.concrete("per_group").astype(np.float64)
        values = np.zeros((len(self.levels), *column.shape[1:]))
        values[codes] = rows
        differs = np.argwhere((values[codes] != rows) & ~(np.isnan(rows) & np.isnan(values[codes])))
        if differs.size:
            row = differs[0][0]
            raise ValueError(
                f"per_group: the column varies within the group {self.levels[codes[row]]!r}: "
                f"{rows[row]} and {values[codes[row]]}. Use .mean(column) for its average."
            )
        return self._predictor(values, column, keep_fitted=False)

    def mean(self, column: Any) -> Any:
        """Each group's mean of a column. At prediction, fitted groups keep their fitted means."""
        column = self._column(column, "A group mean")
        shape = (len(self.levels), *column.shape[1:])
        sums = Node("scatter", (column.node, self.node), shape, column.size // max(len(self), 1))
        counts = np.maximum(self._counts(), 1).reshape(-1, *[1] * (column.ndim - 1))
        means = Array(sums, "f", (self, *[None] * (column.ndim - 1))) / counts
        return self._predictor(value(means.node).copy(), column, True) if sums.known else means


def _fitted_twin(trace: Trace, name: str) -> Groups | None:
    """The fitted groups of the same argument. Labels made in the model are matched in turn."""
    fitted = trace.fitted.groups if trace.fitted else []
    taken = [id(x.fitted) for x in trace.groups]
    free = [x for x in fitted if id(x) not in taken]
    same = [x for x in free if x.name == name] or [x for x in fitted if x.name == name]
    return next(iter(same or free * name.startswith("the label")), None)


def groups(labels: Any) -> Groups:
    """Labels of any kind, one per row: names, numbers or a categorical.

    As the `shape` of a latent, the result gives one element per distinct label, named in summaries.
    As an index, it gives one element per row. Labels are sorted, and a categorical keeps its order.
    Stray spaces are ignored. Labels that differ only in case are refused, unless an ordered
    categorical declares them.
    """
    trace, labels = current("fo.groups"), bind("the labels", labels)
    if isinstance(labels, (str, date, np.datetime64)):  # of a single row
        labels = bind("the label", [labels])
    if isinstance(labels, Groups):
        return labels
    if isinstance(labels, Labels):
        name, raw, order = labels.name, labels.raw, labels.categories
    elif isinstance(labels, Array):
        name = ", ".join(leaf.attr.name for leaf in data_behind(labels.node)) or "the labels"
        is_given = labels.node.op == "data" and labels.node.attr.mask is None
        raw, order = labels.node.attr.held if is_given else labels.concrete("fo.groups"), None
    else:
        raise TypeError(f"fo.groups needs one label per row, not {labels!r}.")
    fitted = _fitted_twin(trace, name)
    written, codes = _encode(name, raw, order)
    levels, codes = _merge(written, codes, keep_order=order is not None)
    if not (isinstance(labels, Labels) and labels.is_ordered):
        refuse_twins(name, set(levels).difference(() if fitted is None else fitted.levels), levels)
    found = Groups(name, levels, codes, fitted, trace.sorts_labels)
    found.written = written if fitted is None else found.levels
    trace.groups.append(found)
    return found
