"""The speed page's figures, read from what `./run bench` stored."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bookbuild import ROOT

Figures = dict[str, Any]

RESULTS = ROOT / "tests/benchmarks/results.json"
_FOLDED = '::: {.callout-note collapse="true" icon="false"}'
_SUITE_SIZE = 14


def _number(x: float) -> str:
    """Three significant digits, with no exponent."""
    if x >= 1e6:
        return f"{_number(x / 1e6)}\u00a0million"
    return f"{float(f'{x:.3g}'):,.10g}"


def _time(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_number(seconds / size)}\u00a0{unit}"


def _table(header: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table whose columns take the width of their contents."""
    rule = [":--" if side == "l" else "--:" for side in alignment]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", ': {tbl-colwidths="false"}'])


def _rate(entry: Figures, unit: str) -> str:
    if "rate" not in entry:
        return "no result"
    return _time(entry["seconds"]) if unit == "s" else _number(entry["rate"])


def _comparison(contests: list[Figures], first: str) -> str:
    rows = []
    for contest in contests:
        unit, best, ratio = contest["unit"], contest["best"], contest["ratio"]
        title = contest["title"] + ("" if unit == "s" or first == "Model" else f", in {unit}")
        peer = _rate(contest["peers"].get(best, {}), unit)
        outcome = f"{_number(ratio)}×" + " (**slower**)" * (ratio < 1) if ratio else ""
        rows.append([title, _rate(contest["ours"], unit), peer, best or "", outcome])
    header = first, "foerster", "Best peer", "Which", "Ratio"
    return _table(header, "lrrlr", rows)


def _nuts(contests: list[Figures]) -> str:
    text = "Effective draws per second, for the worst parameter. A ratio above 1 favours foerster."
    if ratios := [contest["ratio"] for contest in contests if contest["ratio"]]:
        text += (
            f" The geometric mean over {len(ratios)} of the suite's {_SUITE_SIZE} models is "
            f"**{_number(geometric_mean(ratios))}×**. "
            f"The lowest ratio is **{_number(min(ratios))}×**, and foerster is slower on "
            f"{sum(ratio < 1 for ratio in ratios) or 'none'} of them."
        )
    return f"## NUTS\n\n{text}\n\n{_comparison(contests, 'Model')}"


def _others(contests: list[Figures]) -> str:
    return f"## Other work with a peer\n\n{_comparison(contests, 'Work')}"


def _fixed_costs(solo: Figures) -> str:
    titles = {"push": "One `push` at 1,000 particles"}
    titles["import"] = "Starting Python and `import foerster`"
    rows = [[title, _time(solo[key]["seconds"])] for key, title in titles.items() if key in solo]
    for i, (name, seconds) in enumerate(solo.get("compile", {}).get("after", {}).items()):
        title = f"… and for {name}" if i else f"Compiling the kernels for {name}, once"
        rows.append([title, _time(seconds)])
    return "## Fixed costs\n\n" + _table(("Work", "Time"), "lr", rows)


def _scaling(works: list[Figures]) -> str:
    rows = [
        [
            x["title"],
            _time(x["usual"]),
            _time(x["ten_times"]),
            f"{x['ten_times'] / x['usual']:.1f}×",
        ]
        for x in works
    ]
    table = _table(("Work (what grows)", "Usual size", "Ten times", "Growth"), "lrrr", rows)
    return f"## Ten times the size\n\n{table}"


def _memory(fits: Figures) -> str:
    rows = []
    for title, fit in fits.items():
        beyond = fit["peak"] - fit["base"] - fit["draws"] - 3 * fit["data"]
        sizes = fit["data"], fit["draws"], fit["base"], fit["peak"], max(beyond, 0)
        rows.append([title, *(f"{size / 1e6:,.1f}" for size in sizes)])
    return (
        "## Peak memory\n\nMegabytes during a NUTS fit. The base is an idle process that has "
        "already fitted radon. The rest is what the peak holds beyond that, the draws and three "
        "times the data, of which your own arrays are one. "
        "With ten times the rows, the fit is cut short.\n\n"
    ) + _table(("Model", "Data", "Draws", "Base", "Peak", "The rest"), "lrrrrr", rows)


def _tricks(path: Path) -> str:
    tricks = json.loads(path.read_text(encoding="utf-8"))["tricks"].items()
    rows = [[name[0].upper() + name[1:], f"{x['ratio']:.2f}×"] for name, x in tricks]
    return (
        "## What each trick gains\n\nThe CPU time of a whole fit on one thread with a "
        "[trick](../guides/engine.qmd#simplify) switched off, over the time with it, on a model "
        "that it serves. For the samplers' tricks it is the time per effective draw. "
        "`python -m tests.benchmarks.tricks` measures them, as the median over pairs of fits.\n\n"
    ) + _table(("Trick", "Gain"), "lr", rows)


def _remarks(entry: Figures) -> str:
    remarks = [
        f"Seed {x['seed']} missed: {x['missed']}." for x in entry.get("runs", []) if "missed" in x
    ]
    if "skipped" in entry:
        remarks.append(f"Skipped: {entry['skipped']}.")
    if "failed" in entry:
        remarks.append("It raised an error.")
    if "stopped_after" in entry:
        needed = entry.get("work_to_win")
        why = f"it needed an ESS above {_number(needed)} to win" if needed else "it could not win"
        remarks.append(f"Stopped after {_time(entry['stopped_after'])}, when {why}.")
    return " ".join(remarks)


def _every_run(contests: list[Figures]) -> str:
    blocks = ["## Every configuration"]
    for contest in contests:
        unit, rows = contest["unit"], []
        for name, entry in {"foerster": contest["ours"], **contest["peers"]}.items():
            seeds = sum("work" in run for run in entry.get("runs", []))
            figures = [_rate(entry, unit), _time(entry["seconds"])] if seeds else ["", ""]
            rows.append([name, *figures[unit == "s" :], str(seeds), _remarks(entry)])
        header = ["Contender", *[unit, "Time"][unit == "s" :], "Seeds", "Remarks"]
        table = _table(header, "l" + "r" * (len(header) - 2) + "l", rows)
        blocks.append(f"{_FOLDED}\n### {contest['title']}\n\n{table}\n:::")
    return "\n\n".join(blocks)


def _setting(results: Figures, dates: list[str]) -> str:
    machine = "{cores} cores of {processor}, with {memory_gb} GB of memory, under {system}"
    machine = machine.format(**results["hardware"])
    when = f"on {dates[0]}" if dates[0] == dates[-1] else f"between {dates[0]} and {dates[-1]}"
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"Measured {when} on {machine}. Versions at the last run: {versions}."


def speed(path: Path = RESULTS) -> str:
    """Markdown with a section for each kind of measurement that is stored."""
    if not path.exists():
        return "No results are stored. `./run bench` measures them."
    results = json.loads(path.read_text(encoding="utf-8"))
    sections = [results.get(name, {}) for name in ("nuts", "others", "solo", "scaling")]
    stored = {name: x for section in sections for name, x in section.items()}
    failed = ", ".join(f"`{name}`" for name, x in stored.items() if "failed" in x)
    nuts, others, solo, scaling = (
        {name: x for name, x in section.items() if "failed" not in x} for section in sections
    )
    memory, contests = solo.pop("memory", None), [*nuts.values(), *others.values()]
    blocks = [
        _setting(results, sorted(x["date"] for x in stored.values())),
        failed and f"**These measurements raised an error:** {failed}.",
        nuts and _nuts([*nuts.values()]),
        others and _others([*others.values()]),
        solo and _fixed_costs(solo),
        scaling and _scaling([*scaling.values()]),
        memory and _memory(memory["fits"]),
        (tricks := path.with_name("tricks.json")).exists() and _tricks(tricks),
        contests and _every_run(contests),
    ]
    return "\n\n".join(block for block in blocks if block)
