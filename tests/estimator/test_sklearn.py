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
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier, make_scorer
from tests.support import COSTS, money, table

SMALL = {
    "hidden_units": 16,
    "batch_size": 64,
    "max_epochs": 3,
    "learning_rate": 0.02,
    "random_state": 0,
    "folds": 1,
}
REPEATS = "Batches and the validation split are drawn by row, so a weight is not a repeated row."
INHERENT = {
    "check_sample_weight_equivalence_on_dense_data": REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": REPEATS,
    "check_classifiers_train": "`predict` is for the utility, not the most probable class.",
}


def linear(features, outputs):
    return keras.Sequential([keras.Input((features,)), keras.layers.Dense(outputs)])


@estimator_checks.parametrize_with_checks(
    [EUMClassifier("f1_macro", **SMALL)], expected_failed_checks=lambda _: INHERENT
)
@pytest.mark.slow
def test_estimator_checks(estimator, check, monkeypatch):
    if check.func.__name__.endswith("_invariance"):
        # These ask for float64's precision, but some CPUs round a float32 row by its place.
        def close(actual, desired, **options):
            np.testing.assert_allclose(actual, desired, **{**options, "rtol": 1e-5})

        for name in ("assert_allclose", "assert_allclose_dense_sparse"):
            monkeypatch.setattr(estimator_checks, name, close)
    check(estimator)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_floor_and_a_model_that_ends_in_a_sigmoid():
    def with_sigmoid(features, outputs):
        return keras.Sequential([keras.Input((features,)), keras.layers.Dense(outputs, "sigmoid")])

    x, y = table("binary", 5000)
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.9})
    fitted = EUMClassifier(goal, model=with_sigmoid, confidence=None, **SMALL).fit(x, y)
    assert not fitted.model_.layers[1].from_logits
    assert fitted.model_.inputs[0].name == "features"
    assert metrics.recall_score(y, fitted.predict(x)) == pytest.approx(0.9, abs=0.03)


def test_it_stops_early():
    x, y = table("binary", 500)
    fitted = EUMClassifier("f1", model=linear, **{**SMALL, "max_epochs": 99, "patience": 2}).fit(
        x, y
    )
    assert 3 <= len(fitted.validation_scores_) < 30


@pytest.mark.slow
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


@pytest.mark.slow
def test_one_against_the_rest_keeps_each_members_rule():
    x, y = table("multilabel", 400)
    wrapper = OneVsRestClassifier(EUMClassifier("f2", model=linear, **SMALL)).fit(x, y[:, 2:])
    own = np.transpose([member.predict(x) for member in wrapper.estimators_])
    np.testing.assert_array_equal(wrapper.predict(x), own)
    assert (own != (wrapper.predict_proba(x) > 0.5)).any()


@pytest.mark.parametrize(
    ("task", "options"),
    [("binary", {"pos_label": 0}), ("multiclass", {}), ("multilabel", {"top_k": 2})],
)
@pytest.mark.sweep
def test_the_decision_function_gives_the_decisions(task, options):
    x, y = table(task, 300)
    fitted = EUMClassifier("f2_macro", model=linear, **options, **SMALL).fit(x, y)
    scores = fitted.decision_function(x)
    decisions = scores.argmax(1) if task == "multiclass" else scores > 0
    np.testing.assert_array_equal(decisions, fitted.predict(x))


@pytest.mark.parametrize(
    "change",
    [lambda x: x * 1e-11, lambda x: 1.7e9 + 10 * x, lambda x: sparse.csr_array(x * 1e-11)],
)
@pytest.mark.slow
def test_a_columns_unit_and_origin_do_not_matter(change, rng, tmp_path):
    x = rng.normal(size=(900, 2))
    y, changed = x[:, 0] > 1, change(x)
    fitted = pickle.loads(pickle.dumps(EUMClassifier("f1", **SMALL).fit(changed, y)))
    assert metrics.f1_score(y, fitted.predict(changed)) > 0.9
    eum.export_saved_model(fitted.model_, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    rows = changed.toarray() if sparse.issparse(changed) else changed
    answer = served.signatures["serving_default"](tf.constant(rows, fitted.model_.inputs[0].dtype))
    np.testing.assert_array_equal(answer["decisions"][:, 0], fitted.predict(changed))


def test_a_scorer_keeps_a_class_that_a_fold_lacks():
    fitted = KNeighborsClassifier(1).fit([[0], [1], [2], [3]], [0, 1, 2, 3])
    x, y = [[1]] * 7 + [[3]] * 9, [1] * 8 + [3] * 8
    scorer = pickle.loads(pickle.dumps(make_scorer("specificity_macro")))
    assert scorer(fitted, x, y) == pytest.approx(0.9375)
    assert make_scorer(money)(fitted, x, y) == pytest.approx(COSTS[y, fitted.predict(x)].mean())


def test_labels_of_an_average_are_the_classes_themselves():
    x, y = table("multiclass", 300)
    utility = eum.utilities.get("f1_macro", labels=[2, 3])
    fitted = EUMClassifier(utility, model=linear, **SMALL).fit(x, y + 1)
    expected = metrics.f1_score(y + 1, fitted.predict(x), labels=[2, 3], average="macro")
    assert [fitted.score(x, y + 1), make_scorer(utility)(fitted, x, y + 1)] == pytest.approx(
        [expected] * 2
    )


@pytest.mark.parametrize(("positives", "folds"), [(2, "auto"), (2, 1), (9, "auto")])
@pytest.mark.slow
def test_a_few_positives_are_still_held_out_and_one_is_refused(positives, folds):
    x, _ = table("binary", 500)
    estimator = EUMClassifier("f1", model=linear, max_epochs=1, folds=folds, random_state=0)
    with pytest.warns(UserWarning, match=f"only {1 if folds == 1 else positives} positive"):
        estimator.fit(x, np.arange(500) < positives)
    with pytest.raises(ValueError, match="at least two of each class"):
        estimator.fit(x, np.arange(500) < 1)


@pytest.mark.slow
def test_confidence_certifies_the_floor_of_the_named_class():
    x, y = table("binary", 12_000)
    labels = np.where(y, "fraud", "ok")
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.8})
    options = {"pos_label": "fraud", "folds": 2, "max_epochs": 2, "random_state": 0}
    classifier = EUMClassifier(goal, confidence=0.99, **options).fit(x[:2000], labels[:2000])
    found = classifier.report_["recall"]
    assert found["holds"] and found["exact"] and classifier.report_["rows"] == 400
    recall = np.mean(classifier.predict(x[2000:])[y[2000:] == 1] == "fraud")
    assert max(0.8, found["low"]) < recall < found["high"]
