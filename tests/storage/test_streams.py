"""A saved filter goes on from named values, however its model is spelt."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import foerster as fo
from foerster import dist
from tests.inference.series_models import assert_same
from tests.storage import saved_models as m
from tests.storage.saved_models import Y

pytestmark = pytest.mark.filterwarnings("ignore::foerster.InferenceWarning")
FILTER = fo.ParticleFilter(700)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live.nc"


def future(model):
    return {"day": m.DAYS[:2]} if model is m.lagged else {}


@pytest.mark.parametrize("name", m.STREAMS)
def test_a_stream_goes_on_alike_in_either_spelling(path, name):
    model, pushed, from_fit = m.STREAMS[name]
    start = fo.infer(m.bound(model), fo.NUTS(draws=200), seed=1) if from_fit else None
    live = fo.stream(m.bound(model), FILTER, seed=3, start=start)
    live.push(**m.rows(model, 6, 6 + pushed))
    live.save(path)
    fo.load(path, m.bound(model)).save(path)
    same, other = (fo.load(path, m.bound(model, other=x)) for x in (False, True))
    for one in (live, same, other):
        one.push(**m.rows(model, 6 + pushed, 9 + pushed))
    assert_same(same.posterior(), live.posterior())
    np.testing.assert_allclose(other.posterior().table, live.posterior().table, 1e-9)
    history = other.history
    if model is m.trending:
        history = history.rename(columns={"state0": "state1", "state1": "state0"})
    pd.testing.assert_frame_equal(history, live.history, check_like=True, rtol=1e-7)


@pytest.mark.parametrize("model", m.SERIES)
def test_a_filters_posterior_forecasts_alike_in_either_spelling(path, model):
    live = fo.stream(m.bound(model), FILTER, seed=3)
    live.push(**m.rows(model, 6, 10))
    live.posterior().save(path)
    fo.load(path).save(path)
    expected = live.forecast(2, seed=1, **future(model))["y"]
    for other in (False, True):
        found = fo.load(path, m.bound(model, other=other)).forecast(2, seed=1, **future(model))
        np.testing.assert_allclose(found["y"], expected, 1e-9 * other)


def test_latents_states_and_recent_rows_are_named_variables(path):
    live = fo.stream(m.bound(m.lagged), FILTER, seed=3)
    live.push(**m.rows(m.lagged, 6, 10))
    live.save(path)
    state = xr.load_datatree(path)["foerster/state"]
    assert list(state["carried"].data_vars) == ["effects", "state 0 of scan 0"]
    assert state["latents/x"].shape == (700, 1)
    assert state["recent/y"].values.tolist() == Y[8:10].tolist()


def trend(y, pack, unpack, carry_sd=False):
    @fo.model
    def model(y):
        sd = fo.sample("sd", dist.Gamma(20, 60))

        def step(state, y):
            level, slope = unpack(state[0])
            z = fo.sample("z", dist.Normal(0, state[1] if carry_sd else sd), shape=2)
            m.noisy("y", level + z[0], y)
            return pack(level + slope + z[0], 0.9 * slope + z[1] / 9), state[1]

        fo.scan(step, (pack(8.0, 8.0), sd if carry_sd else None), y)

    return model(y)


PAIR = (lambda *x: x), (lambda x: x)


@pytest.mark.parametrize(
    "arrangement",
    [
        (lambda a, b: np.stack([b, a]), lambda x: (x[1], x[0])),
        (lambda a, b: {"slope": b, "level": a}, lambda x: (x["level"], x["slope"])),
        (*PAIR, True),
    ],
)
def test_a_state_may_be_arranged_another_way(path, arrangement):
    live = fo.stream(trend(Y[:1], *PAIR), FILTER, seed=1)
    live.save(path)
    other = fo.load(path, trend(Y[:1], *arrangement))
    np.testing.assert_allclose(other.forecast(3, seed=1)["y"], live.forecast(3, seed=1)["y"], 1e-9)


def test_a_state_of_other_quantities_is_refused(path):
    fo.stream(trend(Y[:1], *PAIR), FILTER, seed=1).save(path)
    with pytest.raises(ValueError, match="'state 1 of scan 0' from step to step.*nothing like it"):
        fo.load(path, trend(Y[:1], lambda a, b: (a, a + b), lambda x: (x[0], x[1] - x[0])))


@pytest.mark.parametrize("method", [FILTER, fo.SMC(particles=100)])
def test_a_stream_that_began_on_no_rows_knows_its_model(path, method):
    def level(sd):
        @fo.model
        def model(y):
            mu = fo.sample("mu", dist.Normal(8, 1))

            def step(state, y):
                fo.observe("y", dist.Normal(mu, sd), y)
                return state

            fo.scan(step, 0.0, y)

        return model([])

    live = fo.stream(level(1), method, seed=1)
    live.save(path)
    live.push(y=np.ma.array(Y[:3], mask=[0, 1, 0]))
    live.save(path)
    fo.load(path, level(1)).save(path)
    resumed = fo.load(path, level(1))
    for one in (live, resumed):
        one.push(y=Y[3])
    assert np.array_equal(resumed.posterior().table, live.posterior().table)
    with pytest.raises(ValueError, match="density of site 'y' has changed"):
        fo.load(path, level(2))


def test_labels_of_every_type_go_on_under_smc(path):
    model = m.labelled(**m.labelled_rows(0, 4))
    live = fo.stream(model, fo.SMC(particles=100), seed=1)
    live.push(**m.labelled_rows(4, 6))
    live.save(path)
    resumed = fo.load(path, model)
    for one in (live, resumed):
        one.push(**m.labelled_rows(6, 8))
    assert resumed.posterior().summary().equals(live.posterior().summary())
    assert resumed.history.equals(live.history)
