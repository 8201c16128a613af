"""What the Markov chain methods share: starting, running side by side, stopping and resuming."""

from __future__ import annotations

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import address_of, require_memory
from foerster.engine.numeric.random import stream_key
from foerster.engine.vm.machine import Machine, Tape
from foerster.inference import monitor
from foerster.inference.mcmc import modes
from foerster.inference.mcmc.starts import Starts, State
from foerster.inference.method import Method, Run
from foerster.inference.monitor import DONE, STOP, WARMED
from foerster.model.joint import Joint
from foerster.model.trace import Trace
from foerster.options import cores, require_count
from foerster.posterior.posterior import Posterior, layout_of
from foerster.posterior.verdict import restarts

_RESTARTS = 3  # for each chain, on average, at the most
_LP = 0  # every method's first statistic is the log density
_BRIEF = 5e6  # nanoseconds for one run of the tape per draw
_WHOLE_STATS = {"diverging": np.bool_, "n_steps": np.int64, "tree_depth": np.int64}


@dataclass
class Chain:
    """One chain's number, random stream, density and link to the thread that watches it."""

    index: int
    key: tuple[int, int]
    machine: Machine
    signals: np.ndarray
    spans: list[slice]  # where each latent lies in θ
    spare: np.ndarray = field(default_factory=lambda: np.empty(0))  # where draws will go

    def __post_init__(self) -> None:
        self.monitor = address_of(self.signals)

    def room(self, size: int) -> np.ndarray:
        """Memory for warm-up, which borrows that of the draws if it can."""
        return (self.spare if len(self.spare) >= size + WIDTH else np.empty(size + WIDTH))[:size]

    def finish_slice(self, state: State, done: int) -> None:
        self.machine.raise_failure()
        state["iteration"] = np.array(int(state["iteration"]) + done)


class ChainMethod(Method):
    """A subclass gives `warm_up` and `advance`. Iteration i reads random numbers keyed by i alone.

    After warm-up, only the state's "theta" and "iteration" change, so that it can be rewound.
    """

    draws: int
    warmup: int | None
    chains: int
    needs_gradient: ClassVar[bool]
    stat_names: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        require_count("draws", self.draws)
        require_count("chains", self.chains, 1, 1024)
        if self.warmup is not None:
            require_count("warmup", self.warmup, 0)

    def warm_up(self, chain: Chain, theta: np.ndarray) -> State:
        raise NotImplementedError

    def advance(self, chain: Chain, state: State, thetas: np.ndarray, stats: np.ndarray) -> int:
        """Fill the rows, with θ at the start of each, and return how many were done."""
        raise NotImplementedError

    @property
    def leaves_empty_modes(self) -> bool:
        """Whether a chain in a mode that holds no mass starts again."""
        return self.warmup is None

    def look_ahead(self, chain: Chain, state: State, count: int) -> modes.Visit:
        """The next `count` draws of a warm chain, which stays where it is."""
        thetas = np.zeros((count, len(state["theta"])))
        stats, done = np.zeros((count, len(self.stat_names))), chain.signals[DONE]
        if count:
            self.advance(chain, {key: np.array(x) for key, x in state.items()}, thetas, stats)
        chain.signals[DONE] = done
        return modes.Visit(thetas, stats[:, _LP])

    def fit(self, trace: Trace, run: Run) -> Posterior:
        return self.resume(trace, run, self.draws, None)

    def extend(
        self, post: Posterior, draws: int, executor: Any, progress: bool | None
    ) -> Posterior:
        require_count("draws", draws)
        monitor.begin_run()
        run = Run(post.seed, executor, progress, None)
        longer = self.resume(post.fitted("extend"), run, draws, post)
        longer.verdict.warn()
        return longer

    def resume(self, trace: Trace, run: Run, draws: int, earlier: Posterior | None) -> Posterior:
        """`draws` more draws per chain, after those of `earlier` if it is given."""
        discrete = [site.name for site in trace.with_role("latent") if site.dist.support.discrete]
        if discrete and self.needs_gradient:
            raise TypeError(
                f"NUTS cannot move the discrete latent {discrete[0]!r}. Use fo.Metropolis, fo.SMC "
                "or fo.ParticleFilter, or sum it out."
            )
        joint = Joint(trace)
        job = Job(
            self,
            run.seed,
            joint.density_tape(self.needs_gradient),
            joint.values_tape(),
            joint.spans(),
        )
        if earlier is None:
            starts = Starts(joint, job.density, run.seed)
            states = [{"theta": starts.find(i), "chain": np.array(i)} for i in range(self.chains)]
        else:
            states = [{key: np.array(x) for key, x in state.items()} for state in earlier.states]
        results = Results(job, joint, states, draws, earlier)
        try:
            _run(job, results, run)
            while strays := results.strays():
                results.restart(strays, starts)
                _run(job, results, run)
            posterior = results.posterior()
            assert posterior is not None
            posterior.verdict  # noqa: B018, cached here so that Ctrl-C during it loses nothing
        except KeyboardInterrupt:
            raise monitor.interrupt(*_kept(results.posterior())) from None
        except Exception as error:
            if run.executor is not None and any(results.done):
                error.add_note(monitor.keep(*_kept(results.posterior())))
            raise
        return posterior


def _kept(post: Posterior | None) -> tuple[Posterior | None, str]:
    return post, f"after {post.chains} chains had {post.draws} draws each" if post else "in warm-up"


@dataclass(frozen=True)
class Job:
    """All that a worker needs to run a chain. It pickles."""

    method: ChainMethod
    seed: int
    density: Tape
    values: Tape
    spans: list[slice]

    def chain(self, state: State, signals: np.ndarray) -> Chain:
        """The state holds its chain's number, since a stopped run may keep only some chains."""
        key = stream_key(self.seed, "chains")
        return Chain(int(state["chain"]), key, Machine(self.density), signals, self.spans)

    def run(self, chain: Chain, state: State, rows: np.ndarray, stats: np.ndarray) -> int:
        """Warm a new chain up, and fill `rows` with θ until they end or it is stopped."""
        if "iteration" not in state:
            chain.spare = rows.ravel()
            warm = self.method.warm_up(chain, state["theta"])
            if chain.signals[STOP]:
                return 0
            state.update(warm)
        return self.method.advance(chain, state, rows, stats)


class Results:
    """The draws of all chains. A row holds θ, until it is turned in place into natural values."""

    def __init__(
        self, job: Job, joint: Joint, states: list[State], draws: int, earlier: Posterior | None
    ) -> None:
        self.job, self.states, self.draws, self.earlier = job, states, draws, earlier
        self.joint, self.first = joint, earlier.draws if earlier else 0
        shape = (len(states), self.first + draws)
        width, stat_count = (
            max(job.density.input_size, job.values.output_size),
            len(job.method.stat_names),
        )
        require_memory(
            shape[0] * shape[1] * (width + stat_count), f"{shape[0]} chains of {shape[1]:,} draws"
        )
        # The allocator keeps one block for the next fit, where it would give two back.
        memory, split = np.empty(math.prod(shape) * (width + stat_count)), math.prod(shape) * width
        self.rows, self.stats = (
            memory[:split].reshape(*shape, -1),
            memory[split:].reshape(*shape, -1),
        )
        self.done = [0] * len(states)
        self._strays: dict[int, modes.Visit] | None = None
        self._assembled: list[Posterior | None] = []
        self._assembling = threading.Lock()

    def progress(self, run: Run) -> monitor.Progress:
        total, label = len(self.states) * self.draws, type(self.job.method).__name__
        return monitor.Progress(run.progress, total, label, "draws")

    def unfinished(self) -> list[int]:
        return [index for index, done in enumerate(self.done) if done < self.draws]

    def unfilled(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start = self.first + self.done[index]
        return self.rows[index, start:], self.stats[index, start:]

    def strays(self) -> dict[int, modes.Visit]:
        """The first draws of each chain that began in a mode with no mass, if it may start anew."""
        if self.earlier or self._assembled or not self.job.method.leaves_empty_modes:
            return {}
        if self._strays is None:
            self._strays = self._find_strays()
        is_allowed = restarts(self.states) + len(self._strays) <= _RESTARTS * len(self.states)
        return self._strays if is_allowed else {}

    def _find_strays(self) -> dict[int, modes.Visit]:
        heights, n = self.stats[:, 0, _LP], self.joint.dimension
        suspects = np.flatnonzero(heights < heights.max() - modes.height_margin(n)).tolist()
        if not suspects:
            return {}
        high, density = self._visit(int(heights.argmax())), Machine(self.job.density)
        key = stream_key(self.job.seed, "modes")
        return {
            index: low
            for index, low in zip(suspects, map(self._visit, suspects))
            if modes.shortfall(low, high, density, key) > modes.mass_margin(n)
        }

    def _visit(self, index: int) -> modes.Visit:
        """A chain's first draws, with those that a short run has not made yet."""
        state, made = self.states[index], min(self.draws, modes.JUDGED_DRAWS)
        chain = self.job.chain(state, monitor.signals(1)[0])
        more = self.job.method.look_ahead(chain, state, modes.JUDGED_DRAWS - made)
        return modes.Visit(
            np.concatenate([self.rows[index, :made, : self.joint.dimension], more.thetas]),
            np.concatenate([self.stats[index, :made, _LP], more.heights]),
        )

    def restart(self, strays: dict[int, modes.Visit], starts: Starts) -> None:
        """A chain that left its mode unaided warms up again where it went, which may be new."""
        self._strays = None
        for index, visit in strays.items():
            count, has_left = restarts([self.states[index]]) + 1, modes.stay(visit) < len(visit[0])
            theta = visit.thetas[-1] if has_left else starts.find(index, count)
            state = {"theta": theta, "chain": np.array(index), "restarts": np.array(count)}
            self.states[index], self.done[index] = state, 0

    def assemble(self, unless_strays: bool = False) -> None:
        """Convert the rows, once. On any thread but the main one, Ctrl-C cannot cut that short."""
        with self._assembling:
            if not self._assembled and not (unless_strays and self.strays()):
                self._assembled.append(self._assemble())

    def posterior(self) -> Posterior | None:
        """The draws so far."""
        if not self._assembled:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.assemble).result()
        return self._assembled[0]

    def _assemble(self) -> Posterior | None:
        """After a stop, every chain cut to the shortest, unless leaving some out keeps far more."""
        lengths = [self.first + done for done in self.done]
        length = max(lengths, key=lambda least: least * sum(n >= least for n in lengths))
        length = min(lengths) if 2 * min(lengths) >= length or self.earlier else length
        if not length:
            return None
        kept = [index for index, n in enumerate(lengths) if n >= length]
        natural, is_whole = Machine(self.job.values), min(self.done) == self.draws
        for index in kept:
            if extra := lengths[index] - length:
                self._rewind(index, length, extra)
            natural.map_in_place(self.rows[index, self.first : length])
        chosen: Any = slice(None) if len(kept) == len(lengths) else kept
        rows, stats = self.rows[chosen, :length], self.stats[chosen, :length]
        method = self.job.method
        if self.earlier:
            rows[:, : self.first, : self.job.values.output_size] = self.earlier.table
            for column, name in enumerate(method.stat_names):
                stats[:, : self.first, column] = self.earlier.stats[name]
        named: dict[str, np.ndarray] = {
            name: stats[..., column].astype(_WHOLE_STATS.get(name, np.float64), copy=False)
            for column, name in enumerate(method.stat_names)
        }
        trace, states = self.joint.trace, [self.states[index] for index in kept]
        return Posterior(
            rows[..., : self.job.values.output_size], layout_of(self.joint.values, trace), named,
            replace(method, draws=length, chains=len(kept)),  # type: ignore[type-var]
            self.job.seed, trace, states, partial=not is_whole,
        )  # fmt: skip

    def _rewind(self, index: int, length: int, extra: int) -> None:
        state = self.states[index]
        if length == self.first:
            assert self.earlier is not None
            self.states[index] = self.earlier.states[index]
        else:
            state["theta"] = self.rows[index, length - 1, : len(state["theta"])].copy()
            state["iteration"] = state["iteration"] - extra


def _run(job: Job, results: Results, run: Run) -> None:
    if run.executor is None:
        _run_on_threads(job, results, run)
    else:
        from foerster.inference.remote import run_chains

        run_chains(job, results, run)


def _run_on_threads(job: Job, results: Results, run: Run) -> None:
    signals = monitor.signals(len(results.states))
    signals[:, DONE] = results.done
    running: dict[int, Chain] = {}

    def run_chain(index: int) -> None:
        if not signals[index, STOP]:
            state = results.states[index]
            running[index] = job.chain(state, signals[index])
            results.done[index] = job.run(running[index], state, *results.unfilled(index))
            del running[index]
            if not results.unfinished():
                results.assemble(unless_strays=True)

    def tick() -> None:
        for chain in running.copy().values():
            if chain.machine.failures:  # it raises the failure as soon as it stops
                chain.signals[STOP] = 1
        warming = signals[signals[:, DONE] == 0, WARMED].sum()
        progress.update(signals[:, DONE].sum(), f"warm-up {warming:,}" if warming else "")

    # In a long run a thread per chain keeps them abreast, so that Ctrl-C finds draws in each.
    per_core = 1 if job.density.cost * results.draws < _BRIEF else 4
    threads = run.threads or (1 if job.density.holds_gil else per_core * cores())
    with results.progress(run) as progress, ThreadPoolExecutor(threads) as pool:
        try:
            monitor.watch([pool.submit(run_chain, index) for index in results.unfinished()], tick)
        finally:
            signals[:, STOP] = 1
