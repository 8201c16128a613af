"""Opening a saved posterior or stream."""

from __future__ import annotations

from dataclasses import make_dataclass
from functools import partial
from typing import Any

import foerster
from foerster.inference.stream import Stream, resume, witness
from foerster.model.fingerprint import Fingerprint, differences
from foerster.model.series import Series
from foerster.model.trace import Trace, as_model
from foerster.posterior.carried import renaming
from foerster.posterior.filtered import FilterPosterior
from foerster.posterior.particles import ParticlePosterior
from foerster.posterior.posterior import Posterior, tabulate
from foerster.storage import format1
from foerster.storage.netcdf import FilePath, Record, opened, read

_METHODS = ("NUTS", "Metropolis", "SMC", "ParticleFilter")
_PATHS = ("Tempering", "Batches")


def _cannot_run(method: object, *arguments: object) -> None:
    raise TypeError(f"{method!r} held code, which a file does not keep, so it cannot run again.")


def _method(saved: Record) -> Any:
    """The saved method or path. One that held code becomes a mere description of itself."""
    name = saved["name"]
    options = saved["options"] | {key: _method(part) for key, part in saved["parts"].items()}
    if saved["is_whole"] and name in _METHODS + _PATHS:
        return getattr(foerster.population if name in _PATHS else foerster, name)(**options)
    description = make_dataclass(name, options, namespace={"extend": _cannot_run}, frozen=True)
    description.__module__ = "saved"  # not ours, should it be saved again
    return description(**options)


def _read(path: FilePath) -> Record:
    with opened(path) as (version, file):
        if version == 1:
            return format1.read(file)
        saved = read(file["foerster"])
        if saved["kind"] == "posterior":
            places = {name: x["draws"] for name, x in saved["variables"].items()}
            saved["draws"] = {name: read(file["posterior"][x]) for name, x in places.items()}
            saved["stats"] = {name: read(file["sample_stats"][name]) for name in saved["stats"]}
        return saved


def _require_same(stored: Fingerprint, trace: Trace, has_chains: bool) -> None:
    """Refuse a trace that differs from the fingerprint, and say how."""
    faults = (format1.differences if format1.made(stored) else differences)(stored, trace)
    latents = [site.name for site in trace.with_role("latent")]
    if has_chains and not faults and latents != stored.get("latents", latents):
        faults = ["the order of latents differs, and the chains' tuning follows it"]
    if faults:
        raise ValueError(
            f"This is not the model that was saved: {'; '.join(faults[:5])}. Pass the same "
            "function with the same data and constants, or fit afresh."
        )


def _stream(saved: Record, model: object) -> Stream:
    if model is None:
        raise ValueError("A saved stream needs its model. Pass it as fo.load(path, model).")
    model, method = as_model(model), saved["method"]
    if not all(part["is_whole"] for part in method["parts"].values()):
        method = method | {"parts": {}, "is_whole": True}  # a path serves only for the first fit
    _require_same(saved["fingerprint"], witness(model, saved["first_rows"]), has_chains=False)
    if format1.made(saved["fingerprint"]):
        saved["state"] = partial(format1.stream_state, saved.copy(), _method(method))
    return resume(saved, model, _method(method))


def _posterior(saved: Record, model: object) -> Posterior:
    trace = None if model is None else as_model(model).trace()
    stored, record, method = saved["fingerprint"], saved["record"], _method(saved["method"])
    if trace is not None and stored is not None:
        _require_same(stored, trace, bool(saved["chains"]))
        if format1.made(stored) and record and "carried" in record:
            record = format1.filter_record(saved, trace, method)
        elif "signatures" in stored:
            record["carried"] = renaming(stored["signatures"], Series(trace))(record["carried"])
    table, layout = tabulate(saved, trace)
    parts = table, layout, saved["stats"], method, saved["seed"], trace
    if record is None:
        post = Posterior(*parts, saved["chains"], saved["partial"])
    else:
        particles = FilterPosterior if "filtered" in record else ParticlePosterior
        post = particles(*parts, saved["chains"], saved["partial"], record=record)
    post.fingerprint = stored
    return post


def load(path: FilePath, model: Any = None) -> Any:
    """The posterior or the stream that was saved at `path`.

    The file holds draws, labels and statistics, and no code. To predict, extend or push, pass the
    `model` as well, with the data that it had. A model that differs is refused.
    """
    saved = _read(path)
    if (kind := saved["kind"]) not in ("posterior", "stream"):
        raise ValueError(f"{path} holds a {kind} that this release cannot open. Upgrade foerster.")
    return _stream(saved, model) if kind == "stream" else _posterior(saved, model)
