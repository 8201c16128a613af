"""Run the study, and write its figures to results.json and to the guide.

Methods that are named on the command line are run alone, and the others keep their figures.
"""

import json
import sys
import warnings
from collections import Counter

import foerster as fo
from tests.benchmarks.verdicts import report
from tests.benchmarks.verdicts.targets import HELD_OUT, TUNED, Target

RUNS = {"NUTS": 20, "Metropolis": 20, "SMC": 8, "ParticleFilter": 20}  # on each target
FIRST_SEED = 3000  # lower seeds are for development, so that these stay fresh


def outcome(target: Target, method: str, seed: int) -> str:
    """The verdict of one fit under the method's defaults, and whether its answer was right."""
    with warnings.catch_warnings(action="ignore", category=fo.InferenceWarning):
        post = fo.infer(target.model, getattr(fo, method)(), seed=seed, progress=False)
    answer = dict(target.answer)
    if method in ("NUTS", "Metropolis"):
        del answer["log_evidence"]
    verdict = "passed" if post.verdict.ok else "failed"
    try:
        fo.check(post, answer, target.derive(post))
    except fo.CheckError:
        return f"{verdict} wrong"
    return f"{verdict} right"


def main() -> None:
    rows, chosen = [], sys.argv[1:] or RUNS
    stored = {(x["target"], x["method"]): x for x in json.loads(report.RESULTS.read_text("utf-8"))}
    for is_held_out, kinds in enumerate((TUNED, HELD_OUT)):
        for kind, makers in kinds.items():
            for name, make in makers.items():
                target = make()
                for method in target.methods:
                    if method not in chosen:
                        rows.append(stored[name, method])
                        continue
                    seeds = range(FIRST_SEED, FIRST_SEED + RUNS[method])
                    counts = Counter(outcome(target, method, seed) for seed in seeds)
                    print(f"{kind}, {name}, {method}: {dict(counts)}", flush=True)
                    row = {"kind": kind, "target": name, "held out": bool(is_held_out)}
                    rows.append(row | {"method": method} | {x: counts[x] for x in report.OUTCOMES})
    report.RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", "utf-8")
    report.GUIDE.write_text(report.guide(), "utf-8")


if __name__ == "__main__":
    main()
