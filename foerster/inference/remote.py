"""Running work on any `concurrent.futures.Executor`.

Calls and their results travel by cloudpickle, which also carries what a notebook cell defines.
"""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from foerster.inference import monitor

if TYPE_CHECKING:
    from foerster.inference.mcmc.chains import Job, Results
    from foerster.inference.mcmc.starts import State
    from foerster.inference.method import Run

_SLICE_SECONDS = 0.5  # what a lost worker costs, unless the model is slow to send
_BYTES_PER_SLICE_SECOND = 1e7


class WorkerTraceback(Exception):
    """Where an exception was raised on a worker."""


def _call(function: bytes, arguments: bytes) -> bytes:
    try:
        return cloudpickle.dumps((cloudpickle.loads(function)(*cloudpickle.loads(arguments)), None))
    except Exception as error:
        return cloudpickle.dumps((error, traceback.format_exc()))


class _Calls:
    """Calls of one function in flight. Leaving the `with` block cancels those that remain."""

    def __init__(self, executor: Executor, function: Callable[..., Any]) -> None:
        if not callable(getattr(executor, "submit", None)):
            raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
        # A Dask client has futures of its own kind, and an executor for this purpose.
        self.executor = getattr(executor, "get_executor", lambda: executor)()
        self.function = cloudpickle.dumps(function)
        self.pending: dict[Future[bytes], int] = {}

    def submit(self, index: int, *arguments: Any) -> None:
        future = self.executor.submit(_call, self.function, cloudpickle.dumps(arguments))
        self.pending[future] = index

    def finished(self) -> Iterable[tuple[int, Any]]:
        """Wait briefly, and give the index and the result of each call that has ended."""
        for future in wait(self.pending, monitor.POLL_SECONDS, FIRST_COMPLETED).done:
            result, failure = cloudpickle.loads(future.result())
            if failure is not None:
                raise result from WorkerTraceback(failure)
            yield self.pending.pop(future), result

    def __enter__(self) -> _Calls:
        return self

    def __exit__(self, *error: object) -> None:
        for future in self.pending:
            future.cancel()


def map_tasks(
    executor: Executor | None,
    function: Callable[[Any], Any],
    tasks: Iterable[Any],
    progress: bool | None = None,
    results: list[Any] | None = None,
) -> list[Any]:
    """`function(task)` for each task, in order: on the executor or, if it is None, here.

    A failure or Ctrl-C cancels the rest. A list passed as `results` then holds the results that had
    come, with None for the others.
    """
    tasks, results = list(tasks), [] if results is None else results
    results[:] = [None] * len(tasks)
    with monitor.Progress(progress, len(tasks), "Fitting", "runs") as bar:
        if executor is None:
            for index, task in enumerate(tasks):
                results[index] = function(task)
                bar.update(index + 1)
            return results
        with _Calls(executor, function) as calls:
            for index, task in enumerate(tasks):
                calls.submit(index, task)
            while calls.pending:
                for index, result in calls.finished():
                    results[index] = result
                bar.update(len(tasks) - len(calls.pending))
    return results


def run_chains(job: Job, results: Results, run: Run) -> None:
    """Fill `results` slice by slice. Each returns its chain's state, so workers keep nothing."""
    assert run.executor is not None
    widths = results.rows.shape[2], results.stats.shape[2]

    def run_slice(state: State, wanted: int, seconds: float) -> tuple[Any, ...]:
        deadline, count = time.monotonic() + seconds, 1
        pieces: list[tuple[np.ndarray, np.ndarray]] = []
        chain = job.chain(state, monitor.signals(1)[0])
        while wanted and (not pieces or time.monotonic() < deadline):
            rows, stats = (np.zeros((min(count, wanted), width)) for width in widths)
            start = time.monotonic()
            wanted -= job.run(chain, state, rows, stats)
            pieces.append((rows, stats))
            count *= 2 if time.monotonic() - start < seconds / 8 else 1
        return state, *map(np.concatenate, zip(*pieces))

    with _Calls(run.executor, run_slice) as calls, results.progress(run) as bar:
        seconds = _SLICE_SECONDS + len(calls.function) / _BYTES_PER_SLICE_SECOND
        for index in results.unfinished():
            calls.submit(index, results.states[index], results.draws, seconds)
        while calls.pending:
            for index, (state, rows, stats) in calls.finished():
                for room, filled in zip(results.unfilled(index), (rows, stats)):
                    room[: len(filled)] = filled
                done = results.done[index] + len(rows)
                results.states[index], results.done[index] = state, done
                if done < results.draws:
                    calls.submit(index, state, results.draws - done, seconds)
            bar.update(sum(results.done))
