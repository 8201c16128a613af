"""The draws that every method returns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foerster.engine.array.traced import Array
from foerster.engine.graph import Shape
from foerster.model.trace import Trace, site_name
from foerster.posterior import diagnostics, display
from foerster.posterior.loo import Loo, loo
from foerster.posterior.pointwise import Pointwise
from foerster.posterior.verdict import Verdict, judge_chains

if TYPE_CHECKING:
    import pandas as pd


class Variable(NamedTuple):
    """Where a quantity stands among the table's columns.

    `role` is "latent", "discrete" (a discrete latent) or "returned". Each of `axes` is None, or the
    name of a set of groups and its labels.
    """

    start: int
    shape: Shape
    axes: tuple[tuple[str, list[Any]] | None, ...]
    role: str

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


def layout_of(values: dict[str, Array], trace: Trace) -> dict[str, Variable]:
    """The layout of a table whose rows are these arrays, end to end."""
    layout, start = {}, 0
    for name, x in values.items():
        site = trace.sites.get(name)
        role = (
            "returned" if site is None else "discrete" if site.dist.support.discrete else "latent"
        )
        groups = x.axes or (None,) * x.ndim
        axes = tuple(None if g is None else (g.name, g.levels) for g in groups)
        layout[name] = Variable(start, x.shape, axes, role)
        start += x.size
    return layout


def variables_of(post: Posterior) -> dict[str, dict[str, Any]]:
    """The "axes" and the "role" of each quantity, which with its draws make up a posterior."""
    return {name: {"axes": x.axes, "role": x.role} for name, x in post.layout.items()}


def tabulate(saved: dict[str, Any], trace: Trace | None) -> tuple[np.ndarray, dict[str, Variable]]:
    """The table and the layout of named "draws", in the order that a fit of `trace` would have."""
    draws, variables = saved["draws"], saved["variables"]
    order = variables if trace is None else [*trace.sites, *trace.returned]
    layout, start = {}, 0
    for name in filter(variables.__contains__, order):
        axes = tuple(axis and tuple(axis) for axis in variables[name]["axes"])
        layout[name] = Variable(start, draws[name].shape[2:], axes, variables[name]["role"])
        start = layout[name].columns.stop
    columns = [draws[name].reshape(*draws[name].shape[:2], -1) for name in layout]
    size = next(iter(saved["stats"].values())).shape if not columns else columns[0].shape[:2]
    return np.concatenate([np.empty((*size, 0)), *columns], 2), layout


class Posterior:
    """Equally weighted draws, in natural coordinates.

    `post[name]` is an array (chain, draw, *shape), and `post.stats` holds the sampler's statistics
    for each draw. `method` and `seed` reproduce the fit. `partial` marks a run stopped by Ctrl-C.
    """

    def __init__(
        self,
        table: np.ndarray,
        layout: dict[str, Variable],
        stats: dict[str, np.ndarray],
        method: Any,
        seed: int,
        trace: Trace | None,
        states: list[dict[str, np.ndarray]] | None = None,
        partial: bool = False,
    ) -> None:
        table.flags.writeable = False  # summaries and predictions must see the draws as drawn
        self.table, self.layout, self.stats = table, layout, stats
        self.method, self.seed, self.partial = method, seed, partial
        self.trace, self.states = trace, states or []
        self.chains, self.draws = table.shape[:2]
        self.fingerprint: dict[str, Any] | None = None  # of its model, if it came from a file

    @property
    def names(self) -> list[str]:
        """The latents, and then the returned values."""
        return list(self.layout)

    def keys(self) -> list[str]:
        """The names, so that `dict(post)` works."""
        return self.names

    def __iter__(self) -> Any:
        return iter(self.layout)

    def __contains__(self, name: Any) -> bool:
        try:
            return site_name(name) in self.layout or bool(self.select([name]))
        except KeyError:
            return False

    def __getitem__(self, name: Any) -> np.ndarray:
        name = site_name(name)
        if name in self.layout:
            variable = self.layout[name]
            return self.table[..., variable.columns].reshape(
                self.chains, self.draws, *variable.shape
            )
        family = [self[other] for other in self.layout if other.startswith(f"{name}[")]
        if family:  # the sites ("v", 0), ("v", 1), ... of a plain loop
            return np.stack(family, axis=2)
        return self.table[..., self.select([name])[name]]

    if not TYPE_CHECKING:  # which would otherwise accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"A posterior has no .{name}. Use post['name'] for an array (chain, draw, ...), "
                "post.summary() for means and intervals, or post.to_arviz() for ArviZ's groups."
            )

    def row_names(self, name: str) -> list[str]:
        """The names of a quantity's elements, such as `alpha[AITKIN]`."""
        _, shape, axes, _ = self.layout[name]
        labels = (range(n) if axis is None else axis[1] for n, axis in zip(shape, axes))
        return [site_name((name, *place)) for place in itertools.product(*labels)]

    def select(self, names: Any = None) -> dict[str, int]:
        """The table's column for each element of the named quantities, or each named element."""
        chosen: dict[str, int] = {}
        # ("v", 3) is one name, and ("a", "b") is two.
        one = isinstance(names, str) or (
            isinstance(names, tuple) and not all(isinstance(x, (str, tuple)) for x in names)
        )
        for name in self.layout if names is None else map(site_name, [names] if one else names):
            whole = [
                n
                for n in ([name] if name in self.layout else self.layout)
                if f"{n}[".startswith(f"{name}[")
            ]
            owners = whole or [n for n in self.layout if name.startswith(f"{n}[")]
            rows = {
                row: column
                for owner in owners
                for column, row in enumerate(self.row_names(owner), self.layout[owner].start)
            }
            if not whole and name not in rows:
                raise KeyError(f"The posterior has no {name!r}, only {', '.join(self.names[:20])}.")
            chosen.update(rows if whole else {name: rows[name]})
        return chosen

    def columns(self, names: Any = None) -> dict[str, np.ndarray]:
        """An array (chain, draw) for each element."""
        return {row: self.table[..., column] for row, column in self.select(names).items()}

    def statistics(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        """The summary's columns for any array (chain, draw, k) computed from these draws."""
        return diagnostics.summarise(draws)

    def efficiency(self) -> float:
        """The typical effective sample size, as a share of the draws."""
        ess = diagnostics.efficiency(self.table) if self.chains > 1 else np.empty(0)
        ess = ess[np.isfinite(ess)]
        return float(ess.mean()) / (self.chains * self.draws) if ess.size else 1.0

    def describe(self) -> str:
        """The run in a few words."""
        return (
            f"{type(self.method).__name__}, {self.chains} × {self.draws:,} draws, seed {self.seed}"
        )

    def summary(self, names: Iterable[str] | str | None = None) -> pd.DataFrame:
        """A row per element: mean, sd and quantiles, their Monte Carlo errors, ESS and R-hat."""
        chosen = self.select(names)
        draws = self.table if names is None else self.table[..., list(chosen.values())]
        return display.summary_table(self.statistics(draws), list(chosen))

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the draws can be trusted (`.ok`) and, if not, why and what to do next."""
        return judge_chains(self)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood, from a particle method."""
        raise TypeError("Markov chains give no evidence. Fit by fo.SMC() or fo.ParticleFilter().")

    @property
    def log_evidence_se(self) -> float:
        """The Monte Carlo standard error of `log_evidence`."""
        return self.log_evidence

    def fitted(self, use: str) -> Trace:
        """The trace of the fitted model."""
        if self.trace is None:
            raise ValueError(f"{use} needs the model. Pass it to fo.load(path, model).")
        return self.trace

    def loo(self, sites: Iterable[str] | str | None = None) -> Loo:
        """Leave-one-out cross-validation by PSIS, over all observed sites or the named ones."""
        return loo(self, sites)

    def log_likelihood(self, sites: Iterable[str] | str | None = None) -> dict[str, np.ndarray]:
        """Each observation's log density, as (chain, draw, *shape) by site. Masked ones have 0."""
        terms = Pointwise(self, sites)
        return {name: terms.of(name) for name in terms.terms}

    def predict(
        self, model: Any = None, *, rows: str | None = None, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Draws of every outcome, latent and returned value, each (chain, draw, *shape).

        `model` is the fitted function called on new rows, whose outcomes may be `None`; by default
        the fitted rows are replicated. Groups are matched by label, an unseen group gets a fresh
        effect from the fitted population, and summaries such as `x.mean()` stay as fitted.

        Where a row reads other rows or its own position, `rows` says how the new ones stand to the
        fitted ones: `"after"` them, the `"same"` rows with other values, or `"apart"`.
        """
        from foerster.posterior.predict import predict

        return predict(self, model, rows, seed)

    def to_arviz(self, log_likelihood: bool = True) -> Any:
        """An `xarray.DataTree` for ArviZ: draws, statistics, outcomes and their log likelihood."""
        from foerster.storage.arviz import to_tree

        return to_tree(self, log_likelihood)

    def save(self, path: Any, log_likelihood: bool = False) -> None:
        """Write a netCDF file for `fo.load` and ArviZ. A failed save leaves an old file alone."""
        from foerster.storage.save import save_posterior

        save_posterior(self, path, log_likelihood)

    def extend(
        self, draws: int, *, executor: Any = None, progress: bool | None = None
    ) -> Posterior:
        """A posterior with `draws` more draws per chain, exactly as if the run had gone on."""
        return self.method.extend(self, draws, executor, progress)

    def forecast(self, steps: int, *, seed: int | None = None, **rows: Any) -> Any:
        """Simulate the model's last scan `steps` rows onward. `rows` gives future predictors."""
        from foerster.posterior.forecast import forecast

        return forecast(self, steps, seed, rows)

    def derive(self, function: Any) -> Any:
        """`function(draw)` for each draw, which is a dictionary from names to values.

        Any Python will do, and it runs once per distinct draw. The result is (chain, draw, ...).
        """
        from foerster.posterior.derive import derive

        return derive(self, function)

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)
