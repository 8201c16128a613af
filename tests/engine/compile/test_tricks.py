"""Each switch of the benchmark of tricks changes the tape, and leaves the density as it is."""

import json

import numpy as np
import pytest

from foerster.engine.compile import tape
from foerster.model.joint import Joint
from tests.benchmarks import tricks

FITS = tricks.TAPE_TRICKS


@pytest.mark.parametrize("name", FITS)
def test_a_trick_changes_the_tape_and_not_the_density(name):
    trace = FITS[name].run.args[0]().trace()
    on = Joint(trace).density_tape(True)
    with FITS[name].off():
        off = Joint(trace).density_tape(True)
    assert not np.array_equal(on.code, off.code)
    thetas = np.random.default_rng(0).normal(size=(3, on.input_size)) / 3
    difference, size = on.map(thetas) - off.map(thetas), abs(on.map(thetas)).max()
    difference[:, -1] -= difference[0, -1]  # the density is only known up to a constant
    assert abs(difference).max() < 1e-10 * size


def test_every_pass_has_a_row():
    def passes():
        return {*tape.GRAPH_PASSES, *tape.TERM_PASSES, *tape.STEP_PASSES}

    always = passes()
    for trick in tricks.TRICKS.values():
        with trick.off():
            always &= passes()
    assert [function.__name__ for function in always] == ["loops_as_kernels"]  # one for each kernel


def test_the_benchmark_stores_a_ratio(tmp_path):
    tricks.main(["fusion"], seconds=0, results=tmp_path / "tricks.json")
    found = json.loads((tmp_path / "tricks.json").read_text())["tricks"]["fusion"]
    assert found.keys() == {"on", "off", "ratio", "pairs"}
