"""A filter is within its stated errors of Kalman's, or it says that it is not."""

import warnings

import numpy as np
import pytest

import foerster as fo
from foerster import dist, exact
from foerster.inference.particles.resampling import SCHEMES
from tests.benchmarks.verdicts import targets
from tests.inference.series_models import NILE, assert_same, kalman, last, nile, volatility
from tests.models import RETURNS

TIME = np.arange(200)


@fo.model
def walk(y, step):
    def move(x, y):
        x = fo.sample("x", dist.Normal(x, step))
        fo.observe("y", dist.Normal(x, 1), y)
        return x

    fo.scan(move, fo.sample("first", dist.Normal(0, 1)), y)


def readings(step, seed):
    random = np.random.default_rng(seed)
    return random.normal(0, step, len(TIME)).cumsum() + random.normal(size=len(TIME))


def quietly(call, *args, **options):
    with warnings.catch_warnings(action="ignore", category=fo.InferenceWarning):
        return call(*args, **options)


def warnings_of(call, *args, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*args, **options)
    return caught


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (0.03, 3.0 * (TIME >= 150)),
        (0.1, -5.0 * (TIME >= 60)),
        (0.02, 0.03 * TIME),
        (0.0005, 1.5 * (TIME >= 100)),
        (0.3, 14.0 * (TIME == 199)),
        (0.3, 14.0 * (TIME == 80)),
    ],
    ids=["shift", "early shift", "drift", "tiny noise", "last outlier", "early outlier"],
)
def test_right_or_the_verdict_fails(step, change):
    for seed in range(5):
        y = readings(step, seed) + change
        post = quietly(fo.infer, walk(y, step), fo.ParticleFilter(), seed=seed)
        level = exact.local_level(y, start=(0, np.hypot(1, step)), step=step, noise=1)
        if post.verdict.ok:
            fo.check(post, {"log_evidence": level.log_evidence})
        if post.verdict.ok or post.record["recovered"]:
            fo.check(post, {"x": last(level)})


@pytest.mark.parametrize(("step", "rows", "shift"), [(0.005, 300, 0.5), (0.01, 200, 0.7)])
def test_a_state_too_slow_for_its_data_is_right_or_fails_the_verdict(step, rows, shift):
    slow = targets.level(step, rows, shift)
    posts = [quietly(fo.infer, slow.model, fo.ParticleFilter(), seed=seed) for seed in range(8)]
    assert any("rests on few particles" in repr(post.verdict) for post in posts)
    for post in posts:
        if post.verdict.ok:
            fo.check(post, slow.answer)


def test_more_particles_follow_a_slow_state():
    slow = targets.level(0.005, 300, 0.5)
    post = fo.infer(slow.model, fo.ParticleFilter(200_000), seed=1)
    assert post.verdict.ok
    fo.check(post, slow.answer)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("particles", [1000, 10_000])
def test_healthy_runs_pass(scheme, particles):
    for model in nile(NILE), volatility(RETURNS[-300:], 0.15, 15), walk(readings(0.03, 0), 0.03):
        assert fo.infer(model, fo.ParticleFilter(particles, scheme), seed=1).verdict.ok


def test_errors_hold_while_resampling_outpaces_forgetting():
    y, runs, z = readings(0.003, 0), 40, []
    level = exact.local_level(y, start=(0, 1), step=0.003, noise=1)
    for seed in range(runs):
        post = quietly(
            fo.infer, walk(y, 0.003), fo.ParticleFilter(5000, "multinomial", 1), seed=seed
        )
        found = post.statistics(post["x"])
        z.append((found["mean"][0] - level.mean[-1]) / found["mcse"][0])
    assert abs(np.sqrt(np.square(z).mean()) - 1) < 4.5 / np.sqrt(2 * runs)


def test_a_stream_tells_of_a_loss_once_and_then_of_its_recovery(tmp_path):
    live = fo.stream(nile(NILE), seed=1)
    (told,) = warnings_of(live.push, flow=8000)
    post = quietly(live.posterior)
    assert (str(told.message), told.filename) == (repr(post.verdict), __file__)
    assert "collapsed by step 100" in str(told.message)
    for source in live, post:
        with pytest.warns(fo.InferenceWarning, match="lost its state"):
            source.forecast(3, seed=1)
    with pytest.warns(fo.InferenceWarning, match="lost its state"):
        fo.stream(post.trace.model, seed=1).push(flow=[900, 8000])

    assert not [x for flow in np.tile(NILE, 2) for x in warnings_of(live.push, flow=flow)]
    assert not warnings_of(live.forecast, 3, seed=1)
    with pytest.warns(fo.InferenceWarning, match="not trust the log evidence.*step 100.*recovered"):
        post = live.posterior()
    flow = np.r_[NILE, 8000, NILE, NILE]
    fo.check(post, {"level": last(kalman(flow))})
    batch = quietly(fo.infer, nile(flow), fo.ParticleFilter(), seed=1)
    assert_same(post, batch)
    assert post.verdict == batch.verdict

    live.save(tmp_path / "live.nc")
    assert quietly(fo.load(tmp_path / "live.nc", nile(NILE)).posterior).verdict == post.verdict
    with pytest.warns(fo.InferenceWarning, match=r"step 301 \(and first by step 100\)"):
        live.push(flow=8000)


def test_a_push_whose_warning_is_an_error_leaves_the_stream_as_it_was():
    live = fo.stream(nile(NILE), seed=1)
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(fo.InferenceWarning):
            live.push(flow=8000)
    assert live.pushed == 0
    assert live.posterior().verdict.ok


def test_a_stream_that_starts_from_a_lost_filter_is_lost():
    model = nile(np.append(NILE, 8000))
    live = fo.stream(model, seed=2, start=quietly(fo.infer, model, fo.ParticleFilter(), seed=1))
    with pytest.warns(fo.InferenceWarning, match="lost its state"):
        live.push(flow=900)


def test_a_saved_stream_keeps_its_loss(tmp_path):
    live = fo.stream(model := nile(np.append(NILE, 8000)), seed=1)
    live.save(tmp_path / "live.nc")
    resumed = fo.load(tmp_path / "live.nc", model)
    assert quietly(resumed.posterior).verdict == quietly(live.posterior).verdict


def test_an_smc_stream_tells_of_a_failed_verdict_once():
    @fo.model
    def reverting(y):
        mu = fo.sample("mu", dist.Normal(0, 1))

        def move(state, y):
            fo.observe("y", dist.Normal(mu, 1), y)
            return state

        fo.scan(move, 0.0, y)

    live = fo.stream(reverting([0.1, 0.2]), fo.SMC(particles=16, runs=1), seed=1)
    (told,) = warnings_of(live.push, y=[5.0] * 10)
    assert str(told.message) == repr(quietly(live.posterior).verdict)
    assert not warnings_of(live.push, y=[5.0] * 10)
    with pytest.warns(fo.InferenceWarning, match="Do not trust"):
        live.forecast(2, seed=1)
