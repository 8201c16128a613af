"""What a run shows while it lasts, and what it leaves when it is stopped."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

from foerster.engine.native.hooks import compilations

_QUIET_SECONDS, _REDRAW_SECONDS, POLL_SECONDS = 1.0, 0.25, 0.1
_last_partial: list[Any] = []


def _can_redraw() -> bool:
    """Whether stderr is a terminal or a notebook's cell, where a line can be written over."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class Progress:
    """A bar that appears once a run has lasted a second, unless `show` says always or never.

    A file or a pipe gets plain lines instead, each after twice the wait of the one before.
    """

    def __init__(self, show: bool | None, total: float | None, label: str, unit: str) -> None:
        self._total, self._label, self._unit, self._bar = total, label, f" {unit}", None
        self._start = time.monotonic()
        self._due = _QUIET_SECONDS if show is None else 0.0 if show else math.inf
        self._wait = max(self._due, POLL_SECONDS)

    def update(self, done: float, note: str = "") -> None:
        elapsed = time.monotonic() - self._start
        if elapsed < self._due:
            return
        from tqdm import tqdm

        if self._bar is None and _can_redraw():
            self._bar = tqdm(
                desc=self._label, total=self._total, unit=self._unit, initial=done,
                leave=False, miniters=0, mininterval=_REDRAW_SECONDS,
            )  # fmt: skip
        if self._bar is not None:
            self._bar.set_postfix_str("compiling" if compilations.count else note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif not compilations.count:  # The compiler has written a line of its own.
            line = tqdm.format_meter(
                done, self._total, elapsed, None, self._label, True, self._unit, postfix=note
            )
            print(line, file=sys.stderr, flush=True)
            self._due, self._wait = elapsed + self._wait, 2 * self._wait

    def __enter__(self) -> Progress:
        self.update(0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def begin_run() -> None:
    """Drop an earlier run's work, so that `fo.partial()` cannot pass it off as this run's."""
    _last_partial.clear()


def keep(partial: object, finished: str) -> str:
    """The message for a stopped run, whose work, unless it is None, `fo.partial()` will return."""
    _last_partial[:] = [] if partial is None else [partial]
    if partial is None:
        return f"Stopped {finished}, so fo.partial() has nothing to return."
    return f"Stopped {finished}. fo.partial() returns that work."


def partial() -> Any:
    """The finished draws of the latest run, if Ctrl-C or a failed worker stopped it."""
    if not _last_partial:
        raise ValueError(
            "No run was interrupted after it had finished any draws, or another has begun since."
        )
    return _last_partial[0]
