"""The graph stands apart from the compiler of machine code."""

import subprocess
import sys

from tests.models import ROOT

ENGINE = ROOT / "foerster/engine"


def test_a_graph_is_differentiated_without_llvm():
    code = f"""
import sys, types
sys.modules["foerster"] = package = types.ModuleType("foerster")  # whose own imports are skipped
package.__path__ = [{str(ENGINE.parent)!r}]
from foerster.engine import graph
from foerster.engine.graph import gradient, rewrite, values
x = graph.placeholder((2,))
slopes = gradient.gradient(graph.sum_all(x * x * 3), [x])
print(values.value(*rewrite.substitute(slopes, {{x: graph.constant([1, 2])}})).tolist())
print({{"numba", "llvmlite"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[6.0, 12.0]", "set()"], done.stderr
