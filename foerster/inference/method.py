"""What `infer` asks of a method."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import NamedTuple

from foerster.model.trace import Trace
from foerster.posterior.posterior import Posterior


class Run(NamedTuple):
    """How a method is to be run. Only the seed affects the draws."""

    seed: int
    executor: Executor | None
    progress: bool | None
    threads: int | None


class Method:
    """A frozen record of options that knows how to fit a model."""

    def fit(self, trace: Trace, run: Run) -> Posterior:
        raise NotImplementedError

    def extend(
        self, post: Posterior, draws: int, executor: Executor | None, progress: bool | None
    ) -> Posterior:
        raise TypeError(f"Only Markov chains can be extended. Rerun {type(self).__name__} larger.")


def require_method(method: object) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"The method must be one such as fo.NUTS() or fo.SMC(), not {method!r}.")
