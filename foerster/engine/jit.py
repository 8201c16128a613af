"""How kernels are compiled: once per installation, without the GIL, and never stale."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (foerster[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_njit: Any = partial(cast(Any, numba.njit), error_model="numpy", no_cfunc_wrapper=True)


@cache
def _source(module: str) -> str:
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@cache
def source_digest(module: str) -> str:
    """A hash of a module and of every module of the package that it imports, at any depth."""
    reached = [module]
    for name in reached:
        for parent, names in _IMPORT.findall(_source(name)):
            children = [f"{parent}.{child}" for child in re.findall(r"\w+", names)]
            for found in [parent] if _source(parent) else children:
                if found not in reached:
                    reached.append(found)
    return hashlib.sha256("".join(map(_source, reached)).encode()).hexdigest()


@cache
def _announce() -> None:
    print("foerster: compiling its kernels, once for this installation...", file=sys.stderr)


class _Cache(FunctionCache):
    """numba's cache watches only a kernel's own file. This one watches what it inlines, too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = source_digest(function.__module__)
        self._cache_file = IndexDataCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba would first import all that it can compile, which is most of a first fit's time.
        rtsys.initialize(target_context)
        compiled = None
        with self._guard_against_spurious_io_errors():
            compiled = self._load_overload(sig, target_context)
        if compiled is None:
            target_context.refresh()
            _announce()
        return compiled


def kernel(function: Callable[..., Any], nogil: bool = True) -> Any:
    """A cached entry point that Python calls. Call it with one set of types only."""
    dispatcher = _njit(nogil=nogil)(function)
    dispatcher._cache = _Cache(function)
    return dispatcher


def brief_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that keeps the GIL, since winning it back would take longer than its own work."""
    return kernel(function, nogil=False)


def inner(function: Callable[..., Any], inline: bool = False) -> Any:
    """A function that only kernels call. It allocates nothing, so it counts no references."""
    dispatcher = _njit(no_cpython_wrapper=True, _nrt=False, forceinline=inline)(function)
    template = dispatcher.get_call_template
    # numba would compile it again for each constant that it is called with.
    dispatcher.get_call_template = lambda args, named: template(
        [numba.types.unliteral(kind) for kind in args], named
    )
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """An `inner` function of a hot loop, whose many arguments would cost more than its work."""
    return inner(function, inline=True)


def shared(function: Callable[..., Any], signature: Any) -> Any:
    """A cached C function. Kernels call it by address, so each need not compile its own copy."""
    compiled: Any = CFunc(
        function, (signature.args, signature.return_type), {}, {"error_model": "numpy"}
    )
    compiled._cache = _Cache(function)
    compiled.compile()
    return compiled
