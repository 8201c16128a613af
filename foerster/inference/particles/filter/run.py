"""A filter's particles, on their way through a model's stages."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import lower, value
from foerster.engine.graph import Node
from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import aligned_zeros, padded, require_memory
from foerster.engine.numeric.random import stream_key
from foerster.engine.vm.machine import Machine
from foerster.inference.method import Method
from foerster.inference.particles.filter.kernel import CLOSED, Task, advance
from foerster.inference.particles.filter.lineage import CALM_STRETCHES, FEW
from foerster.inference.particles.filter.stages import Program
from foerster.inference.particles.filter.store import (
    BASE,
    ESS,
    EVIDENCE,
    EXCESS,
    FEWEST,
    FIRST_LOSS,
    LAST_LOSS,
    LOG_WEIGHT,
    LOSSES,
    NEWER,
    NORM,
    OLDER,
    RECOVERING,
    RESAMPLED,
    TICK,
    TOTAL,
    TOTALS,
    VARIANCE,
    WEIGHT,
    Swarm,
)
from foerster.inference.particles.filter.summary import PER_STEP, PER_VALUE
from foerster.inference.particles.resampling import SPARE, resample, scheme_number
from foerster.model.trace import Trace, site_name
from foerster.options import require_count
from foerster.posterior.filtered import STEP_COLUMNS, FilterPosterior
from foerster.posterior.forecast import present
from foerster.posterior.posterior import layout_of

_BLOCK = 512  # particles whose intermediate values all fit the fastest cache
_STRETCHES = 200
# The names that a file has for the store's first rows, and for the running totals.
_LINEAGE = {"log_weight": LOG_WEIGHT, "weight": WEIGHT, "older": OLDER, "newer": NEWER}
_TOTALS = {
    "tick": TICK, "total": TOTAL, "ess": ESS, "norm": NORM, "resampled": RESAMPLED,
    "evidence": EVIDENCE, "variance": VARIANCE, "base": BASE, "fewest": FEWEST, "excess": EXCESS,
    "losses": LOSSES, "first_loss": FIRST_LOSS, "last_loss": LAST_LOSS, "recovering": RECOVERING,
}  # fmt: skip
_LOSS_TICKS = FIRST_LOSS, LAST_LOSS
_REMEDY = (
    "Use more particles, guide the latent with proposal=, or let the model allow for jumps and "
    "outliers with heavier tails."
)


def concentration(labels: np.ndarray, weights: np.ndarray) -> float:
    """The sum of the squared shares of weight that families hold. Its inverse counts them."""
    shares = np.bincount(labels.astype(np.intp), weights) / weights.sum()
    return float((shares * shares).sum())


def variance_since(base: float, crowding: float) -> float:
    """What the evidence's variance gained while the families' concentration rose from `base`."""
    return math.log((1 - min(base, 0.95)) / (1 - min(crowding, 0.95)))


@dataclass(frozen=True)
class FilterOptions(Method):
    """The options of `fo.ParticleFilter`, which describes them."""

    particles: int = 10_000
    resampling: str = "systematic"
    threshold: float = 0.5

    def __post_init__(self) -> None:
        require_count("particles", self.particles, 2)
        scheme_number(self.resampling)
        if not (isinstance(self.threshold, numbers.Real) and 0 <= self.threshold <= 1):
            raise ValueError(
                f"threshold must be from 0 (never resample) to 1 (always), not {self.threshold!r}."
            )


class Particles:
    """The state of a filter. `logs[i][:done[i]]` are the rows of history that stage i has made."""

    def __init__(self, trace: Trace, method: FilterOptions, seed: int) -> None:
        self.method, self.seed, count = method, seed, int(method.particles)
        blocks = -(-count // _BLOCK)
        lanes = padded(-(-count // blocks))
        self.program = program = Program(trace, lanes)
        width = blocks * lanes + WIDTH
        require_memory(4 * program.height * width, f"{count:,} particles")
        watched = [len(stage.wiring.watched) for stage in program.stages]
        self.swarm = s = Swarm(
            aligned_zeros(program.height * width).reshape(-1, width),
            np.zeros(TOTALS),
            np.zeros((blocks, 2 + 2 * max(watched))),
            np.zeros(width + SPARE, np.int64),
            aligned_zeros(program.height * width),
            aligned_zeros(width + SPARE),
            count, lanes, *stream_key(seed, "filter"), scheme_number(method.resampling),
            math.inf if method.threshold == 1 else float(method.threshold * count),
            float(round(count ** (2 / 3))),
        )  # fmt: skip
        s.store[WEIGHT] = 1.0
        s.store[OLDER] = s.store[NEWER] = np.arange(width)
        for total in (TOTAL, ESS, FEWEST):
            s.totals[total] = count
        s.totals[BASE] = 1 / count
        s.totals[NORM] = value(graph.apply("log", count))
        self.logs = [np.empty((0, PER_STEP + PER_VALUE * n)) for n in watched]
        self.done = [0] * len(watched)
        self.from_fit = False  # whether the particles began as a posterior's draws
        self.earlier_history: list[dict[str, Any]] = []  # from a file, up to the last scan
        self._machines: tuple[int, list[Machine]] = -1, []

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """If the block fails, or is interrupted, the particles stay as they were."""
        s = self.swarm
        store, totals, done = s.store.copy(), s.totals.copy(), self.done.copy()
        try:
            yield
        except BaseException:
            s.store[:], s.totals[:], self.done = store, totals, done
            raise

    def run(self, index: int, rows: np.ndarray, pool: Any = None, threads: int = 1) -> None:
        """Take a step of one stage for each row. Any threads but this one come from `pool`."""
        stage, s, start = self.program.stages[index], self.swarm, self.done[index]
        if self._machines[0] != index or len(self._machines[1]) < threads:
            self._machines = index, [Machine(stage.tape) for _ in range(threads)]
        if start == 0 and stage.static and index and not self.program.stages[index - 1].static:
            s.store[NEWER] = s.store[NEWER] if self.from_fit else np.arange(s.store.shape[1])
        if start + len(rows) > len(self.logs[index]):
            grown = np.empty((2 * start + len(rows), self.logs[index].shape[1]))
            grown[:start], self.logs[index] = self.logs[index][:start], grown
        log, machines = self.logs[index][start:], self._machines[1]
        task = Task.of(rows, log, stage.wiring, threads)
        job, helpers = (s, stage.wiring, task), []
        try:
            for thread in range(1, threads):
                helpers.append(pool.submit(advance, machines[thread].handle, *job, thread))
            taken = advance(machines[0].handle, *job, 0)
        finally:
            task.board[CLOSED] = 1
            for helper in helpers:
                helper.result()
        for machine in machines:
            machine.raise_failure()
        self.done[index] += taken
        if taken < len(rows):
            raise ValueError(self._explain(index))
        if index + 1 == self.program.last_scan:
            self.derive()
        if stage.static:
            self._refuse_collapse(s.totals[FEWEST])

    @property
    def steps(self) -> int:
        return sum(count for is_step, count in self._counts() if is_step)

    def _counts(self) -> list[tuple[bool, int]]:
        """For each stage, whether its turns are steps, and how many it has taken."""
        earlier = [(x["is_step"], len(x["rows"])) for x in self.earlier_history]
        return earlier + [(x.is_step, n) for x, n in zip(self.program.stages, self.done)]

    def _explain(self, index: int) -> str:
        stage, s = self.program.stages[index], self.swarm
        sites = ", ".join(repr(site.name) for site in stage.outcomes) or ", ".join(stage.watched)
        place = f"step {self.steps} ({f'row {self.done[index]} of the scan, ' * bool(stage.scan)}"
        if (s.store[LOG_WEIGHT, : s.size] == math.inf).any():
            return f"A particle has infinite weight at {place}site {sites}). Check that density."
        return (
            f"Every particle has weight zero at {place}site {sites}): no particle could have made "
            "those data, or a parameter is invalid. Check the data, allow for outliers with a "
            "heavier-tailed distribution, or guide the latent with proposal=."
        )

    def _refuse_collapse(self, families: float) -> None:
        if families < min(20, self.swarm.size / 10) and not self.from_fit:
            raise ValueError(
                f"The particles have collapsed to a few values of {self._static()} (in effect "
                f"{families:.0f}), because a filter never moves a static parameter. Fit the model "
                "by fo.NUTS or fo.SMC, and go on from that posterior with "
                "fo.stream(model, method, start=post)."
            )

    def _static(self) -> str:
        return ", ".join(map(repr, self.program.static[:5])) or "a state that no longer changes"

    def thinning(self, families: float) -> list[str]:
        """The problem, if a static parameter rests on so few distinct draws."""
        if not families < min(100, self.swarm.size / 4):
            return []
        return [
            f"The draws of {self._static()} have worn thin: their effective number is "
            f"{families:.0f}, and a filter never renews them. Fit all the data so far by fo.NUTS "
            "or fo.SMC, and go on with fo.stream(model, method, start=post)."
        ]

    def problems(self, families: float) -> list[str]:
        """What the running totals say is wrong, if static parameters rest on so many `families`."""
        totals = self.swarm.totals
        if (thin := self.thinning(families)) or not totals[LOSSES]:
            return thin
        is_step = np.repeat(*np.transpose(self._counts()))
        first, last = (is_step[: int(totals[k] - totals[TICK])].sum() for k in _LOSS_TICKS)
        when = f"by step {last}" + f" (and first by step {first})" * int(first < last)
        if totals[RECOVERING]:
            return [
                f"The particles collapsed {when}: the weight fell on a few of them, so the filter "
                "has lost its state. The state, its forecasts and the log evidence may be far "
                "beyond their stated errors. This happens when the data jump or drift further than "
                f"the model expects. {_REMEDY}"
            ]
        return [
            f"The particles collapsed {when}. They have recovered, so the present state and its "
            "forecasts are sound, but the log evidence and the history from around then may be far "
            f"beyond their stated errors. {_REMEDY}"
        ]

    def _note_loss(self, first: float, last: float) -> None:
        self.swarm.totals[[LOSSES, *_LOSS_TICKS, RECOVERING]] = 1, first, last, CALM_STRETCHES

    def begin_from(self, post: Any) -> None:
        """Stand at the end of the last scan, with a posterior's draws as the particles."""
        program, s = self.program, self.swarm
        stage = program.stages[program.last_scan or 0]
        table, row, values = present(post, program.series)
        draws = table.reshape(-1, row.size)
        # Neighbours in a Markov chain are dependent, so a stretch of it counts as one family.
        families = post.stats.get(
            "family", np.arange(len(draws)) * _STRETCHES // len(draws)
        ).ravel()
        places = np.minimum(np.arange(s.store.shape[1]), s.size - 1) * len(draws) // s.size
        chosen = np.argsort(families, kind="stable")[places]
        for name, x in stage.watched.items():
            if name in post.layout and post[name].size:
                steps = post[name].reshape(len(draws), -1, x.size)
                s.store[program.places[x.node]] = steps[chosen, -1].T
        carried = lower(row, graph.pack(list(values.values())))
        s.store[program.rows_of(values)] = carried.map(draws[chosen]).T
        self.derive()
        s.store[OLDER], s.store[NEWER] = np.unique(families[chosen], return_inverse=True)[1], places
        s.totals[BASE] = concentration(s.store[OLDER, : s.size], np.ones(s.size))
        s.totals[TICK] = len(program.stages) + sum(x.length for x in program.series.scans)
        self.from_fit = True
        if getattr(post, "record", {}).get("is_lost"):
            self._note_loss(s.totals[TICK] - 1, s.totals[TICK] - 1)

    def derive(self) -> None:
        """Compute the last scan's other rows from what it carries.

        A fresh run does so as well as a resumed one, so that the two agree to the bit.
        """
        if self.program.derived is not None:
            (rows, tape), s = self.program.derived, self.swarm
            carried = s.store[self.program.rows_of(self.program.series.carried.values()), : s.size]
            self._fill(rows, tape.map(carried.T))

    def _fill(self, rows: Any, values: np.ndarray) -> None:
        """Store an array (particle, row). The lanes that pad the last block repeat its end."""
        s = self.swarm
        s.store[rows, : s.size], s.store[rows, s.size :] = values.T, values[-1:].T

    def _names(self) -> dict[str, dict[str, Node]]:
        """What the last scan carries, and the latents of its latest step."""
        program = self.program
        watched = program.stages[program.last_scan or 0].watched
        latents = {name: x.node for name, x in watched.items() if name in program.trace.sites}
        return {"latents": latents, "carried": program.series.carried}

    def _columns(self) -> dict[Node, np.ndarray]:
        """Where the last scan's history has each value, as an array (statistic, element)."""
        nodes = [x.node for x in self.program.stages[self.program.last_scan or 0].watched.values()]
        sizes = [x.size for x in nodes]
        columns = PER_STEP + np.arange(PER_VALUE * sum(sizes)).reshape(-1, PER_VALUE)
        return {x: part.T for x, part in zip(nodes, np.split(columns, np.cumsum(sizes)))}

    def named(
        self, values: dict[Node, np.ndarray], history: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """These values (particle, element), and this history up to the last scan, by name."""
        log, columns = history[-1]["rows"], self._columns()
        state = {"earlier_history": history[:-1], "steps": dict(zip(STEP_COLUMNS, log.T))}
        for part, nodes in self._names().items():
            state[part] = {name: values[x] for name, x in nodes.items()}
            state[f"history_of_{part}"] = {
                name: log[:, columns[x]] for name, x in nodes.items() if x in columns
            }
        return state

    def state(self) -> dict[str, Any]:
        """What `restore` needs of a filter that waits in its last scan. All of it has a name."""
        s, program = self.swarm, self.program
        nodes = [x for part in self._names().values() for x in part.values()]
        values = {x: s.store[program.places[x], : s.size].T for x in nodes}
        history = self.history()[: (program.last_scan or 0) + 1 - len(program.stages)]
        return self.named(values, history) | {
            "lineage": {name: s.store[row, : s.size] for name, row in _LINEAGE.items()},
            "totals": {name: s.totals[place] for name, place in _TOTALS.items()},
            "from_fit": self.from_fit,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a state. A total or a column of history that it lacks begins afresh."""
        s, last, columns = self.swarm, self.program.last_scan or 0, self._columns()
        for name, row in _LINEAGE.items():
            self._fill([row], state["lineage"][name][:, None])
        for name, total in state["totals"].items():
            s.totals[_TOTALS[name]] = total
        log = np.full((len(state["steps"]["ess"]), self.logs[last].shape[1]), np.nan)
        for name, column in state["steps"].items():
            log[:, STEP_COLUMNS.index(name)] = column
        for part, nodes in self._names().items():
            for name, node in nodes.items():
                self._fill(self.program.places[node], state[part][name])
                summaries = state[f"history_of_{part}"].get(name)
                if node in columns and summaries is not None and not np.isnan(summaries).all():
                    log[:, columns[node]] = summaries
        self.logs[last], self.done[last] = log, len(log)
        self.earlier_history, self.from_fit = state["earlier_history"], state["from_fit"]
        self.derive()

    def fork(self) -> Particles:
        """A copy that can run the remaining stages."""
        other, s = copy.copy(self), self.swarm
        other.swarm = s._replace(store=s.store.copy(), totals=s.totals.copy())
        other.done = self.done.copy()
        other.logs = [log[:n] for log, n in zip(self.logs, self.done)]
        return other

    def history(self) -> list[dict[str, Any]]:
        found = []
        for stage, log, done in zip(self.program.stages, self.logs, self.done):
            elements = [(n, at, x) for n, x in stage.watched.items() for at in np.ndindex(x.shape)]
            names = [site_name((name, *at)) for name, at, _ in elements]
            discrete = [x.kind != "f" for _, _, x in elements]
            found.append(
                {"names": names, "discrete": discrete, "is_step": stage.is_step, "rows": log[:done]}
            )
        if self.earlier_history:
            found[: self.program.last_scan] = self.earlier_history
        return found

    def finish(self, partial: bool = False, **more: Any) -> FilterPosterior:
        """Run what follows the last scan, and resample once more to make the weights equal."""
        program, s = self.program, self.swarm
        for index in range((program.last_scan or -1) + 1, len(program.stages)):
            if not self.done[index]:
                self.run(index, program.stages[index].data())
        weights, older, newer = (s.store[k, : s.size] for k in (WEIGHT, OLDER, NEWER))
        crowding, fewest = concentration(older, weights), s.totals[FEWEST]
        if any(stage.static for stage in program.stages[program.last_scan or -1 :]):
            fewest = min(fewest, 1 / concentration(newer, weights))
            self._refuse_collapse(fewest)
        variance = s.totals[VARIANCE] + variance_since(s.totals[BASE], crowding)
        problems = self.problems(fewest)
        is_unsound = bool(self.thinning(fewest) or s.totals[RECOVERING])
        if not is_unsound and (crowding * FEW > 1 or variance < -1 / s.size):
            is_unsound = True
            problems.append(
                f"The weight fell on few families of particles (in effect {1 / crowding:.0f}), so "
                f"the errors are unreliable. {_REMEDY}"
            )
        chosen = resample(weights, s.size, "systematic", stream_key(self.seed, "last"), self.steps)

        def values(nodes: Any) -> np.ndarray:
            return s.store[program.rows_of(nodes)].T.take(chosen, axis=0)

        held = program.held
        if program.last_scan and not self.done[program.last_scan] and not self.from_fit:
            held = {
                n: x for n, x in held.items() if n not in program.stages[program.last_scan].watched
            }
        record = {
            "log_evidence": float(s.totals[EVIDENCE]),
            "log_evidence_se": math.sqrt(max(variance, 0)),
            "problems": problems,
            "recovered": bool(problems) and not is_unsound,
            "is_lost": bool(s.totals[RECOVERING]),
            "filtered": self.history(),
            "carried": {name: values([x]) for name, x in program.carried.items()},
        }
        return FilterPosterior(
            values(x.node for x in held.values())[None], layout_of(held, program.trace),
            {"family": older[chosen].astype(np.int64)[None]}, self.method, self.seed, program.trace,
            partial=partial, record=record | more,
        )  # fmt: skip
