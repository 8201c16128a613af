"""A model's density over θ, the vector of all its latents in unconstrained coordinates."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.functions import broadcast_to
from foerster.engine.array.traced import Array, as_array
from foerster.engine.compile import sums
from foerster.engine.compile.tape import lower
from foerster.engine.graph import Node
from foerster.engine.graph.gradient import gradient
from foerster.engine.vm.machine import Tape
from foerster.model.trace import Site, Trace
from foerster.model.unfold import Unfolding, parts

LIKELIHOOD = ("observed", "factor")
ValueOf = Callable[[Site, Unfolding], Array | None]


def given_data(site: Site, at: Unfolding) -> dict[str, Any]:
    """The choice at an outcome or a factor whose density is not wanted."""
    return {} if site.role == "factor" else {"value": at(site.value)}


def _init(site: Site, at: Unfolding) -> Array | None:
    return None if site.init is None else at(site.init)


class Joint:
    """The prior, the likelihood and the natural values, as separate outputs of one graph on θ."""

    @graph.building()
    def __init__(self, trace: Trace, theta: Node | None = None) -> None:
        self.trace, self.latents = trace, list(trace.with_role("latent"))
        shapes = [
            site.steps + site.dist.support.free_shape(site.result.shape) for site in self.latents
        ]
        self.dimension = sum(map(math.prod, shapes))
        if not self.dimension:
            raise ValueError(
                f"The model {trace.model.name!r} has no latent to infer. Add one with fo.sample."
            )
        self.theta = theta or graph.placeholder((self.dimension,))
        self.free = dict(zip(self.latents, graph.split(self.theta, shapes)))
        self.unfolding = Unfolding(self._choose)
        self.records = self.unfolding.run(trace.items)

    def _choose(self, site: Site, at: Unfolding) -> dict[str, Any]:
        if site.role != "latent":
            return at.condition(site)
        d = at(site.dist)
        value, jacobian = d.support.constrain(at.this_step(self.free[site]))
        return {"value": value, "jacobian": jacobian, **at.score(d, value, inside=True)}

    @property
    def prior(self) -> list[Node]:
        """Arrays that sum to the log prior density of θ."""
        return parts(self.records, ("latent",), "log_density", "jacobian", "guard")

    @property
    def likelihood(self) -> list[Node]:
        """Arrays that sum to the log likelihood."""
        return parts(self.records, LIKELIHOOD, "log_density", "guard")

    @cached_property
    def values(self) -> dict[str, Array]:
        """The latents in natural coordinates, and then the returned values."""
        latents = {s.name: Array(self.records[s]["value"], "f", s.axes) for s in self.latents}
        return latents | {name: self.unfolding(x) for name, x in self.trace.returned.items()}

    def spans(self) -> list[slice]:
        """Where each latent lies in θ."""
        ends = list(itertools.accumulate(free.size for free in self.free.values()))
        return list(map(slice, [0, *ends], ends))

    def values_tape(self) -> Tape:
        nodes = [x.node for x in self.values.values()]
        return lower(
            self.theta, self.theta if nodes == [*self.free.values()] else graph.pack(nodes)
        )

    @graph.building()
    def density_tape(self, with_gradient: bool) -> Tape:
        """From θ to its gradient, if asked for, and last its log density up to a constant."""
        log_density, _ = sums.total(self.prior + self.likelihood)
        slopes = gradient(log_density, [self.theta]) if with_gradient else []
        return lower(self.theta, graph.pack([*slopes, log_density]))

    def theta_tape(self, value_of: ValueOf, source: Node) -> Tape:
        """From `source` to the θ at which each latent has the value that `value_of` gives it.

        Where that is None, the latent keeps its part of `self.theta`. A discrete k is spread at
        random up to k + 1.
        """

        def choose(site: Site, at: Unfolding) -> dict[str, Any]:
            if site.role != "latent":
                return given_data(site, at)
            support, shape = at(site.dist).support, site.result.shape
            if (chosen := value_of(site, at)) is None:
                free = at.this_step(self.free[site])
                return {"value": support.constrain(free)[0], "free": free}
            value = broadcast_to(as_array(chosen), shape)
            spread = value + at.random.uniform(shape) if support.discrete else value
            return {"value": value, "free": support.unconstrain(spread)}

        records = Unfolding(choose).run(self.trace.items)
        return lower(source, graph.pack(parts(records, ("latent",), "free")))

    def init_tape(self) -> Tape | None:
        """From a random θ to the same θ with each `init` put in its place."""
        if all(site.init is None for site in self.latents):
            return None
        return self.theta_tape(_init, self.theta)

    def prior_tape(self) -> Tape:
        """From a random θ to a draw of the prior. A latent that cannot be drawn keeps its place."""

        def value_of(site: Site, at: Unfolding) -> Array | None:
            d = at(site.proposal or site.dist)
            if site.init is None and d.proper:
                with contextlib.suppress(TypeError):  # it has no draw method
                    return d.draw(at.random, site.result.shape)
            return _init(site, at)

        return self.theta_tape(value_of, self.theta)

    def explain(self, thetas: np.ndarray, with_gradient: bool) -> str:
        """Why the density is finite at none of these points: the site that fails most often."""
        faults: list[tuple[float, str]] = []
        for site, record in self.records.items():
            terms = lower(self.theta, record["log_density"]).map(thetas)
            where = f"site {site.name!r}"
            d = self.unfolding(site.dist) if site.dist is not None and not site.steps else None
            for subject, x, support in d.requirements() if d else ():
                valid = lower(self.theta, support.contains(x).node).map(thetas)
                faults.append(
                    (1 - valid.all(1).mean(), f"a parameter is invalid at {where}: {subject}")
                )
            if "guard" in record:
                guards = lower(self.theta, record["guard"]).map(thetas)
                terms = terms + (guards if guards.shape == terms.shape else guards.sum(1)[:, None])
            if not terms.size:
                continue
            index = f" (index {np.argmin(np.isfinite(terms).sum(0))})" if terms.shape[1] > 1 else ""
            impossible = (
                "the data are impossible" if site.role == "observed" else "the density is zero"
            )
            faults += [
                ((terms == -np.inf).any(1).mean(), f"{impossible} at {where}{index}"),
                (
                    (~(terms < np.inf)).any(1).mean(),
                    f"a parameter is invalid, or the density is NaN or infinite, at {where}{index}",
                ),
            ]
            if with_gradient:
                (slope,) = gradient(graph.sum_all(record["log_density"]), [self.theta])
                broken = ~np.isfinite(lower(self.theta, slope).map(thetas)).all(1)
                share = (broken & np.isfinite(terms).all(1)).mean()
                faults.append((share, f"the gradient is not finite at {where}"))
        return max(faults, key=lambda fault: fault[0])[1]
