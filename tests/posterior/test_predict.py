import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster as fo
from foerster import dist
from foerster.posterior import pointwise
from tests.models import BOOK, RADON, radon

pytestmark = pytest.mark.filterwarnings("ignore:Do not trust")
RNG = np.random.default_rng(0)
GROUP, X = np.repeat(list("abcde"), 6), RNG.normal(3, 1, 30)
Y = X + np.repeat(RNG.normal(size=5), 6) + RNG.normal(size=30)


def fit(model):
    return fo.infer(model, fo.NUTS(draws=300, chains=2), seed=1)


def assert_standard_normal(z):
    assert stats.kstest(np.ravel(z), "norm").pvalue > 1e-5


@pytest.fixture(scope="module")
def post():
    return fo.infer(BOOK["radon"], fo.NUTS(draws=300), seed=1)


def test_fitted_rows_are_replicated_with_independent_noise(post):
    draws, codes = post.predict(seed=2), np.unique(RADON.county, return_inverse=True)[1]
    mean = post["alpha"][..., codes] + post["beta"][..., None] * RADON.floor.to_numpy()
    z = (draws["log_radon"] - mean) / post["sigma_y"][..., None]
    assert_standard_normal(z)
    assert len(np.unique(z)) == z.size
    assert np.array_equal(draws["alpha"], post["alpha"])


def test_groups_match_by_label_and_unseen_ones_get_one_fresh_effect(post):
    draws = post.predict(radon(["ST LOUIS", "NEW", "NEW", "OTHER"], [0, 1, 1, 0]), seed=2)
    assert draws["log_radon"].shape == (4, 300, 4)
    assert np.array_equal(draws["alpha"][..., :85], post["alpha"])
    fresh = draws["alpha"][..., 85:]
    assert_standard_normal((fresh - post["mu_a"][..., None]) / post["sigma_a"][..., None])
    beta = post["beta"]
    means = [post["alpha[ST LOUIS]"], fresh[..., 0] + beta, fresh[..., 0] + beta, fresh[..., 1]]
    assert_standard_normal((draws["log_radon"] - np.stack(means, -1)) / post["sigma_y"][..., None])


def test_the_seed_alone_decides_the_draws(post, monkeypatch):
    first = post.predict()
    monkeypatch.setattr(pointwise, "_PIECE", 1 << 40)
    assert np.array_equal(post.predict(seed=first.seed)["log_radon"], first["log_radon"])
    assert not np.array_equal(post.predict()["log_radon"], first["log_radon"])


def normal(name, shape=None):
    return fo.sample(name, dist.Normal(0, 1), shape=shape)


def scale(shape=None):
    return fo.sample("tau", dist.HalfNormal(1), shape=shape)


def correlated(g, x):
    chol = scale(2)[:, None] * fo.sample("L", dist.LKJCholesky(2, 2.0))
    effects = (normal("z", (g, 2)) @ chol.T)[g]
    return effects[:, 0] + effects[:, 1] * x


def centred_on_its_mean(g, x):
    a = fo.sample("z", dist.Normal(0, scale()), shape=g)
    return (a - a.mean())[g]


def softly_zero_sum(g, x):
    a = fo.sample("z", dist.Normal(0, scale()), shape=g)
    fo.factor("smooth", -((a[1:] - a[:-1]) ** 2))
    return a[g]


@fo.model
def grouped(effect, g, x, y=None):
    fo.observe("y", dist.Normal(effect(fo.groups(g), x), 1), y)


@pytest.mark.parametrize(
    "effect",
    [
        lambda g, x: normal("mu") + scale() * normal("z", g)[g],
        lambda g, x: (normal("mu") + normal("z", g) * np.exp(normal("log_tau")))[g],
        lambda g, x: scale() * x * normal("z", g)[g],
        correlated,
    ],
)
def test_non_centred_effects_have_a_population(effect):
    post = fit(grouped(effect, GROUP, X, Y))
    z = post.predict(grouped(effect, ["new", "a"], [1, 2]), seed=2)["z"]
    assert np.array_equal(z[:, :, :5], post["z"])
    assert_standard_normal(z[:, :, 5])


@pytest.mark.parametrize(
    "effect",
    [
        lambda g, x: normal("z", g)[g] + normal("b") * x,
        lambda g, x: normal("z", g)[g] * x + normal("b"),
        lambda g, x: normal("z", g)[g] * np.exp(-scale() * x),
        lambda g, x: normal("z", g)[g] * normal("w", g)[g],
        lambda g, x: fo.sample("z", dist.ZeroSumNormal(scale(), len(g.levels)), shape=g)[g],
        centred_on_its_mean,
    ],
)
def test_effects_without_a_population_refuse_unseen_labels(effect):
    post = fit(grouped(effect, GROUP, X, Y))
    assert post.predict(grouped(effect, ["b"], [1]))["y"].shape == (2, 300, 1)
    with pytest.raises(ValueError, match=r"\['new'\].*'z' has no fitted population"):
        post.predict(grouped(effect, ["new", "a"], [1, 2]))


def test_a_factor_is_passed_only_if_it_reads_nothing_simulated():
    model = grouped(softly_zero_sum, GROUP, X, Y)
    post = fit(model)
    assert post.predict()["y"].shape == (2, 300, 30)
    with pytest.raises(ValueError, match="factor 'smooth'"):
        post.predict(grouped(softly_zero_sum, ["new"], [1]))
    with pytest.raises(ValueError, match="factor 'smooth'"):
        fo.simulate(model)


def test_summaries_keep_their_fitted_values_even_of_an_outcome_that_is_none():
    @fo.model
    def line(x, y=None):
        a = fo.sample("a", dist.Normal(y.mean(), 2 * np.std(y)))
        mean = a + normal("b") * (x - x.mean())
        fo.observe("y", dist.Normal(mean, 1), (y - y.mean()) / y.std())
        return {"mean": mean * y.std() + y.mean()}

    post = fit(line(X, Y))
    draws = post.predict(line(X[:3]), seed=2)
    np.testing.assert_allclose(draws["mean"], post["mean"][..., :3])
    assert_standard_normal(draws["y"] - (draws["mean"] - Y.mean()) / Y.std())


def test_a_predictor_that_is_none_is_refused():
    @fo.model
    def line(x, y=None):
        fo.observe("y", dist.Normal(normal("b") * x + y.mean(), 1), y)

    with pytest.raises(ValueError, match="needs the values of x|x is masked"):
        fit(line(X, Y)).predict(line(None))


@pytest.mark.parametrize("container", [pd.DataFrame, dict])
def test_new_rows_need_no_outcome_column(container):
    @fo.model
    def line(table):
        fo.observe("y", dist.Normal(normal("b") * table["x"], 1), table["y"])

    post = fit(line(container({"x": X, "y": Y})))
    y = post.predict(line(container({"x": X[:4]})), seed=2)["y"]
    assert_standard_normal(y - post["b"][..., None] * X[:4])
    with pytest.raises(ValueError, match=r"table\['x'\]"):
        post.predict(line(container({"y": Y[:4]})))


def test_scalar_parameters_and_masked_outcomes():
    @fo.model
    def level(y=None):
        fo.observe("y", dist.Normal(normal("mu"), 1), y)

    post = fit(level(np.ma.masked_greater(Y, 3)))
    assert_standard_normal(post.predict(seed=2)["y"] - post["mu"][..., None])
    assert post.predict()["y"].shape == (2, 300, 30)
    assert post.predict(level())["y"].shape == (2, 300)


@fo.model
def autoregression(x, y=None):
    rho = fo.sample("rho", dist.Uniform(-1, 1))

    def step(last, row):
        return fo.observe("y", dist.Normal(rho * last + row[0], 1), row[1])

    fo.scan(step, 0.0, (x, y))


def test_simulated_outcomes_feed_later_sites():
    post = fit(autoregression(X, Y))
    for x, draws in [
        (X, post.predict(seed=2)),
        (X[:7], post.predict(autoregression(X[:7]), rows="apart", seed=2)),
        (X, fo.simulate(autoregression(X, Y), 500, seed=2)),
    ]:
        y = draws["y"]
        assert_standard_normal(y[..., 1:] - draws["rho"][..., None] * y[..., :-1] - x[1:])


def test_other_models_and_other_shapes_are_refused(post):
    @fo.model
    def per_row(x, y=None):
        fo.observe("y", dist.Normal(x + normal("e", len(x)), 1), y)

    with pytest.raises(ValueError, match="of the model 'radon', not 'per_row'"):
        post.predict(per_row(X))
    with pytest.raises(ValueError, match="'e' has an element for each fitted row"):
        fit(per_row(X, Y)).predict(per_row(X[:4]))
    with pytest.raises(TypeError, match="Call it with its data"):
        post.predict(radon)


def test_simulate_follows_the_prior():
    draws = fo.simulate(radon(["a", "b", "a"], [0, 0, 1]), draws=2000, seed=1)
    assert draws["log_radon"].shape == (2000, 3)
    assert_standard_normal(draws["mu_a"] / 10)
    assert_standard_normal((draws["alpha"].T - draws["mu_a"]) / draws["sigma_a"])
    assert stats.kstest(draws["sigma_y"], "expon").pvalue > 1e-5


def test_the_sites_of_a_plain_loop_stack():
    draws = fo.simulate(fo.model(lambda: [normal(("v", t)) for t in range(3)][0])(), 5)
    assert np.array_equal(draws["v"][:, 1], draws["v", 1])


def test_simulate_refuses_improper_priors_and_huge_jobs_and_marks_invalid_draws():
    with pytest.raises(ValueError, match="'a' has an improper"):
        fo.simulate(fo.model(lambda: fo.sample("a", dist.Flat()))())
    with pytest.raises(ValueError, match="GB"):
        fo.simulate(BOOK["radon"], 10**10)
    with pytest.warns(fo.InferenceWarning, match="draws of 'y' hold NaN"):
        draws = fo.simulate(fo.model(lambda: fo.observe("y", dist.Normal(0, normal("s"))))())
    assert np.array_equal(np.isnan(draws["y"]), draws["s"] < 0)
