"""A model as a path sees it: formulas in its prior and likelihood, run on many θ at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from foerster.engine import graph
from foerster.engine.array.context import tracing
from foerster.engine.array.traced import Array, as_array
from foerster.engine.compile.tape import lower, total
from foerster.engine.graph import Node, rewrite
from foerster.engine.graph.gradient import gradient
from foerster.engine.native.memory import padded
from foerster.engine.vm.machine import Machine, Tape
from foerster.inference.workers import Workers
from foerster.model.joint import LIKELIHOOD, Joint
from foerster.model.trace import Trace, as_model, site_name
from foerster.posterior.fit import fitted_latents
from foerster.posterior.posterior import Posterior

# Where a path stands: a number or a tuple of them, in a form that each path chooses for itself.
Position = Any
Formula = Callable[["Point", Position], Array]


def _total(arrays: list[Node]) -> Array:
    varying, constant = total(arrays)
    return Array(varying + constant)


class Point:
    """One θ, while a formula is traced. `at["name"]` is a latent or a returned value.

    Densities are logs, with all their constants, and those of θ include the Jacobian.
    """

    def __init__(self, trace: Trace, theta: Node | None = None) -> None:
        self.joint = Joint(trace, theta)
        self._others: dict[object, Point] = {}

    def __getitem__(self, name: str | tuple[object, ...]) -> Array:
        return self.joint.values[site_name(name)]

    @property
    def theta(self) -> Array:
        """The unconstrained vector."""
        return Array(self.joint.theta)

    @cached_property
    def prior(self) -> Array:
        """The prior density of θ."""
        return _total(self.joint.prior)

    @cached_property
    def likelihood(self) -> Array:
        """The sum over all outcomes and factors."""
        return _total(self.joint.likelihood)

    @cached_property
    def start(self) -> Array:
        """The density of the first particles: the prior, with each `proposal` in its place."""
        return _total(self.joint.proposal)

    @cached_property
    def rows(self) -> Array:
        """The likelihood by row: the first axis of each outcome and factor, end to end."""
        pieces = []
        for site, record in self.joint.records.items():
            if site.role in LIKELIHOOD and record["log_density"].size:
                terms, guard = record["log_density"], record.get("guard", graph.ZERO)
                terms += guard if guard.shape == terms.shape else graph.sum_all(guard)
                count = (*terms.shape, 1)[0]
                by_row = graph.reshape(terms, (count, terms.size // count))
                pieces.append(graph.reduce("sum", by_row, 1))
        return Array(graph.pack(pieces))

    def under(self, model: object) -> Point:
        """The same θ in another model, which must have the same latents."""
        if model not in self._others:
            trace = model if isinstance(model, Trace) else as_model(model).trace()
            theirs, ours = _latents(trace), _latents(self.joint.trace)
            if theirs != ours:
                odd = [x for x in (*theirs, *ours) if x not in theirs or x not in ours] or ours
                raise ValueError(
                    f"The models differ in the latent {odd[0][0]!r}. They need the same latents in "
                    "the same order, with the same shapes and groups. To add a group, fit afresh."
                )
            self._others[model] = Point(trace, self.joint.theta)
        return self._others[model]


def _latents(trace: Trace) -> list[tuple[object, ...]]:
    return [
        (site.name, site.shape, [None if g is None else list(g.levels) for g in site.axes])
        for site in trace.with_role("latent")
    ]


class Density(NamedTuple):
    """A tape whose last output is a log density. It reads θ and, at its end, `numbers`.

    Padding lies between them, so that a kernel may write θ in whole vectors.
    """

    tape: Tape
    numbers: list[float]

    def load(self, machine: Machine) -> Machine:
        machine.input[self.tape.input_size - len(self.numbers) :] = self.numbers
        return machine


class Target:
    """The model that a path leads to. `at` is its `Point`, and θ has `dimension` coordinates."""

    def __init__(self, model: object) -> None:
        self.at = Point(model if isinstance(model, Trace) else as_model(model).trace())
        self.dimension = self.at.joint.dimension
        self.workers = Workers(1)
        self._graphs: dict[Any, tuple[Node, Node, Node]] = {}
        self._tapes: dict[Any, Tape] = {}

    def __reduce__(self) -> tuple[type[Target], tuple[object]]:
        """A worker traces the model for itself."""
        return Target, (self.at.joint.trace.model,)

    def evaluate(self, formula: Formula, thetas: np.ndarray, position: Position = ()) -> np.ndarray:
        """`formula(at, position)`, a log density, at each row of `thetas`. NaN becomes -inf.

        The formula is NumPy on a `Point`. It is traced once, so pass the same function or method
        each time.
        """
        found = self.run(formula, thetas, position)[:, 0]
        return np.where(found < np.inf, found, -np.inf)

    def run(
        self,
        formula: Formula,
        thetas: np.ndarray,
        position: Position = (),
        with_gradient: bool = False,
    ) -> np.ndarray:
        """For each row of `thetas`, the formula's gradient if asked for, and last its value."""
        density = self.density(formula, position, with_gradient)
        found = np.empty((len(thetas), density.tape.output_size))

        def work(machine: Machine, rows: slice) -> None:
            found[rows] = density.load(machine).map(thetas[rows])

        self.workers.spread(density.tape, len(thetas), work)
        return found

    def has_gradient(self, formula: Formula, position: Position = ()) -> bool:
        """Whether the formula has one. That of a block may not."""
        try:
            self.density(formula, position, with_gradient=True)
        except TypeError:
            return False
        return True

    def density(self, formula: Formula, position: Position, with_gradient: bool = False) -> Density:
        """The formula as a tape. The floats of a position are inputs, so they share one tape."""
        items = position if isinstance(position, tuple) else (position,)
        numbers = [float(x) for x in items if isinstance(x, float | np.floating)]
        fixed = tuple(... if isinstance(x, float | np.floating) else x for x in items)
        key = formula, fixed if isinstance(position, tuple) else fixed[0]
        if key not in self._graphs:
            n, room = self.dimension, padded(self.dimension)
            source = graph.placeholder((room + len(numbers),))
            theta, _, *inputs = graph.split(source, [(n,), (room - n,)] + [()] * len(numbers))
            traced = tuple(Array(inputs.pop(0)) if x is ... else x for x in fixed)
            with tracing():
                result = formula(self.at, traced if isinstance(position, tuple) else traced[0])
            self._graphs[key] = source, theta, graph.sum_all(as_array(result).node)
        if (key, with_gradient) not in self._tapes:
            source, theta, output = self._graphs[key]
            slopes = gradient(output, [self.at.joint.theta]) if with_gradient else []
            outputs = rewrite.substitute([*slopes, output], {self.at.joint.theta: theta})
            self._tapes[key, with_gradient] = lower(source, graph.pack(outputs))
        return Density(self._tapes[key, with_gradient], numbers)

    def draw(self, count: int, key: tuple[int, int]) -> np.ndarray:
        """`count` rows of θ from the density `at.start`."""
        return self.at.joint.draw_tape().map(np.empty((count, 0)), key)

    def thetas_of(self, post: Posterior, key: tuple[int, int]) -> np.ndarray:
        """A row of θ for each draw of a posterior. `key` spreads a discrete k up to k + 1."""
        row, latents = fitted_latents(post, self.at.joint.trace)
        tape = self.at.joint.inverse_tape(row, latents)
        return tape.map(post.table.reshape(-1, row.size), key)
