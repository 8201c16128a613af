"""Answering NumPy's calls on traced arrays: by the engine's function, or by NumPy's own on data."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.context import TracingError, intercepted
from foerster.engine.array.traced import FUNCTIONS, Array, as_array, replace_arrays
from foerster.engine.graph.values import value

# The functions whose result NumPy makes a view of their first argument.
_VIEWS = {
    "transpose", "permute_dims", "swapaxes", "moveaxis", "flip", "flipud", "fliplr", "reshape",
    "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "diagonal", "broadcast_to",
    "sliding_window_view", "split", "array_split",
}  # fmt: skip
# The reductions that skip masked data, as np.ma does, by way of their `nan` twins.
_SKIP_MASKED = {"sum", "mean", "std", "var", "max", "min", "median", "quantile", "percentile"}


def call_ufunc(ufunc: Any, method: str, /, *args: Any, **options: Any) -> Any:
    """The result of a ufunc, or of one of its methods such as `reduce`."""
    if "out" in options:
        if not all(isinstance(out, Array) for out in options["out"]):
            raise TracingError(
                f"np.{ufunc.__name__} cannot write into a plain NumPy array. Write a = a + b."
            )
        if len(options) == ufunc.nout == 1:
            return options["out"][0].overwrite(as_array(getattr(ufunc, method)(*args)))
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    is_traced = name in FUNCTIONS and not ("out" in options or (options and method == "__call__"))
    function = FUNCTIONS[name] if is_traced else partial(on_host, name, getattr(ufunc, method))
    if method == "__call__" and not ufunc.signature:
        return function(*args, **options)
    return intercepted(name, function, args, options)


def call_function(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The result of any other function of NumPy's."""
    name = function.__name__
    if function is np.linalg.trace or function is np.linalg.diagonal:  # these use other axes
        name = f"linalg.{name}"
    if name in _SKIP_MASKED and _is_masked(args[0] if args else options.get("a")):
        return on_host(name, getattr(np, f"nan{name}"), *args, **options)
    if name in FUNCTIONS and _accepts(FUNCTIONS[name], args, options):
        return _sharing_as_numpy(function, FUNCTIONS[name](*args, **options), args, options)
    return on_host(name, function, *args, **options)


def _sharing_as_numpy(function: Callable[..., Any], result: Any, args: Any, options: Any) -> Any:
    """The result of one of NumPy's functions, as a view if NumPy's own would be one."""
    name, source = function.__name__, args[0] if args else None
    if name == "broadcast_arrays":
        return tuple(y.sharing(x) if isinstance(x, Array) else y for x, y in zip(args, result))
    if name == "einsum" and len(args) == 2:
        return result.copy().sharing(args[1])
    if not isinstance(source, Array) or not (
        name in _VIEWS or (name == "diag" and source.ndim > 1)
    ):
        is_shared = isinstance(result, Array) and (result._memory or result is source)
        return result.copy() if is_shared else result
    rest = replace_arrays(args[1:], Array.copy)

    def how(whole: Any, part: int | None = None) -> Any:
        found = function(whole, *rest, **options)
        return found if part is None else found[part]

    if isinstance(result, list):
        return [x.sharing(source, partial(how, part=k)) for k, x in enumerate(result)]
    before, after = ([n for n in x.shape if n != 1] for x in (source, result))
    # Whether NumPy can join axes without a copy depends on the strides, and so does any `ravel`.
    may_copy = name == "ravel" or (name == "reshape" and len(before) > 1 and before != after)
    return result.sharing(source, None if may_copy else how)


def _accepts(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> bool:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return bool(code.co_flags & inspect.CO_VARARGS or len(args) <= code.co_argcount) and bool(
        code.co_flags & inspect.CO_VARKEYWORDS or all(name in names for name in options)
    )


def _is_masked(x: object) -> bool:
    """Whether it is known data with gaps that come from a mask."""
    if not (isinstance(x, Array) and x.node.known):
        return False
    return bool(np.isnan(value(x.node)).any()) and any(
        node.op == "data" and node.attr.mask is not None for node in graph.order([x.node])
    )


def on_host(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The result of a function that the engine lacks, from NumPy, which works on data alone."""
    given: list[tuple[Array, np.ndarray]] = []

    def concrete(x: Array) -> np.ndarray:
        given.append((x, x.concrete(f"{name}, which the engine cannot trace in this form,")))
        return given[-1][1]

    plain_args = replace_arrays(args, concrete)
    plain_options = {key: replace_arrays(option, concrete) for key, option in options.items()}
    result, sources = function(*plain_args, **plain_options), tuple(x.node for x, _ in given)

    def traced(part: np.ndarray | np.generic) -> Array:
        node = graph.with_value("host", np.array(part, np.float64, order="C"), sources, name)
        return Array(node, part.dtype.kind.replace("u", "i"))

    for (x, array), node in zip(given, sources):
        # A function that works in place could have changed other data, if it left these alone.
        is_target = array is plain_options.get("out") or (result is None and x is given[0][0])
        if is_target or not np.array_equal(array, value(node), equal_nan=True):
            x.overwrite(traced(array))

    def wrap(part: Any) -> Any:
        if not isinstance(part, (np.ndarray, np.generic)) or part.dtype.kind not in "fiub":
            return part
        for x, array in given:
            if np.may_share_memory(part, array):
                return x if part is array else traced(part).sharing(x)
        return traced(part)

    if not isinstance(result, (tuple, list)):
        return wrap(result)
    return getattr(result, "_make", tuple)(map(wrap, result))


FUNCTIONS.update(__ufunc__=call_ufunc, __function__=call_function, __host__=on_host)
