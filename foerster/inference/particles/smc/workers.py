"""Spreading work on particles over threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from foerster.engine.vm.machine import Machine, Tape
from foerster.options import cores

_WORTH_THREADS, _LONGEST_SLICE = 0.002, 0.1  # seconds; Ctrl-C waits for one slice


class Workers:
    """Threads that each keep their own machines. Leaving a `with` block ends them."""

    def __init__(self, threads: int | None = None) -> None:
        self._asked, self._threads = threads, threads or cores()
        self._pool = ThreadPoolExecutor(self._threads)
        self._local = threading.local()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def spread(self, tape: Tape, count: int, work: Callable[[Machine, slice], None]) -> None:
        """Call `work` on slices that cover `count` particles, and raise the earliest one's failure.

        The time that the first few take sizes the slices, so `work` must not depend on them. A
        tape that calls Python stays on this thread, unless threads were asked for.
        """

        def run(rows: slice) -> None:
            machines = vars(self._local)
            if str(id(tape)) not in machines:  # the machine keeps its tape, and so its id, alive
                machines[str(id(tape))] = Machine(tape)
            machine = machines[str(id(tape))]
            work(machine, rows)
            machine.raise_failure()

        first, start = 1 + count // 64, time.perf_counter()
        run(slice(0, first))
        seconds = (time.perf_counter() - start) * (count - first) / first
        alone = self._threads == 1 or seconds < _WORTH_THREADS
        alone |= tape.holds_gil and not self._asked
        pieces = (1 + int(seconds / _LONGEST_SLICE)) * (1 if alone else 2 * self._threads)
        size = max(-((first - count) // pieces), 1)
        slices = [slice(row, row + size) for row in range(first, count, size)]
        list(map(run, slices) if alone else self._pool.map(run, slices))
