"""Waiting for work: the progress bar, and Ctrl-C."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import numpy as np

# A kernel watches one row of integers: it counts its draws and warm-up, and stops when told to.
STOP, DONE, WARMED = range(3)
_ROW = 16  # a cache line to spare, so that counting does not slow the next thread
_QUIET_SECONDS, POLL_SECONDS = 1.0, 0.1
_last_partial: list[Any] = []


def signals(count: int) -> np.ndarray:
    """A row for each of `count` workers."""
    return np.zeros((count, _ROW), np.int64)


class Progress:
    """A bar that appears once a run has lasted a second, unless `show` says always or never."""

    def __init__(self, show: bool | None, total: float | None, label: str, unit: str) -> None:
        self._show, self._bar = show, None
        self._options = {"total": total, "desc": label, "unit": f" {unit}", "leave": False}
        self._start = time.monotonic()

    def update(self, done: float, note: str = "") -> None:
        if self._bar is None:
            is_long = time.monotonic() - self._start > _QUIET_SECONDS
            if not (is_long if self._show is None else self._show):
                return
            from tqdm import tqdm

            self._bar = tqdm(initial=done, miniters=0, mininterval=0.25, **self._options)
        assert self._bar is not None
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> Progress:
        self.update(0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def watch(futures: Iterable[Future[Any]], tick: Callable[[], None]) -> None:
    """Wait for all, calling `tick` now and then. The first failure is raised at once."""
    futures = list(futures)
    while True:
        done, running = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
        for future in futures:
            if future in done:
                future.result()
        if not running:
            return
        tick()


def keep(partial: Any, finished: str) -> str:
    """Hold a stopped run's work, which may be None, for `fo.partial()`, and say so."""
    _last_partial[:] = [] if partial is None else [partial]
    if partial is None:
        return f"Stopped {finished}, so fo.partial() has nothing to return."
    return f"Stopped {finished}. fo.partial() returns that work."


def interrupt(partial: Any, finished: str) -> KeyboardInterrupt:
    """The exception for a run stopped by Ctrl-C. `fo.partial()` will return `partial`."""
    return KeyboardInterrupt(keep(partial, finished))


def partial() -> Any:
    """The finished draws of the last run that was stopped by Ctrl-C or by a failed worker."""
    if not _last_partial:
        raise ValueError("No run was interrupted after it had finished any draws.")
    return _last_partial[0]
