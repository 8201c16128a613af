"""The traced array that a model computes with in place of a NumPy array."""

from __future__ import annotations

import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.views import Shared, TracingError, tracer
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node
from foerster.engine.native.memory import as_doubles

# NumPy and SciPy functions by name. `functions` and `ufuncs` fill it in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
MAX_OPERATIONS = 2_000_000  # in one run of a model's own code
_COUNTED_BY = 4096
serial_numbers = itertools.count(1)

_DTYPES = {"f": np.float64, "i": np.int64, "b": np.bool_}
# The functions whose result NumPy makes a view of their first argument.
_VIEWS = {
    "transpose", "permute_dims", "swapaxes", "moveaxis", "flip", "flipud", "fliplr", "reshape",
    "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "diagonal", "broadcast_to",
    "sliding_window_view", "split", "array_split",
}  # fmt: skip
_SUMMARIES = {
    "sum", "mean", "std", "var", "max", "min", "amax", "amin", "ptp", "average", "median",
    "quantile", "percentile", "norm", "nansum", "nanmean", "nanstd", "nanvar", "nanmax", "nanmin",
    "nanmedian", "nanquantile", "nanpercentile",
}  # fmt: skip


class Formulas:
    """The tracer for graph building that belongs to no model's own code."""

    def summary(self, name: str, result: Array) -> Array:
        return result


@contextmanager
def tracing(listener: Any = None) -> Iterator[None]:
    """Keep results symbolic, even those of constants, until the block ends."""
    token = tracer.set(listener or Formulas())
    try:
        yield
    finally:
        tracer.reset(token)


class Source:
    """A copy of what a "data" node came from. NaN stands in for `raw` where `mask` is set.

    It becomes doubles only when a formula reads it, as none does a column of labels.
    """

    def __init__(self, name: str, raw: np.ndarray, mask: np.ndarray | None) -> None:
        self.name, self.mask, self.dtype = name, mask, raw.dtype
        if raw.dtype.kind in "iu" and raw.size > 1024 and raw.min() >= 0:
            self.held = raw.astype(np.min_scalar_type(raw.max()), order="C")
        else:
            self.held = as_doubles(raw) if raw.dtype == np.float64 else raw.copy()

    @property
    def raw(self) -> np.ndarray:
        return self.held.astype(self.dtype, copy=False)

    def numbers(self) -> np.ndarray:
        numbers = self.held if self.held.dtype == np.float64 else as_doubles(self.held)
        return numbers if self.mask is None else np.where(self.mask, np.nan, numbers)


def require_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise ValueError(
            f"The model has {count:,} operations or more, and the limit is {MAX_OPERATIONS:,}. "
            "Write its loop with arrays or with fo.scan."
        )


def _library_function() -> str | None:
    """The function of SciPy or pandas that the user's code called to get here, if any."""
    frame, found = sys._getframe(), None
    while frame.f_back is not None:
        package = frame.f_globals.get("__name__", "").split(".")[:2]
        if package[0] not in ("scipy", "pandas", "numpy") and package != ["foerster", "engine"]:
            break
        code = frame.f_code
        if package[0] in ("scipy", "pandas") and "<locals>" not in code.co_qualname:
            found = f"{'.'.join(package).replace('pandas.core', 'pandas')}.{code.co_name}"
        elif package[0] == "scipy":  # a decorator, which holds the function that it wraps
            held = (frame.f_locals.get(name) for name in code.co_freevars)
            wrapped = next((f for f in held if inspect.isfunction(f)), None)
            if wrapped is not None:
                found = f"{'.'.join(wrapped.__module__.split('.')[:2])}.{wrapped.__name__}"
        frame = frame.f_back
    return found


def _refusal(use: str) -> TracingError:
    function = _library_function() or ""
    advice = (
        "Pass the Series or DataFrame to the model as an argument."
        if function.startswith("pandas")
        else "Use a distribution of foerster.dist, or fo.Block for any other Python code."
        if function.startswith("scipy.stats")
        else "Use fo.math (logsumexp, softmax, log_softmax, solve_triangular, cho_solve) or "
        "np.linalg in its place, or fo.Block for any other Python code."
        if function
        else "Use np.where for a choice, np.stack to build an array, fo.math.take to index by a "
        "latent, or fo.Block for any other Python code."
    )
    return TracingError(
        f"{function or use} needs the value of a latent (or of a row of fo.scan), which has none "
        f"while the model is traced. {advice}"
    )


def _operator(name: str, flip: bool = False) -> Callable[..., Any]:
    if flip:
        return lambda self, other: FUNCTIONS[name](other, self)
    return lambda self, *other: FUNCTIONS[name](self, *other)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(np, name)(self, *args, **options)


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: Array, other: Any) -> Array:
        result = FUNCTIONS[name](self, other)
        return self.overwrite(result) if self.shape else result  # a single number never changes

    return operate


class Array(Shared):
    """A node, with NumPy's manners.

    `axes` holds the `fo.groups` that label each axis, if any does, and `grouping` the groups whose
    codes the elements are.
    """

    __array_priority__ = __pandas_priority__ = 5000  # closed-over arrays and Series defer to us
    grouping: Any = None

    def __init__(self, node: Node, kind: str = "f", axes: tuple[Any, ...] | None = None) -> None:
        self.node, self.kind, self.axes = node, kind, axes
        self.shape, self.size, self.ndim = node.shape, node.size, len(node.shape)
        self.serial_number = next(serial_numbers)
        if not self.serial_number % _COUNTED_BY and hasattr(model := tracer.get(), "operations"):
            model.operations += _COUNTED_BY
            require_operations(model.operations)

    dtype = property(lambda self: np.dtype(_DTYPES[self.kind]))
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    values = iloc = property(lambda self: self)

    def like(self, node: Node, axes: tuple[Any, ...] | None = None) -> Array:
        """These elements in another arrangement."""
        result = Array(node, self.kind, axes if axes and any(a is not None for a in axes) else None)
        result.grouping = self.grouping
        return result

    def concrete(self, use: str) -> np.ndarray:
        """The value, which data have and latents do not."""
        if not self.node.known:
            raise _refusal(use)
        array = value(self.node)
        return array.astype(self.dtype if np.isfinite(array).all() else np.float64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        use = "np.array([...]), out[i] = ... or a function that converts to a NumPy array"
        array = np.asarray(self.concrete(use), dtype)
        is_shared = self.shape and not copy and array.dtype == self.dtype and self.grouping is None
        return self.lend(array) if is_shared else array

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if not all(isinstance(out, Array) for out in options.get("out", ())):
            raise TracingError(
                f"np.{ufunc.__name__} cannot write into a plain NumPy array. Write a = a + b."
            )
        if options.keys() == {"out"} and ufunc.nout == 1:
            return options["out"][0].overwrite(as_array(getattr(ufunc, method)(*args)))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name in FUNCTIONS and not ("out" in options or (options and method == "__call__")):
            return FUNCTIONS[name](*args, **options)
        return on_host(name, getattr(ufunc, method), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if function is np.linalg.trace or function is np.linalg.diagonal:  # these use other axes
            name = f"linalg.{name}"
        if name in FUNCTIONS and _accepts(FUNCTIONS[name], args, options):
            result = _sharing_as_numpy(function, FUNCTIONS[name](*args, **options), args, options)
        else:
            result = on_host(name, function, args, options)
        if name not in _SUMMARIES or not isinstance(result, Array) or not result.node.known:
            return result
        if hasattr(np, f"nan{name}") and _is_masked(self):  # as np.ma does, skip what is masked
            result = on_host(name, getattr(np, f"nan{name}"), args, options)
        position = 2 if "quantile" in name or "percentile" in name or name == "norm" else 1
        axis = args[position] if len(args) > position else options.get("axis")
        axes = np.atleast_1d(0 if axis is None else axis) % max(self.ndim, 1)
        model = tracer.get()
        return model.summary(name, result) if self.ndim and 0 in axes and model else result

    def __getattr__(self, name: str) -> Any:
        if name in ("node", "kind") and self._memory is not None:
            self.refresh()
            return vars(self)[name]
        if (
            name.startswith("_")
            or name == "resize"
            or not callable(getattr(np.ndarray, name, None))
        ):
            raise AttributeError(
                f"A model's arrays are positional and NumPy-like, and have no .{name}. "
                "Use NumPy's functions, or prepare the column before passing it to the model."
            )
        method = getattr(np.ndarray, name)
        return lambda *args, **options: on_host(name, method, (self, *args), options)

    def __getitem__(self, key: Any) -> Array:
        items = key if type(key) is tuple else (key,)
        if not self.axes and all(type(at) is int for at in items) and (part := self.drafted(key)):
            result = Array(part, self.owner.kind)
        else:
            result = FUNCTIONS["getitem"](self, key)
        if not result.shape or any(isinstance(at, list) or getattr(at, "ndim", 0) for at in items):
            return result
        is_fixed = all(at.node.known for at in items if isinstance(at, Array))
        return result.sharing(self, operator.itemgetter(key) if is_fixed else None)

    def __setitem__(self, key: Any, new: Any) -> None:
        indexes: list[Node] = []

        def concrete(index: Array) -> np.ndarray:
            indexes.append(index.node)
            found = index.concrete("Assigning at an index")
            is_whole = index.kind == "f" and (found == np.floor(found)).all()
            return found.astype(np.intp) if is_whole else found

        key, new = _replace_arrays(key, concrete), as_array(new)
        new = new != 0 if (self.owner.kind, new.kind) == ("b", "i") else new
        self.write(new, key, tuple(x for x in indexes if x.shape))

    def overwrite(self, result: Array) -> Array:
        """This array, with the result of an operation in place of its elements."""
        if np.broadcast_shapes(result.shape, self.shape) != self.shape:
            raise ValueError(
                f"A result of shape {result.shape} cannot be written in place into shape "
                f"{self.shape}. Write a = a + b in place of a += b."
            )
        self.write(result)
        self.axes = result.axes if result.axes and result.shape == self.shape else self.axes
        return self

    def write(self, new: Shared, key: Any = ..., indexes: tuple[Node, ...] = ()) -> None:
        if getattr(self.owner, "grouping", None) is not None:
            raise TracingError("The codes of fo.groups cannot be written to. Build a new array.")
        super().write(new, key, indexes)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single number has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        require_operations(len(self))
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.concrete("`if`, `and`, `or`, min() or max()"))

    def __float__(self) -> float:
        return float(self.concrete("float(), a function of `math` or out[i] = ...").item())

    def __int__(self) -> int:
        return int(self.concrete("int()").item())

    def __index__(self) -> int:
        number = self.concrete("Indexing a list or a plain NumPy array")
        if number.ndim or self.kind == "b" or number != number // 1:
            raise TypeError(f"{number} is not a whole number.")
        return int(number)

    def __hash__(self) -> int:
        return hash(self.concrete("A dictionary key").item())

    def __format__(self, spec: str) -> str:
        return format(self.concrete("")[()], spec) if self.node.known else repr(self)

    def __repr__(self) -> str:
        return (
            str(self.concrete("")) if self.node.known else f"<traced array of shape {self.shape}>"
        )

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self)) if digits is None else np.round(self, digits)

    def item(self) -> Any:
        return self.concrete(".item()").item()

    def tolist(self) -> Any:
        return self.concrete(".tolist()").tolist()

    def copy(self) -> Array:
        result = Array(self.node, self.kind, self.axes)
        result.grouping = self.grouping
        return result

    __copy__ = copy

    def flatten(self, *order: Any) -> Array:
        return self.ravel(*order).copy()

    def to_numpy(self, dtype: Any = None) -> Array:
        return self.copy().sharing(self) if dtype is None else self.astype(dtype)

    def astype(self, dtype: Any) -> Array:
        kind = np.dtype(dtype).kind.replace("u", "i")
        if kind == "b":
            return self != 0
        whole = FUNCTIONS["trunc"](self) if (kind, self.kind) == ("i", "f") else self
        return Array(whole.node, kind, self.axes)

    def reshape(self, *shape: Any) -> Array:
        return self._moved_by(np.reshape, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        return self._moved_by(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def _moved_by(self, function: Callable[..., Any], argument: Any) -> Array:
        return self.__array_function__(function, (), (self, argument), {})

    sum, mean, std, var, prod = map(_method, ("sum", "mean", "std", "var", "prod"))
    max, min, all, any, dot = map(_method, ("max", "min", "all", "any", "dot"))
    cumsum, cumprod, clip, take = map(_method, ("cumsum", "cumprod", "clip", "take"))
    squeeze, swapaxes, repeat = map(_method, ("squeeze", "swapaxes", "repeat"))
    diagonal, trace, median, abs = map(_method, ("diagonal", "trace", "median", "abs"))
    round, argmax, argmin, argsort = map(_method, ("round", "argmax", "argmin", "argsort"))
    ravel = _method("ravel")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __iadd__, __isub__, __imul__ = map(_in_place, ("add", "subtract", "multiply"))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, ("divide", "floor_divide", "remainder"))
    __ipow__, __imatmul__ = map(_in_place, ("power", "matmul"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("absolute")
    __invert__ = _operator("invert")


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
    rest = _replace_arrays(args[1:], Array.copy)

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


def _is_masked(x: Array) -> bool:
    """Whether known data have gaps that come from a mask."""
    return bool(np.isnan(value(x.node)).any()) and any(
        node.op == "data" and node.attr.mask is not None for node in graph.order([x.node])
    )


def _replace_arrays(tree: Any, how: Callable[[Array], Any]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_replace_arrays(item, how) for item in tree)
    return how(tree) if isinstance(tree, Array) else tree


def on_host(name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Hand a function that the engine lacks to NumPy, which is possible on data alone."""
    given: list[tuple[Array, np.ndarray]] = []

    def concrete(x: Array) -> np.ndarray:
        given.append((x, x.concrete(f"{name}, which the engine cannot trace in this form,")))
        return given[-1][1]

    plain_args = _replace_arrays(args, concrete)
    plain_options = {key: _replace_arrays(option, concrete) for key, option in options.items()}
    result, sources = function(*plain_args, **plain_options), tuple(x.node for x, _ in given)

    def traced(part: np.ndarray | np.generic) -> Array:
        node = graph.with_value("host", np.array(part, np.float64, order="C"), sources, name)
        return Array(node, part.dtype.kind.replace("u", "i"))

    for (x, array), node in zip(given, sources):
        # A function that works in place could have changed other data, if it left these alone.
        is_target = array is plain_options.get("out") or (result is None and x is args[0])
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


def data(name: str, raw: np.ndarray, mask: np.ndarray | None = None) -> Array:
    """Numbers as a known array that remembers the argument it came from."""
    node = Node("data", (), raw.shape, Source(name, raw, mask))
    node.known = True
    return Array(node, raw.dtype.kind.replace("u", "i"))


def as_array(x: Any) -> Array:
    """Anything that a model may put in a formula."""
    if isinstance(x, Array):
        return x
    if isinstance(x, float):
        return Array(graph.constant(x))
    if isinstance(x, int):
        return Array(graph.constant(x), "b" if isinstance(x, bool) else "i")
    if isinstance(x, (list, tuple)) and any(isinstance(e, (Array, list, tuple)) for e in x):
        return FUNCTIONS["stack"](x)
    if x is None:
        raise TypeError("Expected numbers, and got None.")
    if isinstance(x, np.ma.MaskedArray):
        return data("a masked array", x.data, np.ma.getmaskarray(x).copy())
    raw = with_gaps_as_nan(np.asarray(x))
    if raw.dtype.kind not in "fiub":
        items = raw.ravel().tolist() if raw.dtype.kind in "OUS" else []
        odd = [item for item in items if not isinstance(item, Number)] or [raw.dtype]
        example = next((item for item in odd if not str(item).replace(".", "").isdigit()), odd[0])
        what = f"text (such as {example!r})" if isinstance(example, (str, bytes)) else example
        advice = (
            "for example to days since a date"
            if raw.dtype.kind in "mM" or hasattr(example, "isoformat")
            else "for example with pd.to_numeric"
        )
        raise TypeError(
            f"{getattr(x, 'name', None) or 'This value'} is {what}, not numbers. Convert it first, "
            f"{advice}, or use fo.groups if it holds labels."
        )
    if getattr(type(x), "is_argument", False):
        return data(x.name, raw)
    return Array(graph.constant(raw), raw.dtype.kind.replace("u", "i"))


def with_gaps_as_nan(raw: np.ndarray) -> np.ndarray:
    """An array of objects with NaN for None and pandas' gaps, and as numbers if all of them are."""
    if raw.dtype.kind != "O":
        return raw
    pandas = sys.modules.get("pandas")
    gaps = {id(None), id(pandas.NA), id(pandas.NaT)} if pandas else {id(None)}
    items = [np.nan if id(item) in gaps else item for item in raw.ravel().tolist()]
    if not all(isinstance(item, (Number, np.bool_)) for item in items):
        return np.fromiter(items, object, len(items)).reshape(raw.shape)
    found = np.array(items).reshape(raw.shape)
    return found.astype(np.float64) if found.dtype.kind == "O" else found


def plain(x: Array) -> Any:
    """`x` itself inside a model; outside, its value as NumPy would give it."""
    return x if tracer.get() is not None or not x.node.known else value(x.node).copy()[()]


def as_shape(shape: Any) -> graph.Shape:
    several = isinstance(shape, (tuple, list)) or getattr(shape, "ndim", 0) > 0
    return tuple(map(operator.index, shape if several else (shape,)))
