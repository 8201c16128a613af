"""Labels and tables mean what their own library means by them, however they were typed."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import foerster as fo
from foerster import dist
from foerster.model.data import as_row, bind
from tests.inference.series_models import assert_same
from tests.model.test_inputs import NAMES, X, Y, grouped, line, using, with_gap
from tests.models import ROOT

TYPED = [" b", "a ", "c", "\xa0a\t", "b", " c "]
SIZES, ORDER = ["mid", "low", "high", "low", "mid", "high"], ["low", "mid", "high"]
RANKS = [1, 0, 2, 0, 1, 2]
FRAME = pd.DataFrame({"x": X, "y": Y, "name": NAMES})


def computed(how, *arguments):
    model = using(lambda a, v, *arguments: how(*arguments), *arguments)
    return np.asarray(model.trace().returned["value"])


def dictionary(labels, order):
    codes = [None if x is None else order.index(x) for x in labels]
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), order, ordered=True)


def encoded(labels):
    return pa.array(labels).dictionary_encode()


UNORDERED = {
    "list": list,
    "pandas": pd.Series,
    "polars": pl.Series,
    "polars Categorical": lambda x: pl.Series(x, dtype=pl.Categorical),
    "Arrow": pa.array,
    "Arrow dictionary": encoded,
    "Arrow chunks": lambda x: pa.chunked_array([encoded(x[:2]), encoded(x[2:])]),
    "pandas over Arrow": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(encoded(x))),
    "bare pandas over Arrow": lambda x: pd.arrays.ArrowExtensionArray(encoded(x)),
    "xarray": lambda x: xr.DataArray(np.array(x, object)),
}
ORDERED = {
    "pandas": lambda x, order: pd.Categorical(x, order, ordered=True),
    "Series": lambda x, order: pd.Series(pd.Categorical(x, order, ordered=True)),
    "polars Enum": lambda x, order: pl.Series(x, dtype=pl.Enum(order)),
    "Arrow": dictionary,
    "Arrow chunks": lambda x, order: pa.chunked_array(
        [dictionary(x[:2], order), dictionary(x[2:], order)]
    ),
    "pandas over Arrow": lambda x, order: pd.Series(
        pd.arrays.ArrowExtensionArray(dictionary(x, order))
    ),
    "xarray": lambda x, order: xr.Dataset({"g": ("row", pd.Categorical(x, order, True))}).g,
}
TABLES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "Arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "Arrow batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "xarray": lambda frame: frame.set_index("name").to_xarray(),
}


def each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


@fo.model
def homes(table):
    group = fo.groups(table.name)
    spread, slope = fo.sample("spread", dist.Exponential(1)), fo.sample("slope", dist.Normal())
    effect = fo.sample("effect", dist.Normal(0, spread), shape=group)
    fo.observe("y", dist.Normal(effect[group] + slope * (table.x - table.x.mean())), table.y)


@fo.model
def weekly(table):
    def step(level, row):
        level = fo.sample("level", dist.Normal(level, 0.5))
        fo.observe("y", dist.Normal(level + row[1], 2), row[0])
        return level

    shifts = fo.math.take(np.arange(3.0), fo.groups(table["name"])) + (table["name"] == "a")
    fo.scan(step, 0.0, (table["y"], shifts + np.isin(table["name"], ["b", "c"]) / 4))


@fo.model
def rating(x, y=None):
    cutpoints = fo.sample("cutpoints", dist.Ordered(dist.Normal(0, 2), 2))
    fo.observe("y", dist.OrderedLogistic(fo.sample("b", dist.Normal()) * x, cutpoints), y)


@each("hold", UNORDERED | {"text": np.array, "pandas categorical": pd.Categorical})
def test_stray_spaces_make_no_other_label(hold):
    labels = hold(TYPED)
    groups = grouped(labels, Y).trace().groups[0]
    assert [groups.levels[code] for code in np.asarray(groups)] == list(NAMES)
    assert len(groups.levels) == 3
    assert (computed(lambda g: g == "a", labels) == (NAMES == "a")).all()
    assert (computed(lambda g: g != " a", labels) == (NAMES != "a")).all()
    assert (computed(lambda g: np.isin(g, ["a", "b"]), labels) == (NAMES != "c")).all()
    assert (computed(lambda g: np.isin(g, ["a"], invert=True), labels) == (NAMES != "a")).all()
    assert computed(lambda g, h: g == h, labels, NAMES).all()


def test_inner_spaces_and_accents_make_no_other_label():
    labels = [
        "St  Louis",
        "St Louis",
        "\ufeffSt\xa0Louis\u200b",
        "Bele\u0301n",
        "Bel\xe9n",
        "Bel\xe9n",
    ]
    assert grouped(labels, Y).trace().groups[0].levels == ["Bel\xe9n", "St Louis"]


def test_stray_spaces_in_a_fit_or_a_prediction(draws):
    typed = FRAME.assign(name=TYPED)
    clean, post = draws(homes(FRAME)), draws(homes(typed))
    assert np.array_equal(post.table, clean.table)
    wanted = clean.predict(homes(FRAME[:2]), seed=1)["y"]
    assert np.array_equal(post.predict(homes(FRAME[:2]), seed=1)["y"], wanted)
    assert np.array_equal(clean.predict(homes(typed[:2]), seed=1)["y"], wanted)


@each("hold", TABLES)
def test_pushes_of_any_table_with_stray_spaces(hold):
    method, typed = fo.ParticleFilter(500), FRAME.assign(name=TYPED)
    live = fo.stream(weekly(hold(typed[:3])), method, seed=1)
    live.push(table=hold(typed[3:5]))
    live.push(table=typed.iloc[5])
    assert_same(live.posterior(), fo.infer(weekly(FRAME), method, seed=1))
    with pytest.raises(ValueError, match="'A'.*'a"):
        live.push(table={"y": 1.0, "name": "A"})


@pytest.mark.parametrize(
    ("how", "labels"),
    [
        (fo.groups, ["Aitkin", "ANOKA", " AITKIN"]),
        (fo.groups, pd.Categorical(["Aitkin", "AITKIN"])),
        (lambda g: g == "AITKIN", ["Aitkin", "AITKIN"]),
        (lambda g: g != "AITKIN", ["Aitkin", "Anoka"]),
        (lambda g: np.isin(g, ["AITKIN"]), ["Aitkin", "Anoka"]),
    ],
)
def test_labels_that_differ_only_in_case_are_both_named(how, labels):
    with pytest.raises(ValueError, match=r"'AITKIN' and 'Aitkin'.*only in case"):
        computed(how, labels)


@pytest.mark.parametrize("twin", ["AB.", "\uff21\uff22"])
def test_a_full_stop_or_wide_letters_count_as_case_does(twin):
    with pytest.raises(ValueError, match="how they are typed"):
        grouped(["AB", twin]).trace()
    with pytest.raises(ValueError, match="was not fitted"):
        grouped([twin]).trace(grouped(["AB"]).trace())


@each("hold", ORDERED)
def test_declared_labels_may_differ_only_in_case(hold):
    genes = hold(["Aa", "AA", "aa"], ["AA", "Aa", "aa"])
    assert computed(lambda g: g == "Aa", genes).tolist() == [1, 0, 0]
    new = grouped(["aa", "Aa"]).trace(grouped(genes, Y[:3]).trace())
    assert np.asarray(new.groups[0]).tolist() == [2, 1]


@each("hold", UNORDERED)
def test_labels_without_an_order_are_sorted(hold):
    assert grouped(hold(SIZES), Y).trace().groups[0].levels == sorted(ORDER)
    assert computed(lambda g: g > "i", hold(SIZES)).tolist() == [x > "i" for x in SIZES]


@each("hold", ORDERED)
def test_an_order_is_kept(hold):
    sizes = hold(SIZES, ["tiny", *ORDER])
    assert grouped(sizes, Y).trace().groups[0].levels == ORDER
    assert computed(lambda g: g[1:] >= "mid", sizes).tolist() == [x >= 1 for x in RANKS[1:]]
    with pytest.raises(ValueError, match="'huge' has no place"):
        computed(lambda g: g > "huge", sizes)


@pytest.mark.parametrize(
    "labels",
    [hold(with_gap(SIZES, None)) for hold in UNORDERED.values()]
    + [hold(with_gap(SIZES, None), ORDER) for hold in ORDERED.values()],
    ids=[*UNORDERED, *ORDERED],
)
def test_a_null_is_no_label(labels):
    with pytest.raises(ValueError, match="missing label at index 4"):
        grouped(labels, Y).trace()
    for how in (lambda g, h: g == h), (lambda g, h: h == g):
        np.testing.assert_array_equal(computed(how, labels, SIZES), with_gap([1] * 6, np.nan))


@pytest.mark.parametrize("hold", [pl.Series, pa.array, encoded, xr.DataArray])
def test_numbers_and_their_nulls(draws, hold):
    assert np.array_equal(draws(line(hold(list(X)), hold(list(Y)))).table, draws(line(X, Y)).table)
    for x in with_gap([1, 2, 3, 4, 5, 6], None), with_gap([True] * 6, None):
        with pytest.raises(ValueError, match=r"x is NaN.*index 4"):
            line(hold(x), Y).trace()


@each("hold", TABLES)
def test_any_table_gives_the_same_draws(draws, hold):
    post, clean = draws(homes(hold(FRAME))), draws(homes(FRAME))
    assert np.array_equal(post.table, clean.table)
    new = FRAME[["name", "x"]][1:3]
    found = post.predict(homes(hold(new)), seed=1)["y"]
    assert np.array_equal(found, clean.predict(homes(new), seed=1)["y"])


def test_a_dataset_may_hold_matrices_but_not_in_two_layouts():
    square = np.arange(4.0).reshape(2, 2)
    given = xr.Dataset({"scale": 2.0, "m": (("i", "j"), square)}, {"j": [1.0, 3.0]})
    assert computed(lambda t: t.scale * t.m @ t.j, given).tolist() == [6, 22]
    with pytest.raises(ValueError, match="transpose"):
        line(given.assign(turned=given.m.T))


@pytest.mark.parametrize("frame", [FRAME, FRAME[["x", "y"]]], ids=["mixed", "numbers"])
def test_a_series_can_be_read_as_a_row(frame):
    row = as_row("t", bind("t", frame.iloc[2]))
    assert {key: np.asarray(row[key]).tolist() for key in row} == frame[2:3].to_dict("list")


def test_predicting_for_a_row(draws):
    post = draws(homes(FRAME))
    wanted = post.predict(homes(FRAME[2:3]), seed=1)["y"]
    for row in FRAME.iloc[2], FRAME[["name", "x"]].iloc[2]:
        assert np.array_equal(post.predict(homes(row), seed=1)["y"], wanted)


def test_predicting_an_ordinal_column_that_is_absent(draws):
    rated = fo.model(lambda table: rating.__wrapped__(table.x, table.y))
    post = draws(rated(FRAME.assign(y=pd.Categorical(SIZES, ORDER, ordered=True))))
    wanted = draws(rating(X, RANKS)).predict(rating(X[:2]), seed=1)["y"]
    assert np.array_equal(post.predict(rated(FRAME[["x"]][:2]), seed=1)["y"], wanted)


def test_one_rows_values_as_arguments(draws):
    post, row = draws(grouped(NAMES, Y)), FRAME.iloc[2]
    found = post.predict(grouped(row["name"]), seed=1)["y"]
    assert np.array_equal(found, post.predict(grouped(["c"]), seed=1)["y"])


@each("hold", ORDERED)
def test_an_ordered_categorical_is_an_ordinal_outcome(draws, hold):
    assert np.array_equal(draws(rating(X, hold(SIZES, ORDER))).table, draws(rating(X, RANKS)).table)
    with pytest.raises(ValueError, match=r"3 classes.*'tiny'"):
        rating(X, hold(SIZES, ["tiny", *ORDER])).trace()
    with pytest.raises(ValueError, match=r"y is NaN.*index 4"):
        rating(X, hold(with_gap(SIZES, None), ORDER)).trace()


def test_an_ordinal_outcome_counts_from_its_first_category():
    stars = pd.Categorical([2, 1, 2], [1, 2, 3], ordered=True)
    assert rating(X[:3], stars).trace().sites["y"].value.tolist() == [1, 0, 1]
    assert line(X[:3], stars).trace().sites["y"].value.tolist() == [2, 1, 2]
    with pytest.raises(ValueError, match="no stated order"):
        rating(X, pd.Categorical(SIZES)).trace()


def test_ordinal_outcomes_are_pushed_as_text():
    begun = rating(X[:3], ORDERED["pandas"](SIZES[:3], ORDER)), rating(X[:3], RANKS[:3])
    text, numbers = (fo.stream(model, fo.SMC(), seed=1) for model in begun)
    with pytest.raises(ValueError, match="'Mid' has no place"):
        text.push(x=1.0, y="Mid")
    text.push(x=X[3:], y=["low ", "mid", "high"])
    numbers.push(x=X[3:], y=RANKS[3:])
    assert np.array_equal(text.posterior().table, numbers.posterior().table)


@pytest.mark.parametrize(
    "y",
    [
        np.ma.masked_equal([2, 5, None], None),
        np.ma.array(np.array([2, 5, "n/a"], object), mask=[0, 0, 1]),
        np.ma.array(np.array([2, 5, pd.NA], object), mask=[0, 0, 1]),
    ],
)
def test_a_mask_may_hide_anything(draws, y):
    clean = line(X[:3], np.ma.masked_invalid([2, 5, np.nan]))
    assert np.array_equal(draws(line(X[:3], y)).table, draws(clean).table)


def test_a_masked_table_keeps_its_masks_and_an_unmasked_gap_is_refused():
    table = np.genfromtxt(["x,y", "1,2", "3,"], delimiter=",", names=True, usemask=True)
    model = using(lambda a, v, t: fo.observe("y", dist.Normal(a * t.x), t.y), table)
    assert model.trace().sites["y"].has_gaps
    with pytest.raises(ValueError, match=r"NaN.*index 1"):
        line(X[:3], np.ma.array([2, None, None], mask=[0, 0, 1])).trace()


def rows_in_a_loop(a, v, y):
    for i, reading in enumerate(y):
        fo.observe(("y", i), dist.Normal(a), reading)


@pytest.mark.parametrize(
    "model",
    [
        *(homes(hold(pd.read_csv(io.StringIO("x,y,name\n")))) for hold in TABLES.values()),
        weekly(FRAME[:0]),
        line([], []),
        using(rows_in_a_loop, []),
        using(lambda a, v, y: fo.factor("y", -((y - a) ** 2).sum()), []),
        using(lambda a, v, y: fo.observe("y", dist.Binomial(len(y), logit=a), y.sum()), []),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_data_without_rows_are_refused(model):
    with pytest.raises(ValueError, match="no rows in"):
        fo.infer(model)


def test_one_outcome_of_several_may_have_no_rows(draws):
    def body(a, v, seen, unseen):
        fo.observe("seen", dist.Normal(a), seen)
        fo.observe("unseen", dist.Normal(a), unseen)

    assert draws(using(body, Y, [])).draws == 20


def test_plain_arrays_load_no_dataframe_library():
    script = (
        "import sys, numpy as np, foerster as fo; fo.model(lambda x, g: 0)(np.ones(2), ['a']); "
        "assert not {'narwhals', 'pandas', 'polars', 'pyarrow', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
