"""Columns that used to be misread, each of which alone tells the label."""

import unicodedata
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import keras_eum as eum
from keras_eum._fit.batches import Batches
from keras_eum._fit.plans import Split
from keras_eum._tables import encoding, fold_encoders, frames, spellings, unusable, zones
from keras_eum._tables.layers import dates
from keras_eum._tables.layers.columns import Columns
from keras_eum._tables.vocabularies import coded_columns, fitted_columns
from keras_eum.sklearn import EUMClassifier
from tests.support import Served, network, table

ROWS, QUICK = 6000, {"hidden_units": 8, "max_epochs": 2, "folds": 1, "random_state": 0}


def f1_of_a_line(frame, y):
    """On the features that the networks would get."""
    read, kinds = EUMClassifier("f1")._table(frame)
    train, test = np.split(np.arange(len(y)), [len(y) * 4 // 5])
    rows = Batches.of("x", np.arange(len(y)), 1 * y, None, 1).only(train)
    (encoders,) = fold_encoders.fitted_encoders(read, kinds, [Split(rows, rows, None)])
    x = encoding.encoded(encoders, read)
    return metrics.f1_score(
        y[test], LogisticRegression(C=100).fit(x[train], y[train]).predict(x[test])
    )


def markers(rng):
    values, is_marked = rng.random(ROWS), rng.random(ROWS) < 0.1
    return {"a": np.where(is_marked, 999_999, values)}, ~is_marked & (values > 0.8)


def marker_dates(rng):
    days, is_marked = rng.integers(700, size=ROWS), rng.random(ROWS) < 0.1
    text = np.where(is_marked, "9999-12-31", (np.datetime64("2023-01-01") + days).astype(str))
    return {"a": text}, ~is_marked & (days > 600)


def codes(spell, count):
    def made(rng):
        which = rng.integers(count, size=ROWS)
        return {"a": [spell(int(one)) for one in which]}, rng.permutation(count)[which] < count / 4

    return made


def many_values(rng):
    useful, useless = rng.integers(400, size=ROWS), rng.permutation(ROWS) % 1500
    columns = {f"noise_{j}": [f"n{one}" for one in np.roll(useless, j)] for j in range(4)}
    return columns | {"a": [f"u{one}" for one in useful]}, useful % 4 == 0


@pytest.mark.parametrize(
    "made",
    [
        markers,
        marker_dates,
        codes(lambda i: str(5000 + i), 300),
        codes(lambda i: 5000 + i, 300),
        codes(lambda i: 4_000_000_000_000_000_000 + i, 20),
        codes(lambda i: str(4_000_000_000_000_000_000 + i), 20),
        codes(lambda i: "0" * i + "1", 4),
        codes(["BB", "Bb", "bB", "bb"].__getitem__, 4),
        many_values,
    ],
)
def test_the_features_keep_what_tells_the_label(made, rng):
    columns, y = made(rng)
    assert f1_of_a_line(pd.DataFrame(columns), y) > 0.97


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([*map(str, range(19)), "Total"], "numbers. Received: 'Total'"),
        ([f"2024-03-{day:02}" for day in range(1, 20)] + ["Total"], "dates.*Received: 'Total'"),
        (["01/02/2024", "03/04/2024"], "apart.*Received: '01/02/2024'"),
        (["13/02/2024", "02/13/2024"], "in one order.*Received: '02/13/2024'"),
        (["1,234", "5,678"], "comma.*Received: '1,234'"),
        (["2024-03-01T10:00Z", "2024-03-01T11:00"], "without a time zone"),
        (["13-Jan-24", "14-Jan-24"], "apart.*Received: '13-Jan-24'"),
        (["980", "1.250"], "point.*Received: '1.250'"),
        (["12%", "13"], "as '12%' or 0.12.*Received: '13'"),
        (["R$ 4,526", "R$ 4,611"], "comma"),
        (["R$ 12", "US$ 12"], "one currency"),
        *[
            ([f"{one} {unit}" for one in range(60)], "without a unit")
            for unit in ("Sq Ft", "mm Hg", "° C", "km / h", "Mio €")
        ],
        *[
            ([form.format(one) for one in range(60)], "without a unit")
            for form in ("${}.48 USD", "2 2{:02},39 kr", "{} sq ft", "Rs. {}.50")
        ],
        (["$12", "€12"], "one currency.*Received: '€12'"),
        ([f"{one}.20 EUR" for one in range(60)], "without a unit.*Received: '0.20 EUR'"),
    ],
)
def test_what_is_ambiguous_is_refused(values, words):
    with pytest.raises(ValueError, match=f"Column 'a' .*{words}"):
        EUMClassifier("f1")._table(pd.DataFrame({"a": 3 * values}))


@pytest.mark.parametrize(
    "text",
    [
        "13/Jan/2024:13:20:00",
        "2024-Jan-13 13:20",
        "13/01/2024 - 13:20",
        "20240113 13:20:00",
        "20240113T132000",
        "13.01.2024 13.20",
        "Sat Jan 13 13:20:00 2024",
        "January 13, 2024 at 01:20 PM",
    ],
)
def test_one_moment_as_programs_write_it(text):
    assert EUMClassifier("f1")._table(pd.DataFrame({"a": [text]}))[0]["a"] == "2024-01-13T13:20"


def test_an_old_estimator_reads_the_clock_as_it_was_trained_to():
    read = frames.read({"a": np.array(["2024-01-05 01:00 PM"])}, {"a": frames.Kind("date")})
    assert dates.minutes_of("a", tf.constant(read["a"]), dates.LENIENT) % 1440 == 60


def test_a_short_period_teaches_no_season():
    def season(days):
        settings = {"numbers": [], "categories": [], "words": [], "zones": {"a": None}}
        layer = Columns(dates=[("a", 0, days)], **settings)
        return layer.call({"a": tf.constant(["1970-02-01", "1970-08-01"])}).numpy()[:, 5:7]

    assert not np.ptp(season(100), axis=0).any() and np.ptp(season(365), axis=0).all()


def test_codes_of_a_weak_effect_are_found_and_a_smooth_one_is_not(rng):
    which, chance = rng.integers(300, size=2400), rng.random((2400, 1))
    rates = (
        np.where(rng.random(300) < 0.2, 0.3, 0.01),
        np.linspace(0, 0.1, 300),
        np.arange(300) > 99,
    )
    found = [coded_columns(1.0 * which[:, None], 1, chance < one[which, None]) for one in rates]
    assert found == [[0], [], []]


def test_row_numbers_with_flaws_are_found_and_a_panels_days_are_not(rng):
    rows = np.arange(1000.0)
    columns = {"copy": np.minimum(rows, 990), "gap": np.where(rows == 5, np.nan, rows)}
    columns |= {"joined": rows % 800, "shuffled": rng.permutation(columns["copy"])}
    others = {
        "days": rows % 100,
        "of a year": rows % 365 + 1,
        "counts": 1.0 * rng.integers(1500, size=1000),
    }
    assert unusable.row_numbers(columns | others, rows >= 800) == list(columns)


@pytest.mark.parametrize("classes", [2, 40])
def test_an_id_with_wide_steps_is_found_where_rows_are_sorted_by_label(rng, classes):
    y = rng.integers(classes, size=1000)
    columns = {"id": 1.0 * rng.integers(5, 90, 1000).cumsum(), "size": rng.normal(size=1000)}
    assert unusable.row_numbers(columns, np.sort(y)) == ["id"]
    assert unusable.row_numbers(columns, y) == []


def test_pyarrow_has_long_codes_too_and_a_minus_may_trail():
    codes = [2**60, 2**60 + 1] * 3
    read, _ = EUMClassifier("f1")._table(pa.table({"a": codes, "column_names": ["1.5-"] * 6}))
    assert list(read["a"]) == list(map(str, codes)) and read["column_names"][0] == -1.5


@pytest.mark.slow
def test_new_rows_that_lost_their_values_are_refused(tmp_path, rng):
    x, y = table("binary", 300)
    frame = pd.DataFrame({"a/b": x[:, 0], "a_b": rng.choice(["01", "001"], 300)})
    frame["flag"] = rng.choice(["Y", "N", "0"], 300)
    fitted = EUMClassifier("f1", **QUICK).fit(frame, y)
    for changed in ({"a_b": 1}, {"flag": y}, {"flag": " "}, {"flag": "NULL"}):
        with pytest.raises(ValueError, match=f"Column '{next(iter(changed))}'"):
            fitted.predict(frame.assign(**changed))
    x[::5, 1] = np.nan
    served = Served(fitted.fit(x, y).model_, tmp_path)
    assert len(served("serving_default", features=x)["decisions"]) == 300
    x[:, 3] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"empty in all rows.*\[3\]"):
        served("serving_default", features=x)


def test_new_rows_are_read_as_the_training_text_was():
    kinds = frames.kinds_of(pd.DataFrame({"a": ["1.234,5"], "b": ["13/02/2024"]}))
    found = frames.read(pd.DataFrame({"a": ["1.234"], "b": ["01/02/2024"]}), kinds)
    assert (found["a"][0], found["b"][0]) == (1234, "2024-02-01T00:00")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["R$ 457.48", "R$ 1,200.00"], [457.48, 1200]),
        (["₹ 457", "-₹5"], [457, -5]),
        (["$457", "$1,262"], [457, 1262]),
        (["US$457", "−US$1,262"], [457, -1262]),
        ([f"{one:,}" for one in range(900, 1100)], range(900, 1100)),
        (["72,301", "1,200,000"], [72301, 1200000]),
        (["01/2021", "2021/02", "2021-03"], [f"2021-0{one}-01T00:00" for one in "123"]),
        (["13/01/2021 12 AM", "13/01/2021 1 PM"], ["2021-01-13T00:00", "2021-01-13T13:00"]),
        (["Fri Jan 01 09:00:00 +0000 2021"], ["2021-01-01T09:00"]),
    ],
)
def test_a_column_and_each_row_alone_are_read_alike(values, expected):
    frame = pd.DataFrame({"a": values})
    kinds = frames.kinds_of(frame)
    assert list(frames.read(frame, kinds)["a"]) == list(expected)
    assert frames.needs_names(kinds) or "," not in "".join(values)
    assert [frames.read(frame[j : j + 1], kinds)["a"][0] for j in frame.index] == list(expected)


@pytest.mark.parametrize(
    "values",
    [
        [f"10{one} {chr(65 + one % 26)}{chr(65 + one // 26)}" for one in range(10, 90)],
        pd.Categorical([f"509{one} Köln" for one in range(10, 90)]),
        ["500", "1,000", "2,500", "No deductible"],
        pd.Categorical(["500", "1,000", "2,500"]),
        pd.Categorical(["$5", "€6"]),
        pd.Categorical(["01/02/2024", "03/04/2024"]),
        ["2021-W00", "2021-W01"],
        ["2009/10", "2010/11"],
        [f"{one} {street} St" for one in range(90) for street in ("High", "Mill")],
        pd.Categorical(["980", "1.250"]),
    ],
)
def test_names_that_look_like_amounts_are_text(values):
    assert frames.kinds_of(pd.DataFrame({"a": values}))["a"].name == "text"


@pytest.mark.parametrize("ways", [["None", ""], ["", "NA"], ["null", "NULL"]])
def test_a_word_that_one_reader_takes_for_a_gap_is_one_value(ways):
    trained, later = ({"a": np.array([one, "Full"] * 3, object)} for one in ways)
    layer = fitted_columns(trained, {"a": frames.Kind("text")}, np.ones((6, 1)), [])
    for rows in (trained, later):
        np.testing.assert_array_equal(encoding.encoded([layer], rows), np.tile(np.eye(2), (3, 1)))


def test_amounts_that_stay_text_get_a_warning():
    table = {"a": np.array([f"EUR {one // 2}" for one in range(200, 400)], object)}
    with pytest.warns(UserWarning, match="convert it if it holds numbers"):
        fitted_columns(table, {"a": frames.Kind("text")}, np.ones((200, 1)), [])


@pytest.mark.filterwarnings("error")
def test_lists_of_codes_are_words_without_a_warning(rng):
    codes = [" ".join(f"E{one}.9" for one in row) for row in rng.integers(10, 30, size=(200, 4))]
    table, kinds = {"a": np.array(codes, object)}, {"a": frames.Kind("text")}
    assert fitted_columns(table, kinds, np.ones((200, 1)), []).width == 21


@pytest.mark.parametrize("form", ["{} h {} min", "{} x 1{}", "{} days 00:{}:00", "01/{} 13:{}"])
def test_times_and_sizes_that_stay_text_get_a_warning(rng, form):
    texts = [form.format(*row) for row in rng.integers(10, 50, size=(500, 2))]
    table, kinds = {"a": np.array(texts, object)}, {"a": frames.Kind("text")}
    with pytest.warns(UserWarning, match="too rare to learn from"):
        fitted_columns(table, kinds, np.ones((500, 1)), [])


@pytest.mark.parametrize("wrong", ["2023-02-30", "soon"])
def test_many_dates_are_checked_though_categorical(wrong):
    days = pd.date_range("2023", periods=60).strftime("%Y-%m-%d")
    with pytest.raises(ValueError, match=f"dates.*Received: '{wrong}'"):
        EUMClassifier("f1")._table(pd.DataFrame({"a": pd.Categorical([*days, wrong])}))


@pytest.mark.parametrize(("form", "unit"), [("${:,}", 1), ("{}%", 0.01)])
def test_many_amounts_are_numbers_though_categorical(form, unit):
    frame = pd.DataFrame({"a": pd.Categorical(map(form.format, range(950, 1050)))})
    found = frames.read(frame, frames.kinds_of(frame))["a"]
    np.testing.assert_allclose(found, unit * np.arange(950, 1050))


@pytest.mark.parametrize("values", [["980", "1.250"], ["1,250"]])
def test_new_categories_leave_a_number_in_the_same_doubt_as_text(values):
    kinds = frames.kinds_of(pd.DataFrame({"a": [980, 1250]}))
    with pytest.raises(ValueError, match="plainly a decimal mark"):
        frames.read(pd.DataFrame({"a": pd.Categorical(values)}), kinds)


@pytest.mark.slow
@pytest.mark.parametrize("others", [{}, {"shop": "web"}])
def test_a_row_number_may_have_gaps_or_come_empty(others):
    x, y = table("binary", 300)
    frame = pd.DataFrame({"a": x[:, 0], "id": np.r_[np.nan, 1:300], **others})
    with pytest.warns(UserWarning, match="numbers the rows"):
        fitted = EUMClassifier("f1", **QUICK).fit(frame, y)
    without = frame.assign(id=np.nan)
    np.testing.assert_array_equal(fitted.predict_proba(without), fitted.predict_proba(frame))


def test_a_percentage_that_lost_its_sign_is_refused():
    kinds = frames.kinds_of(pd.DataFrame({"a": ["12%", "150 %"]}))
    assert frames.needs_names(kinds)
    found = frames.read(pd.DataFrame({"a": [0.12, 1.5, "900%", None]}), kinds)
    np.testing.assert_array_equal(found["a"], [0.12, 1.5, 9, np.nan])
    with pytest.raises(ValueError, match=r"Column 'a' .* shares.*Received: 12"):
        frames.read(pd.DataFrame({"a": [0, 12]}), kinds)


@pytest.mark.parametrize("codes", [["250.1", "250.10"], ["01", "1"], ["1e1", "10"]])
def test_categories_that_are_one_number_stay_apart(codes):
    read, _ = EUMClassifier("f1")._table(pd.DataFrame({"a": pd.Categorical(codes * 3)}))
    assert list(read["a"]) == codes * 3


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_each_convention(value, marks):
    text = f"{value:,}".translate(str.maketrans(",.", marks))
    assert spellings.number(text, spellings.decimal_mark([text])) == float(value)


@given(
    st.datetimes(datetime(1971, 1, 1), datetime(2090, 1, 1)),
    st.sampled_from(["Z", "+09:00", "-0330"]),
    st.sampled_from(["Europe/Paris", "Australia/Lord_Howe", "+0545"]),
)
def test_the_graph_reads_an_offset_on_the_clocks_that_pandas_does(moment, offset, zone):
    text = moment.isoformat(timespec="seconds") + offset
    local = pd.Timestamp(text).tz_convert(zones.named(zone)).tz_localize(None).floor("min")
    found = dates.minutes_of("a", tf.constant([text]), dates.ZONED, zones.offsets(zone))
    assert found[0] == local.timestamp() / 60


@pytest.mark.slow
def test_the_export_decides_as_the_estimator_does_or_refuses(tmp_path, rng):
    placed = pd.to_datetime(rng.integers(1.7e9, 1.73e9, 600), unit="s", utc=True)
    frame = pd.DataFrame({"placed": placed.tz_convert("Europe/Paris"), "size": rng.random(600)})
    frame["shop"] = rng.choice(["Zürich Nord", "yes"], 600)
    for name in "abyz":  # with gaps that an infinity elsewhere must not be blamed on
        frame[name] = np.where(rng.random(600) < 0.1, np.nan, rng.random(600))
    fitted = EUMClassifier("f1", **QUICK).fit(pa.table(frame), frame.placed.dt.hour < 6)
    served, p = Served(fitted.model_, tmp_path), fitted.predict_proba(frame)[:, 1:]
    np.testing.assert_array_equal(fitted.predict_proba(pl.from_pandas(frame))[:, 1:], p)
    plain = frame.to_dict("list") | {"shop": frame.shop.str.replace(" ", "\xa0").tolist()}
    plain["placed"] = [one.isoformat() for one in placed.tz_convert("Asia/Tokyo")]
    np.testing.assert_allclose(served("serving_default", **plain)["probabilities"], p, atol=1e-6)
    for name, value, words in [
        ("placed", "2024-03-18 01:20 PM", "must hold dates"),
        ("placed", "2023-02-29", "must hold dates"),
        ("shop", unicodedata.normalize("NFD", "Zürich Nord"), "NFC"),
        ("size", np.nan, "is empty in all rows"),
        ("size", np.inf, "infinity"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"`{name}` .*{words}"):
            served("serving_default", **plain | {name: [value] * 600})
    for changed, words in [({"size": None}, "'size' .* empty"), ({"shop": 1}, "'shop' .* no text")]:
        with pytest.raises(ValueError, match=words):
            fitted.predict(frame.assign(**changed))


@pytest.mark.slow
def test_a_row_number_is_not_used_and_numbered_columns_go_by_name():
    x, y = table("binary", 600)
    frame = pd.DataFrame(np.c_[x[np.argsort(y)], np.arange(600)])
    with pytest.warns(UserWarning, match="Column '5' of `X` numbers the rows"):
        fitted = EUMClassifier("f1", **QUICK).fit(frame, np.sort(y))
    other = frame[frame.columns[::-1]].copy()
    other[5] = 0
    np.testing.assert_array_equal(fitted.predict_proba(other), fitted.predict_proba(frame))


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_other_libraries_in_the_sampler_and_as_context(library):
    x, y = table("binary", 200)
    columns = {"a": x[:, 0], "b": x[:, 1] > 0, "amount": abs(x[:, 2])}
    ours, theirs = library(columns), pd.DataFrame(columns)
    first = (
        next(iter(eum.data.stratified_batches(one, y, batch_size=8, seed=0)))[0]
        for one in (ours, theirs)
    )
    np.testing.assert_array_equal(*first)
    goal, p = eum.utilities.Weighted("f1", by="amount"), 1 / (1 + np.exp(-x[:, 0]))
    rules = (eum.decisions.tune_thresholds(goal, y, p, context=one) for one in (ours, theirs))
    np.testing.assert_array_equal(*(rule.thresholds(context=ours) for rule in rules))
    with pytest.raises(ValueError, match="holds dates"):
        eum.data.stratified_batches(
            library({"a": x[:, 0], "day": [datetime(2024, 1, 1)] * 200}), y, batch_size=8
        )


@pytest.mark.slow
@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_other_libraries_in_fit(library):
    x, y = table("binary", 300)
    columns, options = dict(zip("abcde", x.T, strict=True)), {"folds": 1, "max_epochs": 2}
    options |= {"learning_rate": 0.05, "seed": 0, "verbose": 0}
    ours, theirs = (
        eum.fit("f1", lambda: network("binary"), rows, labels, **options)
        for rows, labels in [(library(columns), library({"y": y})["y"]), (x, y)]
    )
    np.testing.assert_array_equal(ours.probabilities, theirs.probabilities)
    backwards = library(dict(reversed(columns.items())))
    np.testing.assert_array_equal(ours.model.predict(backwards, verbose=0), theirs.model(x))
