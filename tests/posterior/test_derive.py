import numpy as np
import pytest

import foerster as fo
from tests.inference.particles.smc.targets import rate, thinned


@pytest.fixture(scope="module", params=[fo.Metropolis(), fo.SMC(particles=300, runs=2, moves=1)])
def post(request):
    return fo.infer(rate([4, 6, 5]), request.param, seed=1)


def test_it_runs_once_for_each_distinct_draw(post):
    seen = []
    found = post.derive(lambda draw: seen.append(draw["lam"]) or [draw["lam"], 2 * draw["lam"]])
    assert np.array_equal(found, post["lam"][..., None] * [1, 2])
    assert len(seen) == len(np.unique(post["lam"])) < post["lam"].size


def test_results_may_be_dictionaries_text_or_ragged(post):
    found = post.derive(lambda draw: {"text": f"{draw['lam']:.1f}", "n": [0] * int(draw["lam"])})
    assert found["text"][1, 3] == f"{post['lam'][1, 3]:.1f}"
    assert np.array_equal(np.vectorize(len)(found["n"]), np.floor(post["lam"]))


def test_a_failure_names_the_draw_and_loses_nothing(post):
    before = post.table.copy()
    chain, draw = np.argwhere(post["lam"] > 7)[0]
    with pytest.raises(ZeroDivisionError, match=f"chain {chain}, draw {draw},"):
        post.derive(lambda values: 1 / int(values["lam"] <= 7))
    assert np.array_equal(post.table, before)


def test_a_discrete_latent_arrives_as_a_whole_number():
    post = fo.infer(thinned(12), fo.SMC(particles=200), seed=1)
    assert np.array_equal(post.derive(lambda draw: len(range(draw["n"]))), post["n"])
