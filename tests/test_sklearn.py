import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import sparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier, make_scorer
from tests.support import COSTS, money, table

SMALL = {
    "hidden_units": 16,
    "batch_size": 64,
    "max_epochs": 3,
    "learning_rate": 0.02,
    "random_state": 0,
}
REPEATS = "Batches and the validation split are drawn by row, so a weight is not a repeated row."
INHERENT = {
    "check_sample_weight_equivalence_on_dense_data": REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": REPEATS,
    "check_classifiers_train": "`predict` is for the utility, not the most probable class.",
}


def linear(features, outputs):
    return keras.Sequential([keras.Input((features,)), keras.layers.Dense(outputs)])


@parametrize_with_checks(
    [EUMClassifier("f1_macro", **SMALL)], expected_failed_checks=lambda _: INHERENT
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_text_labels_a_dataframe_pickling_and_export(tmp_path, capsys):
    x, y = table("binary", 3000)
    frame, labels = pd.DataFrame(1000 * x + 5000, columns=list("abcde")), np.where(y, "fraud", "ok")
    fitted = EUMClassifier("f2", pos_label="fraud", verbose=2, **SMALL).fit(frame, labels)
    assert "val_f2" in capsys.readouterr().out
    predicted, p = fitted.predict(frame), fitted.predict_proba(frame)
    expected = metrics.fbeta_score(labels, predicted, beta=2, pos_label="fraud")
    assert fitted.score(frame, labels) == pytest.approx(expected)
    assert expected > metrics.fbeta_score(y, x[:, 0] > 0, beta=2) + 0.1
    assert abs(p[:, 0] - 1 / (1 + np.exp(-x[:, 0]))).mean() < 0.07
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(frame), p)
    np.testing.assert_array_equal(clone(fitted).fit(frame, labels).predict_proba(frame), p)
    eum.export_saved_model(fitted.model_, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    answer = served.signatures["serving_default"](features=tf.constant(frame.to_numpy()))
    np.testing.assert_array_equal(answer["decisions"][:, 0], predicted == "fraud")

    with pytest.raises(ValueError, match="pos_label='spam'"):
        fitted.set_params(pos_label="spam").fit(frame[["a"]], labels)
    np.testing.assert_array_equal(fitted.predict(frame), predicted)
    with pytest.raises(ValueError, match="pos_label=None"):
        EUMClassifier("f1").fit(frame, labels)


def test_sparse_multilabel_with_a_budget():
    x, y = table("multilabel", 900)
    x = sparse.csr_array(x)
    fitted = EUMClassifier("f1_macro", top_k=2, **SMALL).fit(x, sparse.csr_array(y))
    assert (fitted.predict(x).sum(1) == 2).all()
    assert fitted.score(x, y) == pytest.approx(
        metrics.f1_score(y, fitted.predict(x), average="macro")
    )
    assert fitted.score(x, y) > 0.5


def test_sample_weights_move_the_probabilities():
    x, y = table("binary", 900)
    w = np.where(y == 1, 9.0, 1)
    p = EUMClassifier("f1", model=linear, **SMALL).fit(x, y, sample_weight=w).predict_proba(x)[:, 1]
    assert np.average(p, weights=w) == pytest.approx(np.average(y, weights=w), abs=0.03)


def test_a_floor_and_a_model_that_ends_in_a_sigmoid():
    def with_sigmoid(features, outputs):
        return keras.Sequential([keras.Input((features,)), keras.layers.Dense(outputs, "sigmoid")])

    x, y = table("binary", 5000)
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.9})
    fitted = EUMClassifier(goal, model=with_sigmoid, **SMALL).fit(x, y)
    assert not fitted.model_.layers[1].from_logits
    assert metrics.recall_score(y, fitted.predict(x)) == pytest.approx(0.9, abs=0.03)


def test_it_stops_early():
    x, y = table("binary", 500)
    fitted = EUMClassifier("f1", model=linear, **{**SMALL, "max_epochs": 99, "patience": 2}).fit(
        x, y
    )
    assert 3 <= len(fitted.validation_scores_) < 30


def test_a_grid_search_over_a_pipeline_with_a_cost_matrix():
    x, y = table("multiclass", 900)
    steps = make_pipeline(StandardScaler(), EUMClassifier(money, model=linear, **SMALL))
    search = GridSearchCV(steps, {"eumclassifier__learning_rate": [1e-9, 0.05]}, cv=2).fit(x, y)
    assert search.best_params_ == {"eumclassifier__learning_rate": 0.05}
    assert search.score(x, y) == pytest.approx(COSTS[y, search.predict(x)].mean())


@pytest.mark.parametrize(
    ("task", "name"),
    [("binary", "f1"), ("multiclass", "f1_macro"), ("multiclass", "balanced_accuracy")],
)
def test_a_scorer_equals_scikit_learns(task, name):
    x, y = table(task, 300)
    ours, theirs = (
        cross_val_score(LogisticRegression(), x, y, scoring=s) for s in (make_scorer(name), name)
    )
    np.testing.assert_allclose(ours, theirs)


def test_a_scorer_lets_scikit_learn_tune_under_a_constraint():
    x, y = table("binary", 600)
    labels = np.where(y, "fraud", "ok")
    scorer = make_scorer(
        eum.utilities.Constrained("precision", at_least={"recall": 0.9}), pos_label="fraud"
    )
    fitted = LogisticRegression().fit(x, labels)
    tuned = TunedThresholdClassifierCV(fitted, scoring=scorer, cv="prefit", refit=False).fit(
        x, labels
    )
    assert 0.9 <= metrics.recall_score(labels, tuned.predict(x), pos_label="fraud") < 0.93


def test_probabilities_are_not_taken_for_logits():
    def flattened(features, outputs):
        return keras.Sequential([keras.layers.Dense(outputs, "sigmoid"), keras.layers.Flatten()])

    with pytest.raises(ValueError, match="from_logits=None"):
        EUMClassifier("f1", model=flattened).fit(*table("binary"))
