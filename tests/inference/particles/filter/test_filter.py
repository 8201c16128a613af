import warnings

import numpy as np
import pytest
from scipy.stats import norm

import foerster as fo
from foerster import dist, exact
from foerster.inference import monitor
from foerster.inference.particles.resampling import SCHEMES
from tests.inference.series_models import (
    NILE,
    assert_same,
    kalman,
    last,
    nile,
    unknown_volatility,
    volatility,
)  # fmt: skip
from tests.models import EXACT, RETURNS

FIXED = EXACT["volatility_300_at_step_0.15_nu_15"]
GAPPY = np.ma.array(NILE, mask=np.isin(np.arange(100), [0, 20, 21, 22, 99]))


def fit(model, seed=1, **options):
    return fo.infer(model, fo.ParticleFilter(**options), seed=seed)


def many(model, runs, **options):
    with warnings.catch_warnings(action="ignore", category=fo.InferenceWarning):
        return [fit(model, seed, **options) for seed in range(runs)]


def agrees_with_kalman(post, name, flow=NILE):
    level = kalman(flow)
    fo.check(post, {name: last(level), "log_evidence": level.log_evidence})
    assert post.history["log_evidence_increment"].sum() == pytest.approx(post.log_evidence)


def test_volatility_with_default_settings():
    post = fit(volatility(RETURNS[-300:], 0.15, 15))
    fo.check(post, {"last": FIXED["last_volatility"], "log_evidence": FIXED["log_evidence"]})
    assert post.names == ["v", "last"]
    assert post.verdict.ok


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("flow", [NILE, GAPPY], ids=["whole", "masked"])
def test_nile_agrees_with_the_kalman_filter(flow, guided):
    agrees_with_kalman(fit(nile(flow, guided)), "level", flow)


def test_history_agrees_with_the_kalman_filter_at_every_step():
    level = kalman(GAPPY)
    wanted = [level.mean, level.sd, *(norm.ppf(p, level.mean, level.sd) for p in (0.05, 0.5, 0.95))]
    histories = [post.history for post in many(nile(GAPPY), 30)]
    found = np.array([x["level"].to_numpy().T for x in histories])
    binning = 0.01 * level.sd
    assert (abs(found.mean(0) - wanted) < 5.5 * found.std(0) / 30**0.5 + binning).all()
    steps = np.array([x["log_evidence_increment"] for x in histories])
    assert (abs(steps.mean(0) - level.log_increments) < 5.5 * steps.std(0) / 30**0.5 + 1e-9).all()
    assert (histories[0]["resampled"][1:].to_numpy() == (histories[0]["ess"][:-1] < 5000)).all()


@pytest.mark.parametrize(
    ("threshold", "scheme"), [(0, "systematic"), (0.5, "systematic"), *((1, x) for x in SCHEMES)]
)
def test_evidence_is_unbiased(threshold, scheme):
    posts = many(nile(NILE[:12]), 400, particles=30, threshold=threshold, resampling=scheme)
    ratios = np.exp([post.log_evidence - kalman(NILE[:12]).log_evidence for post in posts])
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 20
    if threshold != 0.5:
        assert (posts[0].history["resampled"] == bool(threshold)).all()


@pytest.mark.parametrize(
    ("repeats", "options"),
    [(1, {}), (20, {}), (1, {"threshold": 1}), (1, {"threshold": 1, "resampling": "multinomial"})],
)
def test_errors_match_the_scatter_over_seeds(repeats, options):
    """After 2,000 steps, every particle has the same first ancestor."""
    random = np.random.default_rng(0)
    flow = (
        1000 + random.normal(0, 38, 100 * repeats).cumsum() + random.normal(0, 123, 100 * repeats)
    )
    level, runs, z = kalman(flow), 150, []
    for post in many(nile(flow), runs, particles=1000, **options):
        found, se = post.statistics(post["level"]), post.log_evidence_se
        z.append([
            (post.log_evidence + se**2 / 2 - level.log_evidence) / se,
            (found["mean"][0] - level.mean[-1]) / found["mcse"][0],
            (found["sd"][0] - level.sd[-1]) / found["mcse_sd"][0],
        ])  # fmt: skip
    assert (abs(np.sqrt(np.square(z).mean(0)) - 1) < 4.5 / np.sqrt(2 * runs)).all()


def test_plain_loop_resamples_between_observations():
    @fo.model
    def loop(flow):
        level = fo.sample("first", dist.Normal(1000, 500))
        for t in range(len(flow)):
            level = level + 38 * fo.sample(("z", t), dist.Normal(0, 1))
            fo.observe(("flow", t), dist.Normal(level, 123), flow[t])
        return {"level": level}

    post = fit(loop(GAPPY))
    agrees_with_kalman(post, "level", GAPPY)
    assert post.names == ["z[99]", "level"]
    assert len(post.history["z"].dropna()) == 100


def test_several_scans_and_sites_between_and_after_them():
    @fo.model
    def parts(flow):
        def year(name, level, y):
            level = fo.sample(f"level {name}", dist.Normal(level, 38))
            fo.observe(f"flow {name}", dist.Normal(level, 123), y)
            return level

        level = fo.sample("first", dist.Normal(1000, 500))
        level = fo.scan(lambda *x: year("a", *x), level, flow[:30])
        level = fo.scan(lambda *x: year("b", *x), level, flow[30:50])
        level = year("c", level, flow[50])
        path = fo.scan(lambda *x: year("d", *x), level, flow[51:99], keep=True)
        year("e", path[-1], flow[99])

    post = fit(parts(NILE))
    agrees_with_kalman(post, "level e")
    assert post.names == ["level d", "level e"]
    assert len(post.history) == 100


def test_vector_and_tuple_states():
    @fo.model
    def rivers(flows):
        def year(state, y):
            levels = fo.sample("levels", dist.Normal(state[0], 38))
            fo.observe("flows", dist.Normal(levels, 123), y)
            return levels, state[1] + 1

        first = fo.sample("first", dist.Normal(1000, 500), shape=2)
        levels, years = fo.scan(year, (first, 0), flows)
        return {"gap": levels[0] - levels[1], "years": years}

    post = fit(rivers(np.c_[NILE[50:], NILE[:49:-1]]))
    a, b = kalman(NILE[50:]), kalman(NILE[:49:-1])
    gap = a.mean[-1] - b.mean[-1], np.hypot(a.sd[-1], b.sd[-1])
    fo.check(
        post, {"levels[1]": last(b), "gap": gap, "log_evidence": a.log_evidence + b.log_evidence}
    )
    assert (post["years"] == 50).all()


def test_a_proposal_of_another_shape_than_the_prior():
    @fo.model
    def pair(y):
        x = fo.sample("x", dist.MvNormal(np.zeros(2), np.eye(2)), proposal=dist.Normal(y / 2, 1))
        fo.observe("y", dist.Normal(x, 1), y)

    y = np.array([1.0, -2.0])
    wanted = {"x": (y / 2, [0.5**0.5] * 2), "log_evidence": norm.logpdf(y, 0, 2**0.5).sum()}
    fo.check(fit(pair(y)), wanted)


def test_discrete_states():
    @fo.model
    def regimes(flow):
        def year(wet, y):
            wet = fo.sample("wet", dist.Bernoulli(0.1 + 0.8 * wet))
            fo.observe("flow", dist.Normal(850 + 200 * wet, 150), y)
            return wet

        fo.scan(year, 0.5, flow)

    answer = exact.StateGrid(
        NILE[:29],
        exact.Discrete([0, 1]),
        log_start=lambda wet: np.log([0.5, 0.5]),
        log_transition=lambda before, wet: np.log(np.where(wet == before, 0.9, 0.1)),
        log_reading=lambda y, wet: norm.logpdf(y, 850 + 200 * wet, 150),
    )
    post = fit(regimes(NILE[:29]))
    fo.check(post, {"wet": answer.last.moments(), "log_evidence": answer.log_evidence})
    assert set(post.history["wet"][["q5", "q50", "q95"]].to_numpy().ravel()) == {0, 1}


@fo.model
def constant(y, prior):
    fo.observe("y", dist.Normal(fo.sample("mu", prior), 1), y)


def test_a_model_without_steps_is_importance_sampled():
    post = fit(constant(2.0, dist.Normal(0, 1)))
    fo.check(post, {"mu": (1, 0.5**0.5), "log_evidence": norm.logpdf(2, 0, 2**0.5)})


def test_weights_far_below_the_smallest_double():
    @fo.model
    def shifted(flow):
        def year(level, y):
            level = fo.sample("level", dist.Normal(level, 38))
            fo.factor("flow", dist.Normal(level, 123).logpdf(y) - 2000)
            return level

        fo.scan(year, fo.sample("first", dist.Normal(1000, 500)), flow)

    level = kalman(NILE)
    fo.check(fit(shifted(NILE)), {"level": last(level), "log_evidence": level.log_evidence - 2e5})


def test_threads_change_no_draw():
    method = fo.ParticleFilter(40_001)
    assert_same(*(fo.infer(nile(NILE[:20]), method, seed=1, threads=n) for n in (1, 2)))


def test_ctrl_c_keeps_the_finished_steps(monkeypatch):
    def press(self, done, note=""):
        if done:
            raise KeyboardInterrupt

    monkeypatch.setattr(monitor.Progress, "update", press)
    with pytest.raises(KeyboardInterrupt, match=r"fo\.partial"):
        fit(nile(NILE), particles=2_000_000)
    post = fo.partial()
    assert post.partial
    assert 0 < len(post.history) < 100
    agrees_with_kalman(post, "level", NILE[: len(post.history)])


def test_saved_posterior_keeps_its_history(tmp_path):
    post = fit(nile(NILE), particles=500)
    post.save(tmp_path / "nile.nc")
    assert_same(post, fo.load(tmp_path / "nile.nc", nile(NILE)))


def test_collapsed_static_parameter_is_refused():
    with pytest.raises(ValueError, match=r"collapsed.*'step', 'nu'.*start=post"):
        fit(unknown_volatility(RETURNS), particles=1000)
    with pytest.raises(ValueError, match=r"collapsed.*'mu'"):
        fit(constant(np.zeros(100), dist.Normal(0, 1e4)))


def test_degenerate_weights_are_reported():
    with pytest.warns(fo.InferenceWarning, match="weight fell on"):
        fit(nile(np.tile(NILE, 5)), particles=200, threshold=0)


def test_impossible_data_name_their_step():
    @fo.model
    def bounded(y):
        def step(_, y):
            x = fo.sample("x", dist.Uniform(0, 1))
            fo.observe("y", dist.Uniform(x - 1, x + 1), y)
            return x

        fo.scan(step, 0.0, y)

    with pytest.raises(ValueError, match=r"weight zero at step 2 .*'y'"):
        fit(bounded([0.5, 0.2, 7.0, 0.1]))


def test_models_that_cannot_be_filtered():
    @fo.model
    def path(y):
        x = fo.scan(lambda x, _: fo.sample("x", dist.Normal(x, 1)), 0.0, y, keep=True)
        fo.observe("y", dist.Normal(x, 1), y)

    @fo.model
    def drawn_ahead(y):
        z = fo.sample("z", dist.Normal(0, 1), shape=len(y))
        fo.observe("y", dist.Normal(fo.scan(lambda x, z: x + z, 0.0, z), 1), y[0])

    for model, message in [
        (constant(1.0, dist.Flat()), "'mu' has an improper prior"),
        (constant(None, dist.Normal(0, 1)), "observes None"),
        (path([1.0, 2.0]), "keep=True"),
        (drawn_ahead([1.0, 2.0]), "inside the step"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model)


@pytest.mark.parametrize(
    "options", [{"particles": 1}, {"resampling": "best"}, {"threshold": 2}, {"threshold": None}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fo.ParticleFilter(**options)
