"""What the rest of the package needs to know of numba's compiler, or to tell it."""

from numba.core import event
from numba.core.registry import cpu_target


class _Compilations(event.Listener):
    """Counts the functions that numba is compiling, on any thread."""

    count = 0

    def on_start(self, started: event.Event) -> None:
        self.count += 1

    def on_end(self, ended: event.Event) -> None:
        self.count -= 1


compilations = _Compilations()
event.register("numba:compile", compilations)


def announce_overloads() -> None:
    """Make new overloads visible to a function that numba is typing at this moment."""
    cpu_target.typing_context.refresh()
