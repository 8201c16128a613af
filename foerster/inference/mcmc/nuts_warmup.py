"""NUTS's warm-up: reach the posterior, learn its shape, then settle the step size."""

from __future__ import annotations

import math

import numpy as np

from foerster.inference.mcmc import banded, metric, trajectory
from foerster.inference.mcmc.chains import Chain
from foerster.inference.mcmc.preconditioner import Preconditioner
from foerster.inference.mcmc.starts import State
from foerster.inference.mcmc.trajectory import (
    DEEPEST,
    LOG_STEP,
    MEAN_LOG_STEP,
    TARGET,
    TUNED,
    Settings,
    Stats,
)
from foerster.inference.monitor import STOP

_LP, _STEPS, _ERROR = map(Stats._fields.index, ("lp", "n_steps", "max_energy_error"))
_NO_ROWS = np.empty((0, 0))
_WIDEST_WINDOW = 240  # two of these, with their gradients, fit where 1,000 draws will go
_LONGEST = 2000
_NEW_MODE = 10.0  # with the dimension, a rise in log density that no chain makes within one mode
_MAX_RANK = 256
_ALWAYS_DENSE = 32
_FIT_NANOSECONDS = 1e6
_FAR_FROM_GAUSSIAN = 0.25  # as `metric.fit` measures it
# Divergences are too rare for warm-up to count, but large energy errors are ten times as common,
# and near a Gaussian they never happen. Each pair is an error, and the acceptance it calls for.
_CAUTION = ((8.0, 0.9), (100.0, 0.95), (30.0, 0.98), (30.0, 0.99))


class Walker:
    """A chain and its state, which the kernel moves."""

    def __init__(self, chain: Chain, state: State, max_depth: int) -> None:
        self.chain, self.state, self.max_depth = chain, state, int(max_depth)
        self.n = len(state["theta"])
        self.ceiling = math.inf  # a log density above this is in another mode than the metric's
        self.preconditioner = Preconditioner(*(state[name] for name in Preconditioner._fields))

    def run(
        self, thetas: np.ndarray, stats: np.ndarray, gradients: np.ndarray = _NO_ROWS,
        depth: int = DEEPEST, tunes: bool = False, wild: float = math.inf,
    ) -> int:  # fmt: skip
        chain, state, depth = self.chain, self.state, min(depth, self.max_depth)
        first = int(state["iteration"])
        settings = Settings(*chain.key, chain.index, first, depth, int(tunes), chain.monitor)
        done = trajectory.sample(
            chain.machine.handle, self.preconditioner, settings, state["tuning"], state["theta"],
            thetas, gradients, stats, wild, self.ceiling,
            trajectory.memory_for(self.preconditioner, depth),
        )  # fmt: skip
        chain.finish_slice(state, done)
        return done

    def tune(self, count: int, wild: float = math.inf) -> np.ndarray:
        """The statistics of transitions that tune the step size, up to any that is `wild`."""
        stats = np.empty((count, len(Stats._fields)))
        return stats[: self.run(_NO_ROWS, stats, tunes=True, wild=wild)]

    def climbed(self, stats: np.ndarray) -> bool:
        """Whether the log density rose by more than it wanders in equilibrium, about √(n/2)."""
        lp = stats[:, _LP].tolist()
        return min(lp[len(lp) // 2 :]) - lp[0] > 3 + 2 * math.sqrt(self.n)


def warm_up(
    chain: Chain, theta: np.ndarray, length: int | None, target: float | None, max_depth: int
) -> State:
    """The state after `length` transitions or, by default, after as many as are needed."""
    n = len(theta)
    slopes = np.abs(chain.machine.map(theta[None])[0, :n])
    tuning = np.zeros(4)
    tuning[LOG_STEP] = tuning[MEAN_LOG_STEP] = -1.0
    tuning[TARGET] = 0.8
    scale = 1 / np.sqrt(np.minimum(np.maximum(slopes, 1.0), 1e20))
    start = Preconditioner(scale, np.empty((0, n)), np.empty(0), banded.NONE)
    state = {"theta": theta.copy(), "iteration": np.array(0), "tuning": tuning, **start._asdict()}
    walker = Walker(chain, state, max_depth)
    if length is not None:
        misfit = _learn_metric(walker, length - length * 2 // 5)
        _settle_step(walker, misfit, length - int(state["iteration"]), target)
    while length is None and int(state["iteration"]) < _LONGEST and not chain.signals[STOP]:
        tuning[TARGET] = 0.8
        stats = _settle_step(walker, _learn_metric(walker, None), None, target)
        if not (len(stats) and (stats[-1, _LP] > walker.ceiling or walker.climbed(stats))):
            break
        walker.ceiling = math.inf
    return state | walker.preconditioner._asdict()


def _learn_metric(walker: Walker, length: int | None) -> float:
    """Refit the metric after each of a run of growing windows, and return the last fit's misfit."""
    chain, n, count, earlier, misfit = walker.chain, walker.n, 10, 0, 1.0
    cost = chain.machine.tape.cost + 60 + 0.8 * n
    widest = _WIDEST_WINDOW if length is None else length
    thetas, gradients = chain.room(2 * n * (length or 2 * widest)).reshape(2, -1, n)
    while not chain.signals[STOP]:
        done = int(walker.state["iteration"])
        left = (_LONGEST if length is None else length) - done
        if left < 5:
            break
        count = count if left > 2 * count else min(left, widest)
        end = earlier + count
        # A poor metric makes long trajectories, and short ones tell enough to improve it.
        depth = 5 + count // 15 + done // 100
        stats = np.empty((count, len(Stats._fields)))
        walker.run(thetas[earlier:end], stats, gradients[earlier:end], depth, tunes=True)
        if chain.signals[STOP]:
            break
        arriving = walker.climbed(stats)
        first = earlier + count // 3 if arriving else 0
        steps = sum(stats[count // 2 :, _STEPS].tolist()) / (count - count // 2)
        misfit, needed, balanced = _refit(
            walker, thetas[first:end], gradients[first:end], steps if done else 0, cost, arriving
        )
        if length is None and not arriving and end >= needed and balanced:
            walker.ceiling = max(stats[:, _LP].tolist()) + _NEW_MODE + n
            break
        for flat in (thetas.ravel(), gradients.ravel()):  # flat, they move without a copy
            flat[: count * n] = flat[earlier * n : end * n]
        earlier = 0 if arriving else count
        if (done and not arriving) or done > 100:
            # With trajectories this short, a fit on the way to the last one would gain nothing.
            is_close = length is None and steps < 10 and end - first > 20
            rest = (int(needed) + 1 - count) * is_close
            count = min(max(count * 9 // 5, rest), widest)
    return misfit


def _refit(
    walker: Walker,
    thetas: np.ndarray,
    gradients: np.ndarray,
    steps: float,
    cost: float,
    arriving: bool,
) -> tuple[float, float, bool]:
    """As `metric.fit`, but second comes the number of draws that a final fit should rest on.

    `steps` is the recent length of a trajectory: the longer, the more a richer metric can gain.
    """
    chain, n, old = walker.chain, walker.n, walker.preconditioner
    if steps > 20 or old.series.size:
        old = old._replace(series=banded.fit(chain.machine, chain.spans, thetas, old.scale))
    count = len(thetas)
    most = min(8 + int(steps) // 2 + 2 * len(old.basis), count // 2, _MAX_RANK)
    if n <= _ALWAYS_DENSE and count >= n + n // 4 + 6 and not arriving:
        most = n if steps else 0
    elif count < 100 and steps * count * cost < _FIT_NANOSECONDS:
        most = 0  # drawing more under a diagonal metric is cheaper than fitting a better one
    with banded.as_innovations(old.series, thetas, gradients):
        new, misfit, balanced = metric.fit(
            thetas, gradients, old, most, cost + 1.2 * old.series.size
        )
    walker.preconditioner, walker.state["tuning"][TUNED] = new, 0
    is_complete = most >= n or misfit < 0.02 or (len(new.basis) < most // 2 and steps < 32)
    return misfit, 20 + min(600 * misfit, 130) if is_complete else 300, balanced


def _settle_step(
    walker: Walker, misfit: float, length: int | None, target: float | None
) -> np.ndarray:
    """Tune the step size. Without a `target`, shorten it while trajectories come near diverging."""
    tuning = walker.state["tuning"]
    tuning[TARGET] = target or (0.9 if misfit > _FAR_FROM_GAUSSIAN else 0.8)
    stages = [stage for stage in _CAUTION if stage[1] > tuning[TARGET] and target is None]
    count = 55 + int(min(700 * misfit, 210)) if length is None else length // 2
    later = max(count * 2 // 3, 80) if length is None else length // 2 // len(_CAUTION)
    windows = []
    for wild, higher in [*stages, (math.inf, 1.0)]:
        windows.append(walker.tune(count, wild))
        if not (windows[-1][-1:, _ERROR] > wild).any():
            break
        tuning[LOG_STEP] = tuning[MEAN_LOG_STEP] - 0.25
        tuning[TARGET], tuning[TUNED], count = higher, 20, later
    if length is not None:
        walker.tune(length - sum(map(len, windows)))
    return np.concatenate(windows)
