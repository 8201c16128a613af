"""Opening the files of releases 0.1.0 to 0.3.0, as the records of today's format.

The group `foerster` of such a file holds two byte strings: an `index` in JSON, which is the record
with each array replaced by its place, and those `arrays`. A filter's values have no names there,
and lie among whatever that release's graph derived from them, so they are found by their contents.
"""

from __future__ import annotations

import base64
import itertools
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from foerster.engine import graph
from foerster.engine.array.traced import Array, as_array
from foerster.engine.array.ufuncs import where
from foerster.engine.compile.tape import lower, value
from foerster.engine.graph import Node, rewrite
from foerster.engine.vm.machine import Tape
from foerster.inference.particles.filter.run import Particles
from foerster.inference.particles.filter.selection import CALM_STRETCHES
from foerster.inference.particles.filter.stages import Stage
from foerster.inference.particles.lineage import FEW, concentration, variance_since
from foerster.model import fingerprint as today
from foerster.model.fingerprint import Fingerprint, Formulas
from foerster.model.interpret import Interpreter, conditioned, observed
from foerster.model.rows.next_steps import NextSteps, Rows
from foerster.model.rows.window import sources
from foerster.model.series import Series, reads, step_reads, used_rows
from foerster.model.trace import Site, Trace, data_behind
from foerster.storage.netcdf import Record, label_of, verify

if TYPE_CHECKING:
    import h5py

T = TypeVar("T")
Places = dict[Node, tuple[int, ...]]  # each value's rows of the store
Values = dict[Node, np.ndarray]  # each as an array (element, particle)
Sizes = list[tuple[int, int]]  # of derived values, each with the last stage that reads it

_LINEAGE = ("log_weight", "weight", "older", "newer")  # the first rows of the store
_TOTALS = (
    "tick", "total", "ess", "norm", "resampled", "evidence", "variance", "base", "fewest",
)  # fmt: skip
_PER_STEP, _PER_VALUE, _RESAMPLED = 3, 5, 2  # of the columns in a stage's history
_TOLERANCE_OF_DATA = 1e-12  # of a site's sum, where that must vouch for data whose hash differs
_ULPS = 2.0**-49  # the relative rounding of a few log factorials and of what cancelled them
_REPLAYED = 32  # steps of a scan, by which its states are told apart
_SLACK = 6  # how many more derived rows than today's a stage is taken to have had at most
_MOST_LAYOUTS = 30  # beyond which a stage that leads to no scan is taken to be as it is today
_MOST_STATES = 5  # whose every order is tried
_MARGIN = 0.02  # of unexplained variance, by which the best reading of a store must beat the next
_CLEARLY = 4.0  # times another's misfit; and, in squared sds, the shift that later data may give
_FAR = 20  # squared sds, a misfit that rules a reading out whatever it explains
_SAMPLE, _COMPARED = 2000, 32  # particles for a regression, and for a test of equality
_MOST_PRODUCTS = 8  # values whose products join that regression


# The file


def _decode(file: h5py.File) -> tuple[str, Record]:
    index, arrays = (file[f"foerster/{name}"][...] for name in ("index", "arrays"))

    def decode(tagged: dict[str, list[Any]]) -> object:
        if "objects" in tagged:
            return np.fromiter(tagged["objects"][0], object).reshape(tagged["objects"][1])
        if "array" not in tagged:
            return label_of(tagged)
        place, dtype, shape, checksum = tagged["array"]
        if isinstance(place, str):
            array = file[place][...].astype(dtype, copy=False).reshape(shape)
        else:
            array = np.frombuffer(arrays, dtype, math.prod(shape), place).reshape(shape).copy()
        verify(array, checksum)
        return array

    verify(index, file.attrs["foerster_checksum"].item())
    return json.loads(index.tobytes(), object_hook=decode)


def _fingerprint(flat: dict[str, str], outcomes: dict[str, np.ndarray]) -> Fingerprint:
    def part(*starts: str) -> dict[str, str]:
        return {key: x for key, x in flat.items() if key.startswith(starts)}

    points = np.frombuffer(base64.b64decode(flat["points"]), "<f8").reshape(today.POINTS, -1)
    return {
        "structure": part("site", "returned"),
        "digests": part("argument", "order"),
        "outcomes": {name: today.summarise(x.ravel()) for name, x in outcomes.items()},
        "points": points.copy(),
        "readings": {key: json.loads(x) for key, x in part("density", "formula").items()},
    }


def read(file: h5py.File) -> Record:
    """The record in today's form, but for what only the model can make sense of."""
    kind, saved = _decode(file)
    if flat := saved["fingerprint"]:
        group = file.get("observed_data", {})
        outcomes = {x: group[x][...] for x in group if flat.get(f"site {x!r}", "")[:3] == "obs"}
        saved["fingerprint"] = _fingerprint(flat, outcomes)
    if kind == "posterior":
        draws = {name: x.pop("draws") for name, x in saved["variables"].items()}
        return saved | {"kind": kind, "draws": draws, "chains": saved["states"]}
    options = {key: x for key, x in saved["options"].items() if key != "path"}
    method = {"name": saved["method"], "options": options, "parts": {}, "is_whole": True}
    return saved | {"kind": kind, "method": method, "first_rows": {}}


# The fingerprint


def made(stored: Fingerprint) -> bool:
    """Whether this is a fingerprint of format 1, which a file keeps until it meets its model."""
    return "digests" in stored


def _score(site: Site, at: Interpreter, x: Array | None = None, *, rounded: bool) -> dict[str, Any]:
    """A site's numbers. A `rounded` chance near 1 loses its last digits, as it did then."""

    def score(d: Any) -> dict[str, Any]:
        if x is None:
            outcome = observed(site, at)["value"]
            return {"value": outcome, **at.score(d, outcome, gaps=site.has_gaps)}
        limits = {f"limit {i}": as_array(limit) for i, limit in enumerate(d.support.limits())}
        return {"value": x, **at.score(d, x, inside=True), **limits}

    if site.role == "factor":
        return conditioned(site, at)
    record = score(d := at(site.dist))
    if rounded and isinstance(p := vars(d).get("p"), Array) and not d.support.event_ndim:
        with suppress(ValueError):  # unless there is one p for each outcome, it is no such chance
            high = np.broadcast_to(p > 0.5, record["log_density"].shape)
            hidden = score(d.map(lambda y: as_array(np.minimum(y, 1.0)) if y is p else y))
            record["log_density"] = where(high, hidden["log_density"], record["log_density"])
    return record


def _with_rounded_tails(formula: Node) -> Node:
    """The formula with each chance taken as 1 - (1 - chance), as where a model wrote 1 - ndtr."""
    rounded: dict[Node, Node] = {}
    for node in graph.order([formula], graph.is_known):
        if node.op in ("log", "log_ndtr", "softplus") and not node.known:
            sign = -1.0 if node.op == "softplus" else 1.0
            chance = Node("exp", (node * sign,), node.shape)
            rounded[node] = graph.apply("log", 1.0 - (1.0 - chance)) * sign
    return rewrite.substitute([formula], rounded)[0]


def _log_factorials(formula: Node) -> Node:
    """The total size of the log factorials in a formula. Their rounding once reached its value."""
    nodes = [x for x in graph.order([formula]) if x.op in ("gammaln", "log_rising") and x.size]
    sizes = [
        graph.sum_all(graph.apply("absolute", x)) * max(formula.size / x.size, 1) for x in nodes
    ]
    return graph.pack([graph.add_all(sizes)])


def _weighted(numbers: np.ndarray) -> np.ndarray:
    finite = np.nan_to_num(numbers, posinf=0, neginf=0).clip(-1e200, 1e200)
    return (finite * (1 + today.scattered(numbers.shape[-1]))).sum(-1)


def _changed(stored: Fingerprint, trace: Trace, data_moved: bool) -> list[str]:
    """The formulas whose sums are not the stored ones, however their chances were rounded."""
    latents, points = [x.name for x in trace.with_role("latent")], stored["points"]
    tolerance = _TOLERANCE_OF_DATA if data_moved else today.TOLERANCE
    keys = list(stored["readings"])
    for rounded in ("nothing", "p", "tails"):
        score = partial(_score, rounded=rounded == "p")
        formulas = Formulas(trace, latents, score, score)
        nodes = [formulas.nodes[key] for key in keys]
        formulas.nodes = dict(
            zip(keys, map(_with_rounded_tails, nodes) if rounded == "tails" else nodes)
        )
        found, factorials = (
            formulas.at(points),
            formulas.at(points, list(map(_log_factorials, nodes))),
        )
        excess = {}
        for key in keys:
            sums, size = np.array(stored["readings"][key])
            slack = tolerance * (1 + size) + _ULPS * _weighted(factorials[key])
            excess[key] = np.abs(_weighted(found[key]) - sums) - slack
        if keys := [key for key in keys if (excess[key] > 0).any()]:
            moves = formulas.errors(points, data_moved)
            keys = [x for x in keys if (excess[x] > today.allowance(_weighted(moves[x]))).any()]
        if not keys:
            break
    return keys


def _other_outcomes(stored: Fingerprint, trace: Trace) -> Iterator[str]:
    """A posterior's file holds its outcomes for ArviZ, so those are compared by value."""
    for name, summary in stored["outcomes"].items():
        site = trace.sites[name]
        if site.value is not None and site.value.node.known and not site.steps:
            rows = value(site.value.node).reshape(-1, math.prod(site.dist.event_shape))
            present = rows[~np.isnan(rows).any(1)].ravel()
            yield from today.other_data(f"site {name!r}", summary, present)


def differences(stored: Fingerprint, trace: Trace) -> list[str]:
    """How a trace differs from a fingerprint that holds a hash of each argument.

    A hash cannot tell rounding from a change. Where it differs, the sites' sums must decide.
    """
    latents = [site.name for site in trace.with_role("latent")]
    data = today.data_of(trace) | {"order of latents": np.array(latents)}
    faults, doubts = [], {}
    for key, digest in stored["digests"].items():
        for fault in today.other_data(key, {"digest": digest}, data[key]) if key in data else ():
            has_shape = digest.startswith(str(data[key].shape))
            if has_shape and today.has_fractions(today.as_numbers(data[key])):
                doubts[key] = fault
            else:
                faults.append(fault)
    if faults := faults + today.other_structure(stored["structure"], trace):
        return faults
    faults = [f"the {key} has changed" for key in _changed(stored, trace, bool(doubts))]
    if doubts:
        faults += _other_outcomes(stored, trace)
        outputs = reads(trace.items), list(Formulas(trace, latents).nodes.values())
        used, seen = ({x.attr.name for x in data_behind(graph.pack(y))} for y in outputs)
        unseen = {f"argument {name}" for name in used - seen}
        faults[:0] = [fault for key, fault in doubts.items() if faults or key in unseen]
    return faults


# A filter's values


def _unreadable(reason: str) -> ValueError:
    return ValueError(
        f"This file is from before format 2, which first named a filter's values, and {reason}. "
        "Pass the model spelt as it was when the file was saved, or fit afresh."
    )


def _summaries(log: np.ndarray, watched: list[Node]) -> dict[Node, np.ndarray]:
    """A stage's history, as an array (step, element, statistic) for each value."""
    values = log[:, _PER_STEP:].reshape(len(log), sum(x.size for x in watched), _PER_VALUE)
    return dict(zip(watched, np.split(values, np.cumsum([x.size for x in watched]), axis=1)))


def _misfit(first: np.ndarray, second: np.ndarray, is_same_law: bool = True) -> float:
    """How far apart two sets of means and sds are, in squared sds, summed over elements.

    Unless both are of one law, later data may have narrowed the first and shifted it a little.
    """
    (mean, sd), (other_mean, other_sd) = (np.moveaxis(x[..., :2], -1, 0) for x in (first, second))
    with np.errstate(all="ignore"):
        squares = np.nan_to_num((mean - other_mean) ** 2 / (sd**2 + other_sd**2))
        widening = np.nan_to_num(np.log(sd / other_sd))
        squares += widening**2 if is_same_law else widening.clip(0) ** 2 - _CLEARLY
    return float(squares.clip(0, _CLEARLY**4).mean(axis=0).sum())


def _not_clearly_worse(options: list[T], misfits: list[float]) -> list[T]:
    return [x for x, misfit in zip(options, misfits) if misfit <= _CLEARLY * min(misfits) + 1]


class _History:
    """The file's history, and whose columns it holds: `watched` lists them for each stage.

    Latents come first, in the order of the sites. The other states may have changed places since,
    so the filter runs again on the model's rows, and they go where their means and sds fit.
    """

    def __init__(self, particles: Particles, logs: list[np.ndarray]) -> None:
        self.particles, self.logs, program = particles, logs, particles.program
        self.last, self.from_fit = program.last_scan or 0, not len(logs[0])
        self.watched = [[x.node for x in stage.watched.values()] for stage in program.stages]
        widths = [_PER_STEP + _PER_VALUE * sum(x.size for x in some) for some in self.watched]
        if widths != [log.shape[1] for log in logs]:
            raise _unreadable("its history does not fit this model's steps")
        for index, (stage, some, log) in enumerate(zip(program.stages, self.watched, logs)):
            count = len(stage.watched.keys() - program.trace.sites.keys()) if stage.scan else 0
            if 1 < count <= _MOST_STATES and len(log) and len(again := self._replayed[index]):
                steps = 1 if self.from_fit else min(len(log), len(again))
                now = _summaries(again[-1:] if self.from_fit else again[:steps], some)
                orders = [[*some[:-count], *x] for x in itertools.permutations(some[-count:])]
                thens = [_summaries(log[:steps], order) for order in orders]
                misfits = [sum(_misfit(then[x], now[x]) for x in some) for then in thens]
                some[:] = _not_clearly_worse(orders, misfits)[0]

    @cached_property
    def _replayed(self) -> list[np.ndarray]:
        replay = self.particles.fork()
        replay.from_fit = True  # so that worn parameters do not stop it
        with suppress(ValueError):  # what has run before a failure will do
            for index, stage in enumerate(replay.program.stages[: self.last + 1]):
                is_cut = index == self.last and not self.from_fit
                replay.run(index, stage.data()[: _REPLAYED if is_cut else None])
        return [stage["rows"] for stage in replay.history()]

    @cached_property
    def _seen(self) -> dict[Node, np.ndarray]:
        """The mean and sd that a filter last saw each value have."""
        seen, program = dict[Node, np.ndarray](), self.particles.program
        for index, stage in enumerate(program.stages[: self.last + 1]):
            for state, start in stage.scan.starts.items() if stage.scan else ():
                has_moved = state in stage.updates and (self.from_fit or len(self.logs[index]))
                if not has_moved and start.known:
                    seen[state] = value(start).reshape(1, -1, 1) * [1, 0]
                elif not has_moved and start in seen:
                    seen[state] = seen[start]
            if len(self.logs[index]):
                seen |= _summaries(self.logs[index][-1:], self.watched[index])
            elif self.from_fit and len(again := self._replayed[index]):
                seen |= _summaries(again[-1:], [x.node for x in stage.watched.values()])
        return seen

    def misfit(self, values: Values) -> float:
        """How far these values lie from where they were last seen."""
        latest, total = [] if len(self.logs[self.last]) else self.watched[self.last], 0.0
        for node in filter(self._seen.__contains__, values):
            moments = np.stack([values[node].mean(1), values[node].std(1)], axis=1)
            total += _misfit(moments[None], self._seen[node], node in latest)
        return total

    def in_todays_order(self) -> list[Record]:
        history, stages = self.particles.history(), self.particles.program.stages
        for stage, found, log, order in zip(stages, history, self.logs, self.watched):
            summaries = _summaries(log, order)
            values = [
                summaries[x.node].reshape(len(log), x.size * _PER_VALUE)
                for x in stage.watched.values()
            ]
            found["rows"] = np.hstack([log[:, :_PER_STEP], *values])
        return history


class _Layout(NamedTuple):
    """A store part of the way through a model.

    `values` are in the order of their birth, each with its node (None if the graph derived it), its
    rows, and the stage after which those are free. `free` has each free row and that stage.
    """

    values: tuple[tuple[Node | None, tuple[int, ...], int], ...]
    free: tuple[tuple[int, int], ...]
    height: int

    def add(self, node: Node | None, size: int, end: int) -> _Layout:
        height = self.height + max(size - len(self.free), 0)
        rows = (*(row for row, _ in self.free[:size]), *range(self.height, height))
        values = (*self.values, (node, rows, end)) if size or node else self.values
        return _Layout(values, self.free[size:], height)

    def after(self, index: int) -> _Layout:
        freed = tuple((row, end) for _, rows, end in self.values if end == index for row in rows)
        values = tuple(x for x in self.values if x[0] or x[2] > index)
        return _Layout(values, self.free + freed, self.height)


class _Store:
    """The unnamed rows of a saved stream, and the search for the model's values among them.

    Those releases gave out rows stage by stage, freed ones first. A stage's latents came first, in
    the order of the sites. Before a scan there followed some number of derived values, its states,
    and more derived values. Each choice of those numbers is one reading of the store. The file
    rules out nearly all, and the best of the rest is that whose values explain the other rows.
    """

    def __init__(self, store: np.ndarray, history: _History) -> None:
        self.store, self.history, self.last = store, history, history.last
        self.program = program = history.particles.program
        self.stages, self.carried = program.stages, list(program.series.carried.values())
        self.used = np.setdiff1d(np.flatnonzero(store.any(axis=1)), range(len(_LINEAGE)))
        self.kin = store[:, 1:] == store[:, :-1]  # resampling leaves copies side by side
        flags = [log[:, _RESAMPLED].any() for log in history.logs]
        self.resampled = np.flatnonzero(flags).max(initial=-1)  # the last stage to have done so
        self.starts = {x: y for scan in program.series.scans for x, y in scan.starts.items()}
        self.written, self.ends, self.readers = (dict[Node, int]() for _ in range(3))
        for index, stage in enumerate(self.stages):
            self.written |= dict.fromkeys([*stage.made, *stage.updates], index)
            self.ends |= dict.fromkeys(
                [*stage.inputs, *stage.updates, *self._latents(stage)], index
            )
            if stage.scan:
                self.readers |= dict.fromkeys(graph.order(stage.inputs, graph.is_known), index)
        kept = [*program.carried.values(), *(x.node for x in program.held.values())]
        self.ends |= dict.fromkeys(kept, len(self.stages))
        self.updated = {x for stage in self.stages for x in stage.updates}
        self.has_moved = history.from_fit or len(history.logs[self.last]) > 0
        if not self.has_moved:  # the last scan's states are still as the stage before made them
            self.written |= dict.fromkeys(
                self.starts.keys() & self.stages[self.last].updates, self.last - 1
            )
        self.continuous = {
            x.result.node
            for x in program.trace.with_role("latent")
            if not (x.dist.support.discrete or x.dist.support.event_ndim)
        }
        self.height, self.anchors = len(store), self._anchors()
        if self.carried and not program.carried:
            # Long after its last scan a filter keeps no latents, and so it kept only what they
            # gave. Their first rows may linger, and the lineage says which particle has which.
            self.store = np.vstack([store, store[:, store[3].astype(np.intp)]])
        self._tapes: dict[tuple[Node, ...], Tape] = {}

    def _latents(self, stage: Stage) -> list[Node]:
        sites = self.program.trace.sites
        return [x.node for name, x in stage.watched.items() if not stage.scan or name in sites]

    def _anchors(self) -> dict[Node, np.ndarray]:
        """For each element that the last step wrote, which rows have the mean and sd it gave."""
        log, weights = self.history.logs[self.last][-1:], self.store[1] / self.store[1].sum()
        with np.errstate(all="ignore"):
            rows = np.where(weights > 0, self.store, 0.0)
            means = rows @ weights
            found = np.stack([means, np.sqrt((rows - means[:, None]) ** 2 @ weights)], axis=1)
            return {
                x: ~(np.abs(found - stated).sum(2) > 1e-7 * np.abs(stated).sum(2))
                for x, summaries in _summaries(log, self.history.watched[self.last]).items()
                for stated in summaries[:, :, None, :2]
            }

    def _place(self, layout: _Layout, nodes: list[Node]) -> list[_Layout]:
        layouts = [layout]
        for node in nodes:
            # An earlier scan read a value itself, or else it died once that scan had begun.
            end, reader = self.ends[node], self.readers.get(node, -1)
            is_unsure = end <= reader < self.last and node not in self.updated
            ends = (reader, reader - 1) if is_unsure and len(layouts) <= 2**_SLACK else (end,)
            layouts = [one.add(node, node.size, end) for one in layouts for end in ends]
            layouts = [x for x in layouts if x.height <= self.height]
            if node in self.anchors:
                places = np.arange(node.size)
                layouts = [x for x in layouts if self.anchors[node][places, x.values[-1][1]].all()]
        return layouts

    def _derived(
        self, index: int, named: list[Node], is_crowded: bool
    ) -> Iterator[tuple[Sizes, Sizes]]:
        """The sizes and ends that derived values may have had, before the states and after them."""
        following, end = self.stages[index + 1], index + 1
        derived = [x for x in self.stages[index].outputs if x not in named]
        most = sum(x.size for x in derived) + _SLACK
        lasting = [x for x in derived if self.ends.get(x, end) > end]
        early, late = (
            [(x.size, self.ends[x]) for x in lasting if (x in following.inputs) is is_read]
            for is_read in (True, False)
        )
        if end == self.last:
            unread = sum(x.size for x in derived if x not in following.inputs)
            more = {*range(_SLACK), *range(max(unread - _SLACK, 0), unread + _SLACK)}
            counts = itertools.product(range(self.height), sorted(more))
            yield from (([(n, end)], [(k, end)]) for n, k in counts)
            return
        if is_crowded and not following.scan:  # as in a long plain loop, whose turns are alike
            yield [(x.size, self.ends[x]) for x in derived], []
            return
        for count in range(most + 1 if following.scan else most - _SLACK + 1):
            for cut in range(count + 1) if early else ():
                yield [(cut, end), *early, (count - cut, end)], late
            yield from (([(count, end)], some) for some in (late, []))

    def _orders(self, states: list[Node], index: int) -> list[tuple[list[Node], bool]]:
        """The orders of a scan's states that fit its history, and whether each is the usual one."""
        watched = self.history.watched[index] if len(self.history.logs[index]) else []
        known = [x for x in watched if x in states and x not in self._latents(self.stages[index])]
        places = iter(known)
        usual = tuple(next(places) if x in known else x for x in states)
        every = (
            itertools.permutations(usual) if len(usual) <= _MOST_STATES else (usual, usual[::-1])
        )
        return [(list(x), x == usual) for x in every if [y for y in x if y in known] == known]

    def _grown(
        self, layout: _Layout, index: int, is_crowded: bool
    ) -> Iterator[tuple[_Layout, bool]]:
        """Each layout that a stage may have left, and whether its states are in the usual order."""
        stage, scan = self.stages[index], self.stages[index + 1].scan
        if stage.scan:
            keys = [x for x in stage.updates if x not in self.starts]
            yield from ((x, True) for x in self._place(layout, keys))
            return
        latents = self._latents(stage)
        states = [x for x in scan.starts if x in self.updated] if scan else []
        orders, firsts = self._orders(states, index + 1), self._place(layout, latents)
        for early, late in self._derived(index, [*latents, *states], is_crowded):
            for first, (order, is_usual) in itertools.product(firsts, orders):
                for one in self._place(_with_derived(first, early), order):
                    yield _with_derived(one, late), is_usual

    def _is_possible(self, layout: _Layout) -> bool:
        """Whether the store's empty rows and its runs of copies are as this layout has them."""
        if self.used.max(initial=0) >= layout.height:
            return False
        static = sorted(
            (self.written[x], row, x in self.continuous)
            for x, rows, end in layout.values
            if x is not None and self.written[x] < self.last <= end
            for row in rows
        )
        if self.history.from_fit:  # only live rows were ever written
            is_empty = any(row not in self.used for _, row, is_drawn in static if is_drawn)
            return not is_empty and not any(row in self.used for row, _ in layout.free)
        kin = np.ones(self.kin.shape[1], bool)  # the neighbours that share every earlier value
        for written, rows in itertools.groupby(static, lambda x: x[0]):
            earlier = kin.copy()
            for _, row, is_drawn in rows:
                is_stale = written < self.resampled and not self.kin[row].any()
                if is_stale or (is_drawn and (self.kin[row] & ~earlier).any()):
                    return False
                kin &= self.kin[row]
        runs = {self.kin[x].tobytes() for _, x, _ in static if 0.1 < self.kin[x].mean() < 1}
        return not any(k < self.resampled and self.kin[x].tobytes() in runs for x, k in layout.free)

    def _readings(self) -> Iterator[tuple[Places, Places, bool]]:
        """The rows of the live values and of the dead ones, and whether the order is usual."""
        layouts = {_Layout((), (), len(_LINEAGE)): True}
        for index in range(self.last + 1):
            layouts = {
                one.after(index) if index < self.last else one: was_usual and is_usual
                for layout, was_usual in layouts.items()
                for one, is_usual in self._grown(layout, index, len(layouts) > _MOST_LAYOUTS)
                if one.height <= self.height
            }
        # A state that never changes lay anywhere among the derived values.
        fixed = [x for x in self.carried if x in self.starts and x not in self.updated]
        for layout in filter(self._is_possible, layouts):
            live = {x: rows for x, rows, end in layout.values if x and end >= self.last}
            dead = {x: rows for x, rows, end in layout.values if x and end < self.last}
            free = {row for row, _ in layout.free}
            for x in filter(dead.__contains__, self.carried):
                if self.written[x] == 0 and free.issuperset(dead[x]):
                    live[x] = tuple(row + self.height for row in dead[x])
            spare = tuple(row for x, rows, _ in layout.values if x is None for row in rows)
            spans = [[spare[k : k + x.size] for k in range(len(spare) - x.size + 1)] for x in fixed]
            for chosen in itertools.product(*spans):
                if len(set(itertools.chain(*chosen))) == sum(x.size for x in fixed):
                    yield live | dict(zip(fixed, chosen)), dead, layouts[layout]

    def _compute(self, nodes: list[Node], places: Places, count: int | None = None) -> np.ndarray:
        """The rows that these nodes have for the first particles, given the values in `places`."""
        if (key := (*nodes, *places)) not in self._tapes:
            row = graph.placeholder((sum(x.size for x in places),))
            given = dict(zip(places, graph.split(row, [x.shape for x in places])))
            self._tapes[key] = lower(row, graph.pack(rewrite.substitute(nodes, given)))
        return self._tapes[key].map(self.store[list(itertools.chain(*places.values())), :count].T).T

    def _has_start(self, state: Node, live: Places, dead: Places) -> bool:
        """Whether a state's values are among those that it started with, which may linger."""
        (start,) = rewrite.substitute([self.starts[state]], dict(self.program.series.last_states))
        given = {x: rows for x, rows in (dead | live).items() if x is not state}
        given = {x: given[x] for x in given if x in live or not self.history.from_fit}
        with suppress(ValueError, TypeError):  # the start may need what the store lacks
            starts = self._compute(
                [start], {x: given[x] for x in graph.order([start]) if x in given}
            )
            found = self.store[live[state][0], :_COMPARED]
            return bool(np.isclose(found[:, None], starts[0], 1e-9, 0).any(1).all())
        return False

    def _unexplained(self, live: Places) -> float:
        """The shares of the other rows' variance that this reading leaves unexplained, summed.

        A derived row is a smooth function of static values, and often one that today's graph has.
        """
        sample = self.store[:, :: -(-self.store.shape[1] // _SAMPLE)]
        others = np.setdiff1d(self.used, list(itertools.chain(*live.values())))
        if not len(others := others[~self.kin[others].all(axis=1)]):
            return 0.0
        nodes = graph.order(self.stages[self.last].live, graph.is_known)
        nodes = [x for x in nodes if not x.known and x.op != "input"]
        known = self._compute(nodes, {x: live[x] for x in self.carried}, _COMPARED)
        weights = today.scattered(known.shape[1])
        sums = self.store[others, :_COMPARED] @ weights
        is_known = np.isclose(sums[:, None], known @ weights, 1e-9, 0).any(1)
        static = sample[
            [r for x, rows in live.items() if self.written[x] < self.last for r in rows]
        ]
        best = np.ones(len(others))
        is_telling = 4 * len(static) < sample.shape[1] and not is_known.all()
        for scale in (_standardised, _ranks) if is_telling else ():
            x, y = scale(static), scale(sample[others]).T
            products = itertools.combinations_with_replacement(x[:_MOST_PRODUCTS], 2)
            terms = np.stack([np.ones(len(y)), *x, *(a * b for a, b in products)], axis=1)
            best = np.fmin(best, (y - terms @ np.linalg.lstsq(terms, y)[0]).var(axis=0))
        return float(np.where(is_known, 0.0, best + 2 * _MARGIN).sum())

    def _is_reproduced(self, values: Values) -> bool:
        """Whether today's model makes this very store from these values, row for row.

        It settles only what the file leaves open, as between two latents of one law.
        """
        program, live = self.program, self.stages[self.last].live
        places = {x: tuple(program.places[x]) for x in self.carried}
        if program.height != self.height:
            return False
        if not all(np.array_equal(self.store[list(places[x])], values[x]) for x in places):
            return False
        stored = self.store[program.rows_of(live), :_COMPARED]
        return np.allclose(self._compute(live, places, _COMPARED), stored, 1e-9, 0, equal_nan=True)

    def values(self) -> Values:
        """The rows of each value that the stream goes on from."""
        wanted = [*self.carried, *(self._latents(self.stages[self.last]) if self.has_moved else ())]
        found: dict[bytes, tuple[Values, Places, Places]] = {}
        usual = set()
        for live, dead, is_usual in self._readings():
            if live.keys() >= set(wanted):
                values = {x: self.store[list(rows)] for x, rows in live.items()}
                key = b"".join(values[x][:, :_SAMPLE].tobytes() for x in wanted)
                found.setdefault(key, (values, live, dead))
                usual |= {key} if is_usual else set()
        if len(best := list(found)) > 1:
            unmoved = [
                x
                for x in self.carried
                if x in self.starts and not (x in self.updated and self.has_moved)
            ]
            misfits = {key: self.history.misfit(found[key][0]) for key in found}
            scores = {
                key: self._unexplained(live) - sum(self._has_start(x, live, dead) for x in unmoved)
                for key, (_, live, dead) in found.items()
            }
            best = [key for key in best if misfits[key] <= _CLEARLY * min(misfits.values()) + _FAR]
            best = [
                key for key in best if scores[key] < min(map(scores.__getitem__, best)) + _MARGIN
            ]
            best = _not_clearly_worse(best, [misfits[key] for key in best])
            best = [key for key in best if key in usual] or best
        if len(best) > 1:
            best = [key for key in best if self._is_reproduced(found[key][0])] or best
        if len(best) != 1:
            count = f"{len(best)} readings" if best else "no reading"
            raise _unreadable(f"{count} of its rows would give all that the last scan needs")
        return found[best[0]][0]


def _with_derived(layout: _Layout, sizes: Sizes) -> _Layout:
    return reduce(lambda one, x: one.add(None, *x), sizes, layout)


def _standardised(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows).clip(-1e100, 1e100)
    return (rows - rows.mean(1, keepdims=True)) / (rows.std(1, keepdims=True) + 1e-300)


def _ranks(rows: np.ndarray) -> np.ndarray:
    ranks = [np.sort(row).searchsorted(row) for row in rows]
    return _standardised(np.array(ranks, float).reshape(rows.shape))


def _recent(series: Series, recent: np.ndarray | None) -> Rows | None:
    """The last rows by column. The file has them sorted by name, with codes in place of labels."""
    if recent is None or not len(recent):
        return None
    scan, columns = series.scans[-1], series.trace.model.columns
    names = [x for row in used_rows(scan, step_reads(scan)) for x in sources(scan.rows[row])]
    example = {name: columns[name] for name in names if name in columns}
    next_steps = NextSteps(series, example, whole=False)
    shapes = {name: columns[name].shape[1:] for name, _ in next_steps.columns}
    widths = [math.prod(shapes[name]) for name, _ in next_steps.columns]
    if sum(widths) != recent.shape[1]:
        raise _unreadable("its last rows do not fit the columns that this model reads")
    parts, rows = list(zip(next_steps.columns, np.split(recent, np.cumsum(widths), axis=1))), {}
    for name, shape in shapes.items():
        codings = [codes for (column, codes), _ in parts if column == name]
        numbers = np.stack([x.ravel() for (column, _), x in parts if column == name], axis=1)
        if None in codings:
            rows[name] = numbers[:, codings.index(None)].reshape(-1, *shape)
            continue
        # The codings of one column lay in the graph's order, so try each order of them.
        for order in itertools.permutations(filter(None, codings)):
            labels = {tuple(codes[x] for codes in order): x for x in order[0]}
            if labels.keys() >= set(found := list(map(tuple, numbers.tolist()))):
                rows[name] = np.fromiter(map(labels.get, found), object).reshape(-1, *shape)
                break
    return rows


def _totals(state: Record) -> dict[str, float]:
    """The running totals. Variance was added only on resampling, and just the ESS shows a loss."""
    totals, lineage = dict(zip(_TOTALS, state["totals"])), dict(zip(_LINEAGE, state["store"]))
    crowding = concentration(lineage["older"], lineage["weight"])
    totals["variance"] += variance_since(totals["base"], crowding)
    totals["base"] = crowding
    ess = np.concatenate([log[:, 0] for log in state["logs"]])
    if len(ticks := np.flatnonzero(ess < FEW) + totals["tick"] - len(ess)):
        totals |= {"losses": 1, "first_loss": ticks[0], "last_loss": ticks[-1]}
        totals["recovering"] = CALM_STRETCHES
    return totals


def _filter_state(state: Record, particles: Particles) -> Record:
    program, store, history = particles.program, state["store"], _History(particles, state["logs"])
    values = {node: rows.T for node, rows in _Store(store, history).values().items()}
    return particles.named(values, history.in_todays_order()[: history.last + 1]) | {
        "lineage": dict(zip(_LINEAGE, store)),
        "totals": _totals(state),
        "from_fit": state["from_fit"],
        "recent": _recent(program.series, state["recent"]),
    }


def _batch_state(state: Record) -> Record:
    """The state of a stream under SMC by name."""
    table, draws, variables = state["table"], {}, {}
    for name, (start, shape, axes, role) in state["layout"].items():
        draws[name] = table[..., start : start + math.prod(shape)].reshape(*table.shape[:2], *shape)
        variables[name] = {"axes": axes, "role": role}
    values = {n: np.ma.array(x, mask=y) if y.any() else x for n, (x, y) in state["values"].items()}
    return state | {"values": values, "draws": draws, "variables": variables}


def stream_state(saved: Record, method: Any, trace: Trace) -> Record:
    """A stream's state by name, given the trace of the rows that it began on."""
    if "store" not in saved["state"]:
        return _batch_state(saved["state"])
    return _filter_state(saved["state"], Particles(trace, method, saved["seed"]))


def filter_record(saved: Record, trace: Trace, method: Any) -> Record:
    """The record of a filter's posterior, with what a forecast starts from by name."""
    record, particles = saved["record"], Particles(trace, method, saved["seed"])
    program, left, values = particles.program, list(record["carried"].T), {}
    if not (left and program.carried):
        return record | {"carried": {}, "recent": None}
    held = {x.node: name for name, x in program.held.items() if name in saved["draws"]}
    for node in filter(held.__contains__, program.carried.values()):  # the draws have it by name
        values[node] = saved["draws"][held[node]].reshape(method.particles, node.size).T
        for column in values[node]:
            same = [k for k, x in enumerate(left) if np.array_equal(x, column)]
            left = [x for k, x in enumerate(left) if k not in same[:1]]
    history = _History(particles, [stage["rows"] for stage in record["filtered"]])
    states = [x for x in program.carried.values() if x not in values]
    if len(left) != sum(x.size for x in states):
        raise _unreadable("it carries other values from step to step than this model does")
    known = [x for some in history.watched for x in some if x in states]
    places = iter(known)
    orders = [tuple(next(places) if x in known else x for x in states)]
    if not len(history.logs[history.last]) and len(states) <= _MOST_STATES:
        orders = list(itertools.permutations(orders[0]))
    rows = np.array(left).reshape(len(left), method.particles)
    readings = [dict(zip(x, np.split(rows, np.cumsum([y.size for y in x])))) for x in orders]
    misfits = list(map(history.misfit, readings)) if len(readings) > 1 else [0.0]
    values |= _not_clearly_worse(readings, misfits)[0]
    carried = {name: values[node].T for name, node in program.carried.items()}
    return record | {"carried": carried, "recent": _recent(program.series, record.get("recent"))}
