"""The particle filter."""

from __future__ import annotations

import numbers
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

from foerster.inference.method import Method, Run
from foerster.inference.monitor import Progress, interrupt
from foerster.inference.particles.filter.run import Particles
from foerster.inference.particles.resampling import scheme_number
from foerster.model.trace import Trace
from foerster.options import cores, require_count
from foerster.posterior.filtered import FilterPosterior

_SLICE = 4e7  # nanoseconds of the tape's cost between looks at the progress bar and at Ctrl-C
_WORTH_WAKING = 3e5  # nanoseconds of it, too
_PER_THREAD = 2048  # with fewer particles, sharing each step costs what it gains


@dataclass(frozen=True)
class ParticleFilter(Method):
    """Sequential importance resampling for a series (Gordon, Salmond and Smith 1993).

    Each step draws its latents from their priors, or from their `proposal`s, and weights every
    particle by that step's data. A step is a row of `fo.scan`, or one turn of a plain loop. The
    posterior holds the last step's latents and the returned values; `post.history` summarises the
    earlier steps. A parameter that never changes cannot be filtered: fit it by `NUTS` or `SMC`.
    Large populations are shared among threads, and an `executor` is not used.

    The product of the steps' mean weights estimates the evidence without bias. Errors come from
    the particles' family tree (Chan and Lai 2013). On a long series all particles share their first
    ancestor, so families are traced back only until about N^(2/3) of them remain, in the manner of
    Olsson and Douc (2019), and the evidence's variance is summed over those stretches of time.
    A stretch also lasts until the state has forgotten its start. The verdict fails if the same few
    families win step after step, as when the data jump or drift to where there are no particles.

    Args:
        particles: Their number, N. Errors fall as 1/√N.
        resampling: "systematic", "stratified", "residual" or "multinomial".
        threshold: Resample when the effective sample size falls below this share of N. With 1 it
            resamples at every step, and with 0 never.
    """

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

    def fit(self, trace: Trace, run: Run) -> FilterPosterior:
        particles = Particles(trace, self, run.seed)
        stages, last_scan = particles.program.stages, particles.program.last_scan
        try:
            run_stages(particles, len(stages), run)
        except KeyboardInterrupt:
            stopped = f"after {particles.steps:,} steps"
            midway = last_scan and 0 < particles.done[last_scan] < len(stages[last_scan].data())
            raise interrupt(particles.finish(True) if midway else None, stopped) from None
        return particles.finish()


def run_stages(particles: Particles, count: int, run: Run) -> None:
    """Run the first `count` stages on the model's own data."""
    stages, size = particles.program.stages[:count], particles.swarm.size
    total = sum(stage.scan.length if stage.scan else stage.is_step for stage in stages)
    most = max(1, min(run.threads or cores(), cores(), size // _PER_THREAD))
    with (
        Progress(run.progress, total, "Filtering", "steps") as bar,
        ThreadPoolExecutor(most) as pool,
    ):
        done = 0
        for index, stage in enumerate(stages):
            rows, calls_out = stage.data(), bool(stage.tape.callouts)
            cost = stage.tape.cost * len(particles.swarm.sums)
            threads = 1 if stage.tape.holds_gil or cost * len(rows) < _WORTH_WAKING else most
            length = 1 if calls_out else 1 + int(_SLICE / cost)
            for start in range(0, len(rows), length):
                some = rows[start : start + length]
                with particles.atomically() if stage.scan else nullcontext():
                    particles.run(index, some, pool, threads)
                done += len(some) * stage.is_step
                bar.update(done)
