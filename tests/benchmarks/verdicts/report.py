"""The guide's tables, from the stored figures."""

import json
from pathlib import Path

import pandas as pd

RESULTS = Path(__file__).with_name("results.json")
GUIDE = Path(__file__).parents[3] / "site/guides/methods.qmd"
OUTCOMES = ["passed right", "passed wrong", "failed right", "failed wrong"]
_BEGIN, _END = "<!-- verdicts: written by the study -->\n", "<!-- end of verdicts -->"


def _table(rows: pd.DataFrame, bad: str, good: str, caption: str) -> str:
    """For each kind of target and each method, the `bad` outcomes out of those and the `good`."""
    methods = list(rows["method"].unique())
    groups = [*rows.groupby("kind", sort=False)]
    groups += [("**All**", rows), ("**Held out only**", rows[rows["held out"]])]
    lines = [["Targets", *methods], [":--", *["--:"] * len(methods)]]
    for kind, some in groups:
        totals = some.groupby("method")[OUTCOMES].sum()
        cells = {name: f"{x[bad]} of {x[bad] + x[good]}" for name, x in totals.iterrows()}
        lines.append([kind, *(cells.get(method, "") for method in methods)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n: {caption}\n\n"


def _misses(rows: pd.DataFrame) -> str:
    """Each method's wrong answers that passed, target by target."""
    lines = []
    for method, some in rows[rows["passed wrong"] > 0].groupby("method", sort=False):
        some = some.sort_values("passed wrong", ascending=False, kind="stable")
        runs = some[OUTCOMES].iloc[0].sum()
        counts = (f"{x['target']} ({x['passed wrong']})" for _, x in some.iterrows())
        lines.append(f"- {method}, in {runs} runs a target: {', '.join(counts)}.\n")
    return "The wrong answers that passed were on these targets.\n\n" + "".join(lines) + "\n"


def guide() -> str:
    """The guide's text, with the stored figures between its two marks."""
    rows = pd.DataFrame(json.loads(RESULTS.read_text("utf-8")))
    before, rest = GUIDE.read_text("utf-8").split(_BEGIN)
    figures = (
        _table(
            rows, "passed wrong", "failed wrong", "Wrong answers that passed, of all wrong ones."
        )
        + _table(
            rows, "failed right", "passed right", "Right answers that failed, of all right ones."
        )
        + _misses(rows)
    )
    return before + _BEGIN + "\n" + figures + rest[rest.index(_END) :]
