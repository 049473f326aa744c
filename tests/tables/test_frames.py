import datetime
import pickle
from decimal import Decimal

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics

import keras_eum as eum
from keras_eum._fit.batches import Batches
from keras_eum._fit.plans import Split
from keras_eum._tables import encoding, fold_encoders, frames
from keras_eum._tables.layers import dates
from keras_eum.sklearn import EUMClassifier

SMALL = {"hidden_units": 16, "batch_size": 64, "max_epochs": 4, "learning_rate": 0.02}
SMALL |= {"random_state": 0, "folds": 2}


def orders(rows=900, seed=0):
    """Each column alone makes some rows positive."""
    rng = np.random.default_rng(seed)
    minutes = pd.to_timedelta(rng.integers(0, 10**6, rows), unit="min")
    verbs = rng.choice(["REFUND,", "send", "keep", "wrap"], rows, p=[0.1, 0.3, 0.3, 0.3])
    frame = pd.DataFrame(
        {
            "amount €/kg": np.where(rng.random(rows) < 0.1, np.nan, 1.7e9 + rng.random(rows)),
            "shop name": rng.choice(["Zürich", "b", "c", None], rows, p=[0.1, 0.4, 0.4, 0.1]),
            "plan": pd.Categorical(rng.integers(0, 9, rows)),
            "is-new": rng.random(rows) < 0.1,
            "placed": pd.Timestamp("2023-06-01") + minutes,
            "note": [f"please {verb} order {i}" for i, verb in enumerate(verbs)],
        }
    )
    causes = [frame["amount €/kg"].isna(), frame["shop name"] == "Zürich", frame.plan == 4]
    causes += [frame["is-new"], frame.placed.dt.weekday == 6, verbs == "REFUND,"]
    return frame, np.any(causes, axis=0)


def encoded(frame, new=None):
    """What the networks get, without training any."""
    table, kinds = EUMClassifier("f1")._table(frame)
    rows = Batches.of("x", np.arange(len(frame)), np.zeros(len(frame), int), None, 1)
    (encoders,) = fold_encoders.fitted_encoders(table, kinds, [Split(rows, rows, None)])
    x = encoding.encoded(encoders, table if new is None else frames.read(new, kinds))
    return x.toarray() if sparse.issparse(x) else x


@pytest.mark.slow
def test_a_raw_table_trains_pickles_and_exports_by_name(tmp_path):
    (frame, y), (new, y_new) = orders(), orders(seed=1)
    fitted = pickle.loads(pickle.dumps(EUMClassifier("f1", **SMALL).fit(frame, y)))
    assert metrics.f1_score(y_new, fitted.predict(new)) > 0.97
    assert [type(one).__name__ for one in fitted.model_.layers[1:]] == [
        "Calibration",
        "DecisionRule",
    ]
    new.loc[:9, "shop name"], new.loc[5:14, "placed"] = "never seen", pd.NaT
    p = fitted.predict_proba(new[new.columns[::-1]])[:, 1:]

    columns = {name: new[name].to_numpy("float64") for name in ("amount €/kg", "plan", "is-new")}
    columns |= {name: new[name].fillna("").to_numpy(object) for name in ("shop name", "note")}
    columns["placed"] = new.placed.dt.strftime("%Y-%m-%dT%H:%M").fillna("").to_numpy(object)
    tensors = {name: tf.constant(values) for name, values in columns.items()}
    fitted.model_.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    for found in (model(tensors), model.predict(new), model.predict(columns)):
        np.testing.assert_array_equal(found[:, 0], fitted.predict(new))
    np.testing.assert_allclose(type(model)(model.layers[:2])(tensors), p, atol=1e-5)
    eum.export_saved_model(model, tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    np.testing.assert_allclose(served(**tensors)["probabilities"], p, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`placed` must hold dates.*1/2/24"):
        served(**{**tensors, "placed": tf.fill([900], "1/2/24")})


def spelled(group, mark, gap):
    marks = str.maketrans(",.", group + mark)
    return lambda value: gap if np.isnan(value) else f"{value:,.9f} €".translate(marks)


def in_text(column, gap):
    return column.astype(object).map(lambda value: gap if pd.isna(value) else f" {value}")


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.convert_dtypes(),
        lambda f: f.astype({"shop name": "category", "is-new": object, "note": "string"}),
        lambda f: f.assign(**{"shop name": in_text(f["shop name"].str.upper(), "")}),
        lambda f: f.assign(**{"amount €/kg": in_text(f["amount €/kg"], "?")}),
        lambda f: f.assign(**{"is-new": f["is-new"].astype(int).map(Decimal)}),
        lambda f: f.assign(placed=in_text(f.placed, "NaT")),
        lambda f: f.assign(placed=f.placed.dt.strftime("%Y-%m-%d %I:%M %p")),
        lambda f: f.assign(placed=f.placed.dt.strftime("%b %d, %Y %H:%M")),
        lambda f: f.assign(placed=f.placed.dt.strftime("%a, %d %B %Y %H:%M:%S")),
        lambda f: f.assign(placed=f.placed.dt.strftime("%d.%m.%Y %H:%M")),
        lambda f: f.assign(placed=f.placed.dt.strftime("%m/%d/%Y %I:%M:%S %p")),
        lambda f: f.assign(**{"is-new": f["is-new"].map({True: "TRUE", False: "FALSE"})}),
        lambda f: f.assign(**{"shop name": f["shop name"].str.normalize("NFD") + "\xa0"}),
        lambda f: f.assign(**{"amount €/kg": f["amount €/kg"].map(spelled(",", ".", "#DIV/0!"))}),
        lambda f: f.assign(**{"amount €/kg": f["amount €/kg"].map(spelled("\xa0", ",", ""))}),
        lambda f: pa.table(f),
        lambda f: f.assign(placed=f.placed.astype(object)),
        lambda f: f.set_index(f.index[::-1] // 2),
    ],
)
def test_a_table_as_people_have_it_gives_the_clean_ones_features(change):
    frame, _ = orders(200)
    clean = encoded(frame)
    np.testing.assert_allclose(encoded(change(frame)), clean, atol=1e-6)
    np.testing.assert_allclose(encoded(frame, change(frame)), clean, atol=1e-6)


def test_another_time_zone_is_read_on_the_clocks_of_training():
    frame, _ = orders(50)
    frame["placed"] = frame.placed.dt.tz_localize("Asia/Tokyo")
    moved = frame.assign(placed=frame.placed.dt.tz_convert("UTC"))
    for new in (moved, moved.assign(placed=moved.placed.dt.strftime("%Y-%m-%dT%H:%M:%SZ"))):
        np.testing.assert_array_equal(encoded(frame, new), encoded(frame))


def test_a_code_is_known_without_its_leading_zeros():
    frame = pd.DataFrame({"zip": ["02134", "10001"] * 5, "kind": ["a"] * 10})
    np.testing.assert_array_equal(encoded(frame, frame.astype({"zip": int})), encoded(frame))


@given(st.datetimes(datetime.datetime(1600, 1, 1), datetime.datetime(2400, 1, 1)))
def test_dates_are_counted_as_the_calendar_does(moment):
    text = tf.constant([moment.isoformat(), moment.date().isoformat(), ""])
    days, day = dates.parts_of(dates.minutes_of("when", text), -1e9, 1e9).numpy().T[:2]
    since = moment.replace(second=0, microsecond=0) - datetime.datetime(1970, 1, 1)
    np.testing.assert_allclose(days, [since.total_seconds() / 86400, since.days, np.nan], atol=1e-8)
    np.testing.assert_array_equal(day, [moment.day, moment.day, np.nan])


@pytest.mark.parametrize(
    "values", [[[1, 2]], [{"a": 1}], [1j], [np.inf], [(1,), "a"]], ids=lambda values: str(values)
)
def test_a_column_that_cannot_be_used_is_named(values):
    frame, y = orders(40)
    with pytest.raises(ValueError, match="Column 'odd' of `X`"):
        EUMClassifier("f1").fit(frame.assign(odd=values * (40 // len(values))), y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="plan"), r"without \['plan'\]"),
        (lambda f: f.to_numpy(), "a ndarray"),
        (lambda f: f.assign(plan="gold"), "'plan' .* numbers. Received: 'gold'"),
        (lambda f: f.assign(placed="1/2/24"), "'placed' .* Received: '1/2/24'"),
        (lambda f: f.assign(placed="01/02/2024"), "day, month and year apart.*'01/02/2024'"),
        (lambda f: f.assign(placed="2024-02-30"), "real dates"),
        (lambda f: f.assign(placed="2024-02-03 10:00 CST"), "zone as an offset"),
        (lambda f: f.assign(placed="2024-02-03T10:00Z"), "without a time zone"),
        (lambda f: f.assign(plan="1,234"), "comma .* Received: '1,234'"),
        (
            lambda f: f.rename(columns={"plan": "Plan "}),
            r"without \['plan'\], and with \['Plan '\]",
        ),
        (lambda f: f.rename(columns={"plan": "note"}), "several columns called 'note'"),
    ],
)
def test_new_rows_that_do_not_fit_are_named(change, message):
    frame, _ = orders(50)
    with pytest.raises(ValueError, match=message):
        encoded(frame, change(frame))


def test_ids_are_left_out_with_a_warning():
    frame, _ = orders(200)
    with pytest.warns(UserWarning, match="Column 'id' .* too rare"):
        with_ids = encoded(frame.assign(id=[f"x{i}" for i in range(200)]))
    np.testing.assert_array_equal(with_ids, encoded(frame))


@pytest.mark.slow
@pytest.mark.parametrize("with_gaps", [True, False])
def test_numbers_alone_keep_one_input_and_take_gaps_only_if_training_had_some(with_gaps, tmp_path):
    frame, _ = orders()
    frame = frame[["amount €/kg", "plan", "is-new"]]
    frame = frame.assign(**{"amount €/kg": frame["amount €/kg"] % 1})
    y = (frame.plan == 4) | (frame["amount €/kg"].isna() & with_gaps)
    fitted = EUMClassifier("f1", **SMALL).fit(
        frame if with_gaps else frame.dropna(), y if with_gaps else y[frame.notna().all(axis=1)]
    )
    eum.export_saved_model(fitted.model_, tmp_path)
    served = tf.saved_model.load(tmp_path).signatures["serving_default"]
    features = tf.constant(frame.to_numpy("float32"))
    if with_gaps:
        np.testing.assert_array_equal(served(features=features)["decisions"][:, 0], y)
        np.testing.assert_array_equal(fitted.predict(frame), y)
        return
    with pytest.raises(ValueError, match="'amount €/kg' of `X` holds NaN"):
        fitted.predict(frame)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`features` holds NaN"):
        served(features=features)


@pytest.mark.slow
def test_your_own_network_gets_the_encoded_table():
    frame, y = orders()
    own = EUMClassifier(
        "f1", model=lambda _, outputs: keras.Sequential([keras.layers.Dense(outputs)]), **SMALL
    )
    assert own.fit(frame, y).score(*orders(seed=1)) > 0.9
