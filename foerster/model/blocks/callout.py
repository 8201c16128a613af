"""A block's function as a tape calls it: from one flat array to another."""

from __future__ import annotations

import ctypes
import inspect
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted

from foerster.engine.graph import Shape
from foerster.engine.native.memory import address_of, call_address, doubles, integers
from foerster.engine.vm.machine import C_FUNCTION
from foerster.model.blocks.differences import find_wrong_slope

_POINTS_CHECKED = 4


class Argument(NamedTuple):
    """One argument, and its place in the flat input. It `varies` if it depends on a latent."""

    name: str
    shape: Shape
    dtype: str
    varies: bool
    start: int
    levels: tuple[Any, ...]  # for each axis, its labels or None

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def label(self, position: int) -> str:
        index = np.unravel_index(position - self.start, self.shape)
        names = [str(levels[i] if levels else i) for i, levels in zip(index, self.levels)]
        return f"{self.name}[{', '.join(names)}]" if names else self.name


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The names of a function's positional parameters, where it has any."""
    try:
        parameters = inspect.signature(getattr(function, "py_func", function)).parameters
    except ValueError:  # a function written in C
        return []
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def call(function: Callable[..., Any], arguments: Sequence[Argument], x: np.ndarray) -> Any:
    """The function's result on copies of the arguments in x, outside any model being traced.

    A sampler tries wild points on its way, so NumPy's warnings of overflow are only noise.
    """
    values = [x[a.start : a.stop].astype(a.dtype).reshape(a.shape)[()] for a in arguments]
    return Context().run(_quietly, function, values)


@np.errstate(all="ignore")
def _quietly(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    return function(*values)


class Function:
    """A `machine.Callout` whose output is an array of this shape."""

    value_only: Function | None = None

    def __init__(
        self,
        subject: str,
        function: Callable[..., object],
        arguments: Sequence[Argument],
        shape: Shape = (),
    ) -> None:
        self.subject, self.function = subject, function
        self.arguments, self.shape = arguments, shape
        self.input_size, self.size = max((a.stop for a in arguments), default=0), math.prod(shape)
        self.holds_gil = not is_jitted(function)
        self.checks_left = 0

    def __repr__(self) -> str:
        return self.subject

    def outputs(self, result: Any) -> list[tuple[str, int, Shape, Any, str]]:
        """Each part of a result: its name, place, shape and value, and the code to pick it."""
        return [("its result", 0, self.shape, result, "result")]

    def evaluate(self, x: np.ndarray, out: np.ndarray) -> Any:
        result = call(self.function, self.arguments, x)
        out[:] = 0.0
        for what, start, shape, part, _ in self.outputs(result):
            try:
                numbers = np.asarray(part)
            except ValueError:  # ragged
                numbers = np.asarray(None)
            if numbers.shape != shape or numbers.dtype.kind not in "fiub":
                found = f"has shape {numbers.shape}" if numbers.dtype.kind in "fiub" else None
                raise ValueError(
                    f"{self}: {what} must be {f'of shape {shape}' if shape else 'a single number'}"
                    f", but {found or f'is {part!r:.60}'}."
                )
            out[start : start + numbers.size] = numbers.ravel()
        return result

    def check(self, x: np.ndarray, out: np.ndarray) -> None:
        """Test a result, while there are `checks_left`."""

    def load(self, failures: list[BaseException]) -> Any:
        """A C function for one machine, which adds what the user's function raises to `failures`.

        Calls go through Python. Those to a numba function do so only at first and on failure.
        """
        source_type, target_type = ctypes.c_double * self.input_size, ctypes.c_double * self.size

        def through_python(source: int, target: int) -> int:
            """Make one call, and return the address of a compiled route for later ones, or 0."""
            try:
                out = np.frombuffer(target_type.from_address(target))
                x = np.frombuffer(source_type.from_address(source))
                if failures or np.isnan(x).any():
                    out[:] = math.nan
                    return 0
                result = self.evaluate(x, out)
                if self.checks_left > 0 and math.isfinite(out[0]):
                    self.check(x, out)
                    self.checks_left -= 1
                if not self.holds_gil and self.checks_left <= 0:
                    return _compile(self.function, self._source(result), len(x), len(out)).address
            except BaseException as error:
                failures.append(error)
                np.frombuffer(target_type.from_address(target))[:] = math.nan
            return 0

        return C_FUNCTION(through_python) if self.holds_gil else _Switch(through_python)

    def _source(self, result: Any) -> str:
        """The source of `evaluate` for numba, given an example of the function's result."""
        values = (
            f"x[{a.start}:{a.stop}].astype(np.{a.dtype}).reshape({a.shape})"
            if a.shape
            else f"np.{a.dtype}(x[{a.start}])"
            for a in self.arguments
        )
        stores = "".join(
            f"\n    _store(out[{start}:{start + math.prod(shape)}], np.asarray({code}), {shape})"
            if shape
            else f"\n    out[{start}] = np.asarray({code}).item()"
            for _, start, shape, _, code in self.outputs(result)
        )
        return _TEMPLATE.format(values=", ".join(values), stores=stores)


class WithGradient(Function):
    """A log density and then its gradient. The first few finite results are checked."""

    def __init__(
        self,
        subject: str,
        function: Callable[..., object],
        arguments: Sequence[Argument],
        checked: bool,
    ) -> None:
        super().__init__(subject, function, arguments)
        self.size, self.checks_left = self.input_size + 1, _POINTS_CHECKED * checked
        self.varying = [argument for argument in arguments if argument.varies]

    def outputs(self, result: Any) -> list[tuple[str, int, Shape, Any, str]]:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ValueError(f"{self} must return (value, gradients), not {result!r:.60}.")
        value, gradients = result
        keys: list[Any] = []
        if isinstance(gradients, Mapping):
            keys = [a.name for a in self.varying if a.name in gradients]
        elif isinstance(gradients, tuple) or len(self.varying) > 1:
            for listed in (self.arguments, self.varying):
                if isinstance(gradients, (tuple, list, np.ndarray)) and len(gradients) == len(
                    listed
                ):
                    keys = [place for place, a in enumerate(listed) if a.varies]
        else:
            keys = [None] * len(self.varying)
        if len(keys) != len(self.varying):
            raise ValueError(
                f"{self} must return a gradient for each of {[a.name for a in self.varying]}, as a "
                f"tuple in that order or a dict by name, not {gradients!r:.60}."
            )
        return [("the value", 0, (), value, "result[0]")] + [
            (f"the gradient in {a.name}", 1 + a.start, a.shape)
            + ((gradients, "result[1]") if key is None else (gradients[key], f"result[1][{key!r}]"))
            for a, key in zip(self.varying, keys)
        ]

    def check(self, x: np.ndarray, out: np.ndarray) -> None:
        scratch = np.empty(self.size)

        def density(point: np.ndarray) -> float:
            try:
                self.evaluate(point, scratch)
            except Exception:  # the step has left the function's domain
                return math.nan
            return scratch[0]

        if self.value_only is not None:
            self.value_only.evaluate(x, scratch)
            if not math.isclose(scratch[0], out[0], rel_tol=1e-5, abs_tol=1e-5):
                raise ValueError(
                    f"{self} gives the value {out[0]:.8g} where log_density gives {scratch[0]:.8g}."
                    " They must be the same function, constants included."
                )
        movable = np.zeros(len(x), np.bool_)
        for a in self.varying:
            movable[a.start : a.stop] = a.dtype == "float64"
        with np.errstate(all="ignore"):
            wrong = find_wrong_slope(density, x, out[1:], np.flatnonzero(movable))
        if wrong is not None:
            position, slope = wrong
            name = next(a for a in self.varying if position < a.stop).label(position)
            raise ValueError(
                f"{self}: the gradient in {name} is {out[1 + position]:.6g}, but finite "
                f"differences give {slope:.6g} (at {name} = {x[position]:.6g}). Differentiate in "
                "natural coordinates, with no Jacobian. check_gradient=False skips this check."
            )


_FAULT = -1  # as bits, a NaN that no arithmetic makes
_TEMPLATE = """
@numba.njit
def evaluate(x, out):
    result = function({values})
    out[:] = 0.0{stores}
"""
_SIGNATURE = "void(int64, int64)"


@numba.njit
def _store(out: np.ndarray, part: np.ndarray, shape: Shape) -> None:
    if part.shape != shape:
        raise ValueError
    for i, number in enumerate(part.flat):
        out[i] = number


@cache  # machines hold its address, so it must never be freed
def _compile(function: Any, source: str, input_size: int, size: int) -> Any:
    names = {"function": function, "np": np, "numba": numba, "_store": _store}
    exec(source, names)
    evaluate = names["evaluate"]

    def route(source: int, target: int) -> None:
        x, out = numba.carray(doubles(source), input_size), numba.carray(doubles(target), size)
        for number in x:
            if number != number:
                out[:] = math.nan
                return
        try:
            evaluate(x, out)
        except Exception:
            integers(target)[0] = _FAULT

    return numba.cfunc(_SIGNATURE)(route)


class _Switch:
    """A C function that takes the compiled route, and lets Python repeat a call that failed there.

    Each machine needs its own, to reach its own list of failures. Compiling one costs many
    times a small fit, so they are reused.
    """

    _spare: ClassVar[list[tuple[np.ndarray, Any]]] = []

    def __init__(self, through_python: Callable[[int, int], int]) -> None:
        try:
            routes, switch = self._spare.pop()
        except IndexError:
            routes = np.zeros(2, np.int64)
            switch = self._build(address_of(routes))
        weakref.finalize(self, self._spare.append, (routes, switch))
        self._slow = C_FUNCTION(lambda *places: routes.put(0, through_python(*places)))
        routes[:] = 0, ctypes.cast(self._slow, ctypes.c_void_p).value
        self._as_parameter_ = switch.address

    @staticmethod
    def _build(routes: int) -> Any:
        def switch(source: int, target: int) -> None:
            fast, slow = integers(routes)[0], integers(routes)[1]
            if fast:
                call_address(fast, source, target)
            if not fast or integers(target)[0] == _FAULT:
                call_address(slow, source, target)

        return numba.cfunc(_SIGNATURE)(switch)
