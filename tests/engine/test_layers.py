"""The engine's folders import one way, and each keeps to its own matters."""

import ast
import re
import subprocess
import sys

import pytest

from tests.models import ROOT

ENGINE = ROOT / "foerster/engine"
LAYERS = ["native", "numeric", "vm", "graph", "compile", "array"]


def imported(folder):
    """Every dotted name that the folder's files import, late and type-only ones included."""
    trees = [ast.parse(file.read_text("utf-8")) for file in (ENGINE / folder).glob("*.py")]
    return {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    }


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_those_before_it(folder):
    below = [folder] if folder == "graph" else LAYERS[: LAYERS.index(folder) + 1]
    libraries = {"numpy", *sys.stdlib_module_names}
    libraries |= {"numba", "llvmlite", "psutil"} if folder == "native" else set()
    allowed = (*(f"foerster.engine.{x}." for x in below), *(f"{x}." for x in libraries))
    assert not [name for name in imported(folder) if not f"{name}.".startswith(allowed)]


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


def test_the_files_that_the_guide_names_exist():
    guide = (ROOT / "site/guides/engine.qmd").read_text("utf-8")
    named = set(re.findall(r"`([\w/]+/(?:\w+\.py)?)`", guide))
    assert {"engine/graph/operations.py", "engine/compile/tape.py", "dist/"} <= named
    assert not [x for x in named if not ((ENGINE.parent / x).exists() or (ROOT / x).exists())]
