"""Leave-one-out cross-validation, and comparing models by it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from foerster.posterior.fit import Fit
from foerster.posterior.pointwise import Pointwise
from foerster.posterior.psis import psis_loo
from foerster.posterior.verdict import InferenceWarning

if TYPE_CHECKING:
    import pandas as pd


def _standard_error(terms: np.ndarray, ddof: int = 0) -> float:
    """The standard error of their sum. As in ArviZ, `ddof` is 1 for an elpd and 0 otherwise."""
    return math.sqrt(len(terms) * np.var(terms, ddof=ddof)) if len(terms) > ddof else math.nan


@dataclass(frozen=True, eq=False)
class Loo:
    """PSIS-LOO (Vehtari, Gelman and Gabry 2017).

    `elpd` is the expected log predictive density, the sum of `pointwise`, and `se` its standard
    error. `p_loo` is the effective number of parameters. An observation's term is reliable when its
    `pareto_k` is at most `good_k`. `sites` gives each site's slice of these arrays.
    """

    elpd: float
    se: float
    p_loo: float
    pareto_k: np.ndarray
    pointwise: np.ndarray
    good_k: float
    sites: dict[str, slice]
    outcomes: dict[str, np.ndarray]

    @property
    def unreliable(self) -> int:
        """How many observations have a high or undefined Pareto k."""
        return int((~(self.pareto_k <= self.good_k)).sum())

    def __repr__(self) -> str:
        return (
            f"elpd {self.elpd:.1f} ± {self.se:.1f}, p_loo {self.p_loo:.1f}; Pareto k is above "
            f"{self.good_k:.2g} or undefined for {self.unreliable} of {len(self.pareto_k)} "
            "observations"
        )


def loo(post: Fit, sites: Iterable[str] | str | None = None, warn: bool = True) -> Loo:
    """PSIS-LOO of these sites, from a chunk of observations at a time, to bound its memory."""
    terms, efficiency = Pointwise(post, sites), post.efficiency()
    found = [psis_loo(chunk.reshape(-1, *terms.size), efficiency) for chunk in terms.chunks()]
    if not found:
        raise ValueError("LOO needs at least one observation that is not masked.")
    left_out, fitted, pareto_k = map(np.concatenate, zip(*found))
    ends = np.cumsum([0, *(present.sum() for present in terms.present.values())]).tolist()
    result = Loo(
        float(left_out.sum()), _standard_error(left_out, 1), float((fitted - left_out).sum()),
        pareto_k, left_out, min(1 - 1 / math.log10(max(len(terms.draws), 11)), 0.7),
        dict(zip(terms.terms, map(slice, ends, ends[1:]))), terms.outcomes,
    )  # fmt: skip
    if warn and result.unreliable:
        advice = "The estimate is unreliable there: look at those rows, or refit without each."
        warnings.warn(f"LOO: {result!r}. {advice}", InferenceWarning, stacklevel=3)
    return result


def _in_order(one: Loo, sites: Iterable[str]) -> Loo:
    """The same terms with the sites in this order, if they are its own."""
    if set(sites) != set(one.sites):
        return one
    return replace(
        one,
        pointwise=np.concatenate([one.pointwise[one.sites[name]] for name in sites]),
        outcomes={name: one.outcomes[name] for name in sites if name in one.outcomes},
    )


def _require_same_observations(first: str, a: Loo, second: str, b: Loo) -> None:
    problem = f"{first!r} and {second!r} were fitted to different observations"
    if len(a.pointwise) != len(b.pointwise):
        raise ValueError(f"{problem}: {len(a.pointwise)} of them against {len(b.pointwise)}.")
    if len(a.outcomes) == len(a.sites) and len(b.outcomes) == len(b.sites):
        x, y = (np.concatenate([x.ravel() for x in one.outcomes.values()]) for one in (a, b))
        if x.shape != y.shape:
            raise ValueError(f"{problem}: {x.size} numbers against {y.size}.")
        if (differ := np.flatnonzero(~np.isclose(x, y, rtol=1e-6, atol=0))).size:
            raise ValueError(
                f"{problem}: number {differ[0]} is {x[differ[0]]} against {y[differ[0]]}."
            )


def compare(posteriors: Mapping[str, Fit | Loo]) -> pd.DataFrame:
    """Models ranked by PSIS-LOO, from their posteriors or their `loo()` results.

    `elpd_diff` is each model's shortfall from the best, and `diff_se` its standard error, from the
    paired pointwise terms. `high_k` counts the observations whose terms are unreliable.
    """
    from foerster.posterior.tables import Comparison

    given = list(posteriors.values()) if isinstance(posteriors, Mapping) else []
    if not given or not all(isinstance(x, (Loo, Fit)) for x in given):
        raise TypeError("fo.compare takes a dictionary from names to posteriors.")
    found = {
        name: x if isinstance(x, Loo) else loo(x, warn=False) for name, x in posteriors.items()
    }
    ranked = sorted(found, key=lambda name: -found[name].elpd)
    found = {name: _in_order(one, found[ranked[0]].sites) for name, one in found.items()}
    best, rows = found[ranked[0]], []
    for place, name in enumerate(ranked):
        one = found[name]
        for better in ranked[:place]:
            _require_same_observations(better, found[better], name, one)
        gap = one.pointwise - best.pointwise
        rows.append((one.elpd, one.se, one.p_loo, gap.sum(), _standard_error(gap), one.unreliable))
    columns = ["elpd", "se", "p_loo", "elpd_diff", "diff_se", "high_k"]
    return Comparison(rows, index=ranked, columns=columns)
