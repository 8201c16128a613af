import pytest

import foerster as fo
from tests.benchmarks.verdicts import targets

pytestmark = pytest.mark.filterwarnings("ignore:Do not trust")
# The narrow mode has 90% of the mass, and its basin 3% of the prior.
SMALL_BASIN = targets.modes(20, (0.9, -4, 0.65), (0.1, 4, 1))


def test_a_mode_that_tempering_loses_is_found_and_given_its_share():
    posts = [fo.infer(SMALL_BASIN.model, fo.SMC(), seed=seed) for seed in range(3)]
    along_path = min(post.record["runs"][0]["path"][0] for post in posts)
    assert along_path < SMALL_BASIN.answer["log_evidence"] - 2
    for post in posts:
        fo.check(post, SMALL_BASIN.answer)
        assert post.verdict.ok


def test_a_thin_mode_is_climbed_to_its_top():
    thin = targets.thin_mode()
    fo.check(fo.infer(thin.model, fo.SMC(), seed=2000), thin.answer)


def test_moves_that_the_user_chose_are_kept_and_the_lack_is_reported():
    post = fo.infer(SMALL_BASIN.model, fo.SMC(particles=1000, moves=5), seed=1)
    assert "miss part of the posterior" in repr(post.verdict)


@pytest.mark.parametrize(("n", "spread"), [(9, 3), (4, 2), (2, 3)])
def test_an_extreme_funnel_is_right_or_fails_its_verdict(n, spread):
    funnel = targets.vanishing_noise(n, spread)
    post = fo.infer(funnel.model, fo.SMC(), seed=2)
    if post.verdict.ok:
        fo.check(post, funnel.answer)
    else:
        assert "neck of a funnel" in repr(post.verdict)
