"""Saving a posterior or a stream."""

from __future__ import annotations

import dataclasses
from typing import Any

from foerster.model.fingerprint import fingerprint
from foerster.model.series import Series
from foerster.posterior.carried import signatures
from foerster.posterior.pointwise import holds_all_latents
from foerster.posterior.posterior import variables_of
from foerster.storage.arviz import groups_of
from foerster.storage.netcdf import FilePath, Record, as_storable, write


def _options(record: Any) -> Record:
    """A method or a path. It `is_whole` if it is one of ours and no option had to become text."""
    options, parts, is_whole = {}, {}, type(record).__module__.startswith("foerster.")
    for field in dataclasses.fields(record) if dataclasses.is_dataclass(record) else ():
        option = getattr(record, field.name)
        if dataclasses.is_dataclass(option):
            parts[field.name] = _options(option)
            is_whole &= parts[field.name]["is_whole"]
        else:
            options[field.name] = as_storable(option)
            is_whole &= options[field.name] is option
    return {"name": type(record).__name__, "options": options, "parts": parts, "is_whole": is_whole}


def save_posterior(post: Any, path: FilePath, log_likelihood: bool) -> None:
    groups, renamed = groups_of(post, log_likelihood)
    stored, record = post.fingerprint, getattr(post, "record", None)
    if post.trace is not None:
        draws = post.table[0] if holds_all_latents(post) else None
        stored = fingerprint(post.trace, draws)
        if record and record.get("carried"):
            stored["signatures"] = signatures(Series(post.trace))
    saved = {
        "kind": "posterior",
        "variables": {n: x | {"draws": renamed[n]} for n, x in variables_of(post).items()},
        "stats": list(post.stats),
        "method": _options(post.method),
        "seed": post.seed,
        "partial": post.partial,
        "chains": post.states,
        "record": record,
        "fingerprint": stored,
    }
    write(path, groups | {"foerster": saved})


def save_stream(method: object, record: Record, path: FilePath) -> None:
    write(path, {"foerster": {"kind": "stream", "method": _options(method), **record}})
