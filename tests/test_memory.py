"""A fit holds at most twice its data beside the caller's arrays, however many rows there are."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import foerster as fo
from tests.benchmarks import datasets, suite

pytestmark = pytest.mark.filterwarnings("ignore:Do not trust")


def regression(rows):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(rows, 3)), "y": rng.normal(size=rows)}


def homes(rows):
    rng = np.random.default_rng(0)
    county, floor = rng.integers(85, size=rows), rng.integers(2, size=rows)
    return {"county": county, "floor": floor, "log_radon": rng.normal(size=rows)}


def frame(rows):
    data = datasets.logistic(rows, 4)
    return data | {"x": pd.DataFrame(data["x"])}


CASES = {
    "blocks of a matrix": (suite.logistic, lambda rows: datasets.logistic(rows, 4)),
    "a DataFrame": (suite.logistic, frame),
    "groups": (suite.crossed, datasets.crossed),
    "least squares": (suite.arK, regression),
    "repeated rows": (suite.radon, homes),
}


@pytest.mark.parametrize("name", CASES)
def test_peak_memory_grows_by_at_most_twice_the_data(name):
    model, make = CASES[name]

    def sizes(rows):
        data = make(rows)
        tracemalloc.start()
        fo.infer(model(**data), fo.NUTS(1, 0, chains=1, max_depth=1), seed=1, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, 8 * sum(x.size for x in data.values())])

    sizes(1000)  # loads the kernels
    peak, data = sizes(1 << 20) - sizes(1 << 18)
    assert peak <= 2 * data
