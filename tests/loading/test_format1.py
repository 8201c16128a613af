"""The files that release 0.3.0 wrote open whole and go on."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import foerster as fo
from foerster.loading import format1
from tests.storage import saved_models as m
from tests.storage.saved_models import Y

pytestmark = pytest.mark.filterwarnings("ignore::foerster.InferenceWarning")
FOLDER = Path(__file__).with_name("format_1")
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


@pytest.fixture
def old(tmp_path):
    def unpacked(name):
        path = tmp_path / f"{name}.nc"
        path.write_bytes(gzip.decompress((FOLDER / f"{name}.nc.gz").read_bytes()))
        return path

    return unpacked


def history_of(live, is_swapped):
    history = live.history
    swapped = history.rename(columns={"state0": "state1", "state1": "state0"})
    return swapped[history.columns] if is_swapped else history


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("name", m.STREAMS)
def test_a_filters_stream_goes_on_in_either_spelling(old, name, other):
    model, pushed, _ = m.STREAMS[name]
    fo.load(path := old(name), m.bound(model, other=other)).save(path)
    live, is_swapped = fo.load(path, m.bound(model, other=other)), other and model is m.trending
    assert live.pushed == pushed
    np.testing.assert_array_equal(
        history_of(live, is_swapped).astype(float), EXPECTED[f"{name} history"]
    )
    np.testing.assert_allclose(live.posterior().table[0, :20], EXPECTED[f"{name} now"], 1e-9)
    live.push(**m.rows(model, 6 + pushed, 8 + pushed))
    history, then = history_of(live, is_swapped)[-2:], EXPECTED[f"{name} next"]
    means = np.flatnonzero(history.columns.get_level_values(1) == "mean")
    errors = then[:, means + 1] * np.sqrt(2 / then[:, [-3]])  # of a gap between two runs
    gaps = history.to_numpy(float)[:, means] - then[:, means]
    assert np.nanmax(np.abs(gaps) / errors) < 5


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("model", [m.trending, m.lagged])
def test_a_filters_posterior_forecasts_as_its_stream_does(old, model, other):
    rows = {"day": m.DAYS[:2]} if model is m.lagged else {}
    fo.load(path := old(f"{model.__name__}_posterior")).save(path)  # still without names
    post, live = (
        fo.load(path, m.bound(model, other=other)),
        fo.load(old(model.__name__), m.bound(model)),
    )
    np.testing.assert_array_equal(post.history.astype(float), EXPECTED[f"{model.__name__} history"])
    found, expected = (x.forecast(2, seed=1, **rows)["y"] for x in (post, live))
    np.testing.assert_allclose(found, expected, 1e-9)


def test_the_recent_rows_get_their_names_and_labels_back(old):
    recent = fo.load(old("lagged"), m.bound(m.lagged, other=True)).posterior().record["recent"]
    assert {k: x.tolist() for k, x in recent.items()} == {"y": [*Y[10:12]], "day": ["tue", "wed"]}


def test_a_latent_that_the_filter_let_go_is_found_through_the_lineage(old):
    fo.load(path := old("between_loops"), m.between_loops(Y[:14])).save(
        again := path.with_stem("new")
    )
    with h5py.File(path) as file:
        store = format1.read(file)["state"]["store"]
    sd = np.exp(xr.load_datatree(again)["foerster/state/carried/log_sd"].values.T)
    assert np.isclose(store, sd, 1e-12).all(axis=1).any()


def test_a_lost_state_is_found_in_the_history(old):
    verdict = fo.load(old("lost"), m.walk([*Y, 80])).posterior().verdict
    assert "collapsed by step 30" in repr(verdict)


def test_a_stream_under_smc_goes_on_with_labels_of_every_type(old):
    live = fo.load(old("labelled"), m.labelled(**m.labelled_rows(0, 4)))
    live.push(**m.labelled_rows(8, 10))
    post = live.posterior()
    assert (live.pushed, len(live.history)) == (6, 3)
    assert {name: post[name].shape for name in post} == dict.fromkeys(m.LABELS, (1, 100, 2))


@pytest.mark.parametrize("name", ["smc", "metropolis"])
def test_a_posterior_predicts_in_another_spelling(old, name):
    post = fo.load(path := old(name), m.bound(m.reverting, other=True))
    assert np.array_equal(post["x"], xr.load_datatree(path)["posterior/x"])
    assert np.array_equal(post.predict(seed=1)["last"], post["x"][..., -1])
    if name == "metropolis":
        assert np.array_equal(post.extend(5).table[:, :10], post.table)
    else:
        assert post.log_evidence == post.record["log_increment"] < 0 < post.log_evidence_se


def test_densities_that_were_inexact_do_not_keep_a_file_shut(old):
    assert fo.load(old("inexact"), m.inexact_data()).extend(1).draws == 11
    for x, count, message in [(7.4, 1e12 + 5e5, "x holds other data"), (7.5, 1e12, "count holds")]:
        with pytest.raises(ValueError, match=message):
            fo.load(old("inexact"), m.inexact([0.7, x, 20, -50, 50], [1, 0, 0, 1, 0], [count]))


@pytest.mark.parametrize("name", m.ROUNDED)
def test_a_density_may_have_become_exact(old, name):
    assert fo.load(old(name), m.rounded(name)).draws == 4
    with pytest.raises(ValueError, match="density of site 'y' has changed"):
        fo.load(old(name), m.rounded(name, 3))


@pytest.mark.parametrize("name", ["reverting", "metropolis"])
def test_data_may_differ_in_their_last_bits_only(old, name):
    fo.load(old(name), m.reverting(np.nextafter(Y[:6], 9), lambda: False))
    with pytest.raises(ValueError, match="argument y holds other data"):
        fo.load(old(name), m.reverting(Y[:6] + 1e-8 * np.eye(6)[3], lambda: False))
