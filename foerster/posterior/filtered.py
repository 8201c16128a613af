"""A filter's posterior, and its history of earlier steps."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster.posterior.particles import ParticlePosterior

if TYPE_CHECKING:
    import pandas as pd

STEP_COLUMNS = ("ess", "log_evidence_increment", "resampled")
_PER_VALUE = ("mean", "sd", "q5", "q50", "q95")


def history_table(stages: list[dict[str, Any]]) -> pd.DataFrame:
    """One table from each stage's "rows", whose values have "names" and may be "discrete"."""
    import pandas as pd

    names = list(dict.fromkeys(name for x in stages if x["is_step"] for name in x["names"]))
    places = {name: place for place, name in enumerate(names)}
    count = sum(len(x["rows"]) for x in stages if x["is_step"])
    values = np.full((count, len(names), len(_PER_VALUE)), np.nan)
    steps, start = np.zeros((count, len(STEP_COLUMNS))), 0
    for stage in stages if count else ():
        rows = stage["rows"]
        if not stage["is_step"]:  # it observes nothing, though a proposal there changes the weights
            steps[min(start, count - 1), 1] += rows[:, 1].sum()
            continue
        found = rows[:, len(STEP_COLUMNS) :].reshape(
            len(rows), len(stage["names"]), len(_PER_VALUE)
        )
        span = slice(start, start + len(rows))
        for k, (name, is_discrete) in enumerate(zip(stage["names"], stage["discrete"])):
            values[span, places[name]] = found[:, k]
            if is_discrete:
                values[span, places[name], 2:] = np.rint(found[:, k, 2:]) + 0.0
        steps[span] += rows[:, : len(STEP_COLUMNS)]
        start = span.stop
    columns = [(name, x) for name in names for x in _PER_VALUE] + [(x, "") for x in STEP_COLUMNS]
    table = pd.DataFrame(
        np.hstack([values.reshape(count, len(names) * len(_PER_VALUE)), steps]),
        pd.RangeIndex(count, name="step"),
        pd.MultiIndex.from_tuples(columns),
    )
    return table.astype({("resampled", ""): bool})


class FilterPosterior(ParticlePosterior):
    """The last step's latents and the returned values, given all the data."""

    @cached_property
    def history(self) -> pd.DataFrame:
        """A row per step, of what was known after that step's data and before any later data.

        `history["v"]` has the columns `mean`, `sd`, `q5`, `q50` and `q95` for the latent `v`. A
        scan's state that is not itself a latent is called `state`. `history["ess"]` is the
        weights' effective sample size, `history["log_evidence_increment"]` is log p(this step's
        data | earlier data), and `history["resampled"]` says whether the step began by resampling.

        Means and sds use every particle. Quantiles are interpolated in a histogram of at least
        2,000 effective particles (or of all), whose bins are 0.14 sd wide. That bounds the error
        that binning adds, which for a bell-shaped distribution is under 0.01 sd.
        """
        return history_table(self.record["filtered"])
