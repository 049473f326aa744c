"""Nothing that tunes, certifies or reports has been seen in training."""

import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline

import keras_eum as eum
from keras_eum._fit import batches, plans
from keras_eum._goal.objective import Objective
from keras_eum._tables.layers.columns import Columns
from keras_eum.sklearn import EUMClassifier, make_scorer
from tests.fit.test_fit import FLOOR, QUICK, linear
from tests.support import table

SMALL = {"hidden_units": 8, "max_epochs": 3, "learning_rate": 0.02, "random_state": 0}


def plan_of(x, y, goal=FLOOR, groups=None, validation=None, confidence="auto", find_copies=True):
    goal = eum.utilities.get(goal)
    holding = plans.Holding.of(goal, "auto", 0.2, confidence, find_copies)
    later = validation and batches.given_rows("validation_data", *validation, None, 8)
    given, objective = batches.given_rows("x", x, y, None, 8), Objective(goal, "binary", 1)
    return plans.make_plan(given, later, groups, objective, holding, np.random.default_rng(0))


def rows_of(plan):
    apart = plan.splits[0].apart
    return [one.rows for split in plan.splits for one in split[:2]], apart and apart.rows


@pytest.mark.parametrize(
    ("goal", "confidence", "apart"),
    [(FLOOR, "auto", 200), (FLOOR, None, 0), ("f1", "auto", 0), ("f1", 0.95, 200)],
)
def test_rows_are_kept_apart_for_bounds_or_on_request(goal, confidence, apart):
    plan = plan_of(*table("binary", 1000), goal, confidence=confidence)
    assert sum(len(split.held_out.rows) for split in plan.splits) == 1000 - apart


def test_copies_change_no_fold(rng):
    x, y = table("binary", 900)
    rows = np.r_[np.arange(900), rng.choice(np.flatnonzero(y), 800)]
    np.testing.assert_equal(rows_of(plan_of(x[rows], y[rows])), rows_of(plan_of(x, y)))
    assert len(plan_of(x[rows], y[rows], find_copies=False).splits[0].apart.rows) == 340


@pytest.mark.parametrize("shared_out", [True, False])
def test_copies_that_share_out_a_weight_give_it_back(shared_out, rng):
    (x, y), weights = table("binary", 900), rng.uniform(1, 2, 900)
    rows = np.r_[np.arange(900), np.repeat(np.flatnonzero(y), 9)]
    each = weights / np.where(y & shared_out, 10, 1)
    holding = plans.Holding.of(eum.utilities.get("f1"), 1, 0.2, None, True)
    given, objective = (
        batches.given_rows("x", x[rows], y[rows], each[rows], 8),
        Objective(FLOOR, "binary", 1),
    )
    plan = plans.make_plan(given, None, None, objective, holding, rng)
    np.testing.assert_allclose(plan.splits[0].train.weights[:900], weights)
    assert plan.copies == len(rows) - 900


def test_validation_rows_take_groups():
    x, y = table("binary", 1000)
    ids, split = np.arange(1000) // 20, (x[:400], y[:400])
    for groups in (ids[400:], ids):
        plan = plan_of(*split, groups=groups, validation=(x[400:], y[400:]))
        tuning, apart = (set(ids[400:][one.rows]) for one in plan.splits[0][1:])
        assert len(tuning) == len(apart) == 15 and not tuning & apart
    with pytest.raises(ValueError, match="13 on both sides"):
        plan_of(*split, groups=np.arange(1000) // 30, validation=(x[400:], y[400:]))


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (lambda x, y: (x, y), "500 of its 500 rows are training rows"),
        (lambda x, y: (x[::-3].astype("float64"), y[::-3] == 1), "are training rows"),
        (lambda x, y: (x + 1, 0 * y), "no positive row"),
    ],
)
@pytest.mark.parametrize("goal", [FLOOR, "f1"])
def test_validation_rows_that_cannot_test_anything_are_refused(goal, validation, message):
    x, y = table("binary", 500)
    with pytest.raises(ValueError, match=message):
        eum.fit(goal, linear, x, y, validation_data=validation(x, y), **QUICK)


@pytest.mark.slow
def test_frames_are_read_by_name_in_validation_and_ever_after(tmp_path):
    x, y = table("multilabel", 600)
    x, y = pd.DataFrame(x, columns=list("abcde")), pd.DataFrame(y, columns=list("pqrs"))
    plain, turned = (
        eum.fit(
            "f1_macro",
            lambda: linear(4),
            x[:300],
            y[:300],
            task="multilabel",
            validation_data=(x.iloc[300:, ::step], y.iloc[300:, ::step]),
            **QUICK,
        )
        for step in (1, -1)
    )
    np.testing.assert_array_equal(turned.probabilities, plain.probabilities)
    plain.model.save(tmp_path / "model.keras")
    model, expected = keras.saving.load_model(tmp_path / "model.keras"), plain.model(x.to_numpy())
    for call in (model, model.predict, model.predict_on_batch):
        np.testing.assert_array_equal(call(x.iloc[:, ::-1]), expected)
    model.compile(loss="mse")
    assert model.evaluate(x.iloc[:, ::-1], expected, verbose=0) == 0


@pytest.mark.slow
def test_a_scorer_reads_tags_by_name():
    x, y = table("multilabel", 300)
    y, scorer = pd.DataFrame(y, columns=list("pqrs")), make_scorer("f1_macro")
    fitted = make_pipeline(EUMClassifier("f1_macro", folds=1, **SMALL)).fit(x, y)
    assert scorer(fitted, x, y.iloc[:, ::-1]) == scorer(fitted, x, y) == fitted.score(x, y)


@pytest.mark.slow
def test_labels_that_the_loss_ignores_are_not_tuned_on():
    x, y = table("multiclass", 600)
    y[::3] = -1
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    fitted = eum.fit("f1_macro", lambda: linear(4), x, y, loss=loss, folds=2, **QUICK)
    np.testing.assert_array_equal(fitted.rows, np.flatnonzero(y >= 0))


@pytest.mark.slow
def test_one_seed_gives_one_result_whatever_other_threads_do():
    x, y = table("binary", 300)
    both_build = threading.Barrier(1)

    def build():
        both_build.wait(120)
        random.random()
        layers = keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.3), keras.layers.Dense(1)
        return keras.Sequential(layers)

    def fitted(_=None):
        return eum.fit("f1", build, x, y, folds=2, **QUICK).probabilities

    alone, both_build = fitted(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(fitted, range(2))), [alone, alone])


def merchants(rng, count):
    ids = rng.integers(2500, size=count)
    y = rng.random(count) < np.where(ids % 5 == 0, 0.7, 0.02)
    return pd.DataFrame({"merchant": [f"m{i}" for i in ids], "hour": rng.normal(size=count)}), y


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Column 'merchant'")
def test_each_networks_vocabulary_comes_from_its_own_training_rows(rng):
    (x, y), (new, y_new) = merchants(rng, 5000), merchants(rng, 30_000)
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.5})
    fitted = EUMClassifier(goal, folds=2, **SMALL).fit(x, y)
    recall = fitted.report_["recall"]
    assert (
        recall["holds"] and 0.5 < metrics.recall_score(y_new, fitted.predict(new)) < recall["high"]
    )
    first, second = (
        set(layer.get_config()["categories"][0][1])
        for layer in fitted.model_.layers[0].layers
        if isinstance(layer, Columns)
    )
    # A value takes three rows, and these two trained on different ones.
    assert first and second and x.merchant.value_counts()[list(first & second)].min() >= 6


@pytest.mark.slow
def test_the_estimators_model_predicts_as_the_estimator(rng, tmp_path):
    frame = pd.DataFrame({"at": 1.7e9 + rng.normal(0, 3, 900), "noise": rng.normal(size=900)})
    y = frame["at"] > 1.7e9 + 2
    fitted = pickle.loads(pickle.dumps(EUMClassifier("f1", folds=2, **SMALL).fit(frame, y)))
    expected, turned = fitted.predict(frame), frame[["noise", "at"]]
    assert metrics.f1_score(y, expected) > 0.9
    np.testing.assert_array_equal(fitted.predict(turned), expected)
    fitted.model_.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    for call in (model, model.predict, model.predict_on_batch):
        for rows in (frame, turned, frame.to_numpy()):
            np.testing.assert_array_equal(call(rows)[:, 0], expected)
    with pytest.raises(ValueError, match="'noise' of `X` holds NaN"):
        model.predict(frame.assign(noise=np.nan))
    with pytest.raises(ValueError, match="Column 0 of `X` does not survive float32"):
        EUMClassifier("f1", model=lambda _, outputs: linear(outputs)).fit(frame, y)


@pytest.mark.slow
def test_an_own_model_that_xla_cannot_compile_fits():
    def resizing(features, outputs):
        layers = keras.layers.Reshape((5, 1, 1)), keras.layers.Resizing(9, 2, "bicubic")
        return keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(outputs)])

    x, y = table("binary", 1000)
    assert EUMClassifier("f1", model=resizing, folds=1, **SMALL).fit(x, y).score(x, y) > 0.6


@pytest.mark.slow
def test_a_search_routes_groups_to_the_folds(monkeypatch):
    (x, y), planned, make_plan = table("binary", 600), [], plans.make_plan
    monkeypatch.setattr(
        plans, "make_plan", lambda *a, **k: planned.append(a[2]) or make_plan(*a, **k)
    )
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = EUMClassifier("f1", folds=1, **SMALL).set_fit_request(groups=True)
        GridSearchCV(estimator, {}, cv=GroupKFold(2)).fit(x, y, groups=np.arange(600) // 6)
    assert [len(set(groups)) for groups in planned] == [50, 50, 100]
