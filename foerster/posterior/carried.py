"""Knowing a scan's states by what they compute, however a model arranges them.

A state has no name of its own, and a rewrite may move it within a tuple or into a vector. Its
signature is its path over a few steps in which every latent takes values fixed by its name.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node, Shape, rewrite
from foerster.model.fingerprint import scattered
from foerster.model.interpret import Interpreter, Record, observed
from foerster.model.series import Series, step_reads, used_rows
from foerster.model.trace import Scan, Site

Named = dict[str, np.ndarray]
_STEPS = 16  # more than most lags, and too few for chaos to magnify rounding past the tolerance
_TOLERANCE, _ROUNDING = 1e-6, 1e-13  # of a path, relative to its size


def _made_up(site: Site, shape: Shape) -> Node:
    """Values in (0.1, 0.9), which nearly every formula takes, or else zeros and ones."""
    shares = (scattered(math.prod(shape)) + zlib.crc32(ascii(site.name).encode()) / 2**32) % 1
    numbers = 0.1 + 0.8 * shares.reshape(shape)
    return graph.constant(numbers.round() if site.dist.support.discrete else numbers)


def signatures(series: Series) -> Named:
    """An array (element, step) for each carried value. A path is flat once its scan is over."""
    rows: dict[Node, Node] = {}

    def made_up(site: Site, at: Interpreter) -> Record:
        if not site.steps:
            return {}
        step = graph.placeholder(site.shape[1:])
        rows[step] = _made_up(site, (*step.shape, _STEPS))
        return {"value": at.this_step(step)}

    at, ends, paths = Interpreter(made_up, observed, series.last_states), dict[Node, Node](), {}
    for item in series.trace.items[: series.trace.items.index(series.scans[-1]) + 1]:
        if not isinstance(item, Scan):
            at.run([item])
            if item.role == "latent":
                ends[item.result.node] = _made_up(item, item.shape)
            continue
        for row in used_rows(item, step_reads(item)):
            data = value(item.rows[row])[:_STEPS] if item.length else np.ones(1)
            rows[row] = graph.batch_last(graph.constant(np.resize(data, (_STEPS, *row.shape))))
        at.run(item.items)
        formulas = list(map(at.node, [*item.following, *item.starts.values()]))
        formulas, count = rewrite.substitute(formulas, dict(ends)), len(item.starts)
        histories = rewrite.recur(
            dict(zip(item.starts, formulas[count:])), formulas[:count], rows, _STEPS
        )
        paths = dict(zip(item.starts, map(value, histories)))
        ends |= {state: graph.constant(path[..., -1]) for state, path in paths.items()}
    flat = {x: value(ends[x])[..., None].repeat(_STEPS + 1, -1) for x in series.carried.values()}
    return {n: (flat | paths)[x].reshape(-1, _STEPS + 1) for n, x in series.carried.items()}


def _gaps(saved: np.ndarray, paths: np.ndarray) -> np.ndarray:
    saved, paths = (np.nan_to_num(x, nan=-math.pi).clip(-1e150, 1e150) for x in (saved, paths))
    return np.abs(saved - paths).max(-1) / (np.abs(paths).max(-1) + 1e-300)


def renaming(saved: Named, series: Series) -> Callable[[Named], Named]:
    """From arrays (..., element) under the `saved` names to those that this series carries.

    An array that is absent counts as NaN.
    """
    every = np.concatenate([np.empty((0, _STEPS + 1)), *saved.values()])
    ends = np.cumsum([len(x) for x in saved.values()])
    spans = {name: np.arange(end - len(x), end) for (name, x), end in zip(saved.items(), ends)}
    sources = {}
    for name, paths in signatures(series).items():
        own = spans[name].copy() if name in saved and len(saved[name]) == len(paths) else None
        misses = np.full(len(paths), np.inf) if own is None else _gaps(saved[name], paths)
        sources[name] = np.zeros(len(paths), np.intp) if own is None else own
        for element in np.flatnonzero(misses > _ROUNDING):
            gaps = _gaps(every, paths[element])
            nearest = np.flatnonzero(gaps <= 2 * gaps.min(initial=np.inf) + _ROUNDING)
            keeps_place = own is not None and own[element] in nearest
            if gaps.min(initial=np.inf) > _TOLERANCE or (len(nearest) > 1 and not keeps_place):
                raise ValueError(
                    f"The model carries {name!r} from step to step, and the file holds "
                    f"{'several values' if gaps.min(initial=np.inf) <= _TOLERANCE else 'nothing'} "
                    "like it. Keep the quantities in the scan's state that were there when it was "
                    "saved. Their order is free."
                )
            sources[name][element] = sources[name][element] if keeps_place else nearest[0]

    def rename(arrays: Named) -> Named:
        outer = next(iter(arrays.values())).shape[:-1] if arrays else ()
        pieces = [arrays.get(n, np.full((*outer, len(x)), np.nan)) for n, x in saved.items()]
        whole = np.concatenate([np.empty((*outer, 0)), *pieces], axis=-1)
        return {name: whole[..., places] for name, places in sources.items()}

    return rename
