"""A posterior of particles, whose errors follow from their shared ancestry."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from foerster.posterior.posterior import Posterior
from foerster.posterior.verdict import Verdict, rounding

if TYPE_CHECKING:
    from foerster.posterior.predict import Draws

PAST = "the log evidence"  # the verdict's subject once a filter has recovered from a loss


def _error(terms: np.ndarray, families: np.ndarray) -> np.ndarray:
    """The standard error of the mean of centred terms, if families are independent."""
    count = families.max() + 1
    if count < 2:
        return np.full(terms.shape[1], np.nan)
    sums = np.zeros((count, terms.shape[1]))
    np.add.at(sums, families, terms)
    return np.sqrt((sums * sums).sum(0) * count / (count - 1)) / len(terms)


class ParticlePosterior(Posterior):
    """Equally weighted particles, with a "chain" for each independent run.

    Particles that share a `stats["family"]` descend from one ancestor. Monte Carlo errors treat the
    families as independent, and the particles within one as dependent (Chan and Lai 2013). R-hat
    does not apply. `record` holds the method's own results, as numbers, text and arrays.
    """

    @property
    def log_evidence(self) -> float:
        return float(self.record["log_evidence"])

    @property
    def log_evidence_se(self) -> float:
        return float(self.record["log_evidence_se"])

    def statistics(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        flat = draws.reshape(self.chains * self.draws, -1)
        families = np.unique(self.stats["family"].ravel(), return_inverse=True)[1]
        with np.errstate(all="ignore"):
            mean, sd = flat.mean(0), flat.std(0)
            low, middle, high = np.quantile(flat, [0.05, 0.5, 0.95], axis=0)

            def ess(x: np.ndarray) -> np.ndarray:
                return x.var(0) / _error(x - x.mean(0), families) ** 2

            return {
                "mean": mean, "sd": sd, "q5": low, "q50": middle, "q95": high,
                "mcse": _error(flat - mean, families),
                "mcse_sd": _error((flat - mean) ** 2 - sd**2, families) / (2 * sd),
                "ess_bulk": ess(flat),
                "ess_tail": np.fmin(ess(flat <= low), ess(flat <= high)),
                "r_hat": np.full(len(mean), np.nan),
            }  # fmt: skip

    def efficiency(self) -> float:
        return 1.0

    def describe(self) -> str:
        count = self.chains * self.draws
        return f"{type(self.method).__name__}, {count:,} particles, seed {self.seed}"

    def forecast(self, steps: int, *, seed: int | None = None, **rows: object) -> Draws:
        """As `Posterior.forecast`, with the verdict's warning if the draws cannot be trusted."""
        found = super().forecast(steps, seed=seed, **rows)
        if self.verdict.subject != PAST:
            self.verdict.warn()
        return found

    @cached_property
    def verdict(self) -> Verdict:
        problems = ["The run was stopped early."] if self.partial else []
        problems += [*rounding(self), *self.record.get("problems", ())]
        evidence = f"log evidence {self.log_evidence:.2f} ± {self.log_evidence_se:.2f}"
        verdict = Verdict(tuple(problems), f"the particles stayed diverse, with {evidence}")
        only_past = len(problems) == 1 and self.record.get("recovered")
        return replace(verdict, subject=PAST) if only_past else verdict
