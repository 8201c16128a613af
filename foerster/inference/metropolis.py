"""Random-walk Metropolis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from foerster.engine.heap import buffer
from foerster.inference import walk
from foerster.inference.chains import Chain, ChainMethod
from foerster.inference.starts import State
from foerster.inference.walk_warmup import warm_up
from foerster.options import require_count, require_number


@dataclass(frozen=True)
class Metropolis(ChainMethod):
    """Random-walk Metropolis, which needs no gradient and can move discrete latents.

    By default warm-up scouts from several starts and learns the posterior's covariance, and steps
    follow that. A `step_size` makes every step Normal(0, step_size) in each unconstrained
    coordinate instead. One state in `thin` is kept. The defaults of `thin` and `warmup` grow with
    the dimension, as a random walk's needs do.
    """

    draws: int = 5000
    warmup: int | None = None
    chains: int = 4
    step_size: float | None = None
    thin: int | None = None

    needs_gradient: ClassVar = False
    stat_names: ClassVar = ("lp", "acceptance_rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("step_size", self.step_size, 0)
        if self.thin is not None:
            require_count("thin", self.thin)

    def warm_up(self, chain: Chain, theta: np.ndarray) -> State:
        return warm_up(chain, theta, self.warmup, self.step_size)

    def advance(self, chain: Chain, state: State, thetas: np.ndarray, stats: np.ndarray) -> int:
        theta, factor, first = state["theta"], state["factor"], int(state["iteration"])
        settings = walk.Settings(*chain.key, chain.index, 0, chain.monitor)
        done = walk.sample(
            chain.machine.handle, settings, theta, factor, state["scale"],
            state.get("centre", np.empty(0)), first, int(self.thin or max(1, len(theta) // 2)),
            thetas, stats, buffer(walk.heap_size(factor)),
        )  # fmt: skip
        if done:
            theta[:] = thetas[done - 1, : len(theta)]
        chain.finish_slice(state, done)
        return done
