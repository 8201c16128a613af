"""Markov moves that are sized to the population."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from foerster.engine.native.memory import address_of, aligned_zeros
from foerster.engine.vm.machine import Machine
from foerster.inference.particles.smc import chain
from foerster.inference.particles.smc.mixture import Ellipsoid, Mixture, tamed
from foerster.inference.particles.smc.options import SMCOptions
from foerster.inference.particles.smc.target import Formula, Target

_GRADIENTS_FROM, _MOST_LEAPS = 6, 12
_PILOTS, _FRINGE_MOVES = 200, 60
_JUMPS = 40  # that offer each particle the places which the population has missed
_REFITS = 5  # of the moves to a cloud that is spreading through a mode


def theta_scales(thetas: Any, scale: float) -> np.ndarray:
    """Each coordinate's sd over the population, times scale/√dimension."""
    thetas = np.asarray(thetas, np.float64)
    if thetas.ndim != 2:
        raise ValueError(f"Expected a row of θ for each particle, not shape {thetas.shape}.")
    return thetas.std(0) * (scale / math.sqrt(thetas.shape[1]))


class Plan(NamedTuple):
    """The moves of one step, as `chain.Settings` describes them."""

    moves: int
    jump_every: int
    leaps: int = 0
    scale: float = 0.0
    fringe_moves: int = 0

    @property
    def name(self) -> str:
        local = "gradient" if self.leaps else "walk"
        return (local, "independent", f"{local} and independent")[self.jump_every]


def _memory(before: np.ndarray, after: np.ndarray) -> float:
    """The largest correlation of a column with its earlier self, less what chance would give."""
    with np.errstate(all="ignore"):
        x, y = (tamed(states) for states in (before, after))
        x, y = x - x.mean(0), y - y.mean(0)
        found = (x * y).sum(0) / np.sqrt((x * x).sum(0) * (y * y).sum(0))
    found[:-1] = np.nan_to_num(found[:-1], nan=1.0)  # the density alone may well be flat
    chance = 1.5 * math.sqrt(math.sqrt(math.sqrt(x.shape[1])) / len(x))  # the largest of many
    return (np.nan_to_num(found).max() - chance) / (1 - min(chance, 0.5))


class Mover:
    """Chooses the moves of each step on a few pilot particles, and then makes them.

    A proposal that was fitted to the particles it moves would draw them together and bias the
    evidence. So each half of the population is moved by a fit to the other half. Resampling keeps
    the order, so the halves share almost no ancestors.
    """

    def __init__(self, options: SMCOptions, target: Target, formula: Formula) -> None:
        self.options, self.target, self.formula = options, target, formula
        self.scale = 0.0
        self.memory = 0.0  # what the latest pilots kept of their start, if they set the length
        self.discrete = [s.name for s in target.at.joint.latents if s.dist.support.discrete]
        if options.move == "gradient" and self.discrete:
            raise TypeError(f"A gradient cannot move the discrete latent {self.discrete[0]!r}.")

    def move(
        self, thetas: np.ndarray, parents: np.ndarray, position: Any, is_last: bool, keys: Any
    ) -> tuple[np.ndarray, str, int, int]:
        """Each chain's kept states (chain, state, θ), the move's name, and how many moves were
        made and accepted.

        Chains start from `parents`, and `thetas` is a whole population to size their moves by.
        `keys` has one key for the pilots and one for the chains.
        """
        self.position, middle = position, len(thetas) // 2
        if self.options.move == "walk":  # by the scales that `theta_scales` gives
            fits = [Mixture(thetas, full=False)] * 2
        else:
            fits = [Mixture(thetas[middle:]), Mixture(thetas[:middle])]
        plan = self._plan(thetas[: middle : 1 + (middle - 1) // _PILOTS], fits[0], is_last, keys[0])
        if self.options.move == "auto" and not self.options.moves:
            plan = plan._replace(fringe_moves=_FRINGE_MOVES)
        kept, middle = self.options.waste_free or 1, len(parents) // 2
        halves = [
            self._run(half, fit, plan, keys[1], first, kept)
            for half, fit, first in zip((parents[:middle], parents[middle:]), fits, (0, middle))
        ]
        states = np.concatenate([states[..., :-1] for states, _ in halves])
        made, accepted = (halves[0][1] + halves[1][1]).tolist()
        return states, plan.name, made, accepted

    def jump(self, thetas: np.ndarray, missed: list[Ellipsoid], key: Any) -> np.ndarray:
        """The particles after independent proposals that also reach the `missed` places."""
        fit = Mixture(thetas, missed=missed)
        return self._run(thetas, fit, Plan(_JUMPS, 1), key, 0, 1)[0][:, 0, :-1]

    def explore(self, cloud: np.ndarray, keys: Callable[[str, int], Any]) -> np.ndarray:
        """Draws of the mode in which a tight cloud lies, at the latest position."""
        # Only a local move, with its size tuned, makes the cloud grow quickly.
        options = SMCOptions(move="covariance" if self.discrete else "gradient")
        mover = Mover(options, self.target, self.formula)
        for refit in range(_REFITS):
            own = keys("cloud pilots", refit), keys("cloud moves", refit)
            cloud = mover.move(cloud, cloud, self.position, False, own)[0][:, 0]
        return cloud

    def _run(
        self, thetas: np.ndarray, fit: Mixture, plan: Plan, key: Any, first: int, kept: int
    ) -> tuple[np.ndarray, np.ndarray]:
        density = self.target.density(self.formula, self.position, plan.leaps > 0)
        thetas, stride = np.ascontiguousarray(thetas), fit.parts[0].table.shape[1]
        tables = np.array([(address_of(part.table), len(part.root)) for part in fit.parts])
        addresses = map(address_of, (tables, fit.shares, fit.log_heights))
        common = chain.Settings._make([*key, first, *plan, len(tables), *addresses, stride])
        states = np.empty((len(thetas), kept, thetas.shape[1] + 1))
        counts = np.zeros((len(thetas), 2), np.int64)

        def work(machine: Machine, rows: slice) -> None:
            settings = common._replace(first=first + rows.start)
            chain.run_chains(
                density.load(machine).handle, settings, thetas[rows], states[rows], counts[rows],
                aligned_zeros(chain.workspace_size(stride)),
            )  # fmt: skip

        self.target.workers.spread(density.tape, len(thetas), work)
        return states, counts.sum(0)

    def _uses_gradient(self) -> bool:
        if self.options.move != "auto":
            return self.options.move == "gradient"
        if self.discrete or self.target.dimension < _GRADIENTS_FROM:
            return False
        try:
            self.target.density(self.formula, self.position, with_gradient=True)
        except TypeError:  # a block without a gradient
            return False
        return True

    def _plan(self, pilots: np.ndarray, fit: Mixture, is_last: bool, key: Any) -> Plan:
        options, n, used = self.options, self.target.dimension, 0

        def trial(plan: Plan, kept: int = 1) -> tuple[np.ndarray, float]:
            nonlocal pilots, used
            states, (made, accepted) = self._run(pilots, fit, plan, key, used, kept)
            pilots, used = states[:, -1, :-1], used + len(pilots)
            return states, float(accepted / made)

        jump_every = int(options.move == "independent")
        if options.move == "auto":
            rate = trial(Plan(1, 1))[1]
            jump_every = 1 if rate > 0.4 else 2 if rate > 0.02 else 0
        plan = Plan(1, 1) if jump_every == 1 else self._tune(trial)._replace(jump_every=jump_every)
        if options.waste_free or options.moves:
            return plan._replace(moves=options.moves or (options.waste_free or 0) - 1)
        # As many moves as make the pilots forget where they were, within a budget.
        most = (8 * (jump_every or 1) if plan.leaps else 20 + 10 * n) * (8 if is_last else 1)
        # The last step doubles them, for the sake of rare particles that no pilot stands for.
        enough, length = 0.05 if is_last else 0.2, jump_every or 1
        states = trial(plan._replace(moves=length), length + 1)[0]
        start, latest = states[:, 0], states[:, -1]
        while (memory := _memory(start, latest)) > enough and length < most:
            more = -(-length // 4) * 2 if length > 1 else 1
            latest, length = trial(plan._replace(moves=more))[0][:, -1], length + more
        self.memory = float(memory)
        return plan._replace(moves=min(2 * length if is_last else length, most))

    def _tune(self, trial: Any) -> Plan:
        """One local move, with a scale at which about the ideal share is accepted."""
        n, has_gradient = self.target.dimension, self._uses_gradient()
        unit, ideal = 1 / math.sqrt(n), 0.234 + 0.206 / n
        if has_gradient:
            unit, ideal = math.sqrt(unit), 0.7
        self.scale = self.options.scale or self.scale or 2.38
        for attempt in range(40):
            step = self.scale * unit
            # A trajectory should last about a quarter of an orbit.
            leaps = min(math.ceil(2.6 / step), _MOST_LEAPS) if has_gradient else 0
            plan = Plan(1, 0, leaps, float(step))
            if self.options.scale:
                break
            rate = trial(plan)[1]
            self.scale *= (rate + 0.1) / (ideal + 0.1)
            if abs(rate - ideal) < 0.1 or (attempt > 3 and 0.1 < rate < 0.9):
                break
        return plan
