import json
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import keras_eum as eum
from keras_eum.utilities import Weighted
from tests.support import own_f1, stream

FLOOR = eum.utilities.Constrained("precision", at_least={"recall": 0.8})


def rows_with(tp, fp, fn, tn):
    return np.repeat([[1, 0, 1, 0], [1, 1, 0, 0]], [tp, fp, fn, tn], axis=1)


@given(st.tuples(*[st.integers(0, 60)] * 4).filter(sum), st.sampled_from([0.8, 0.95, 0.99]))
def test_rates_have_scipys_exact_intervals(counts, confidence):
    tp, fp, fn, tn = counts
    goal = eum.utilities.Constrained("accuracy", at_most={"false_positive_rate": 0.2})
    found = eum.report(goal, *rows_with(*counts), confidence=confidence)
    for name, hits, misses in [
        ("recall", tp, fn),
        ("precision", tp, fp),
        ("false_positive_rate", fp, tn),
        ("positive_rate", tp + fp, fn + tn),
        ("accuracy", tp + tn, fp + fn),
    ]:
        trials = hits + misses
        limits = stats.binomtest(hits, trials).proportion_ci(confidence) if trials else (0, 1)
        assert [found[name]["low"], found[name]["high"]] == pytest.approx(limits, abs=1e-9)
        assert found[name]["value"] == pytest.approx(hits / max(trials, 1)) and found[name]["exact"]


@pytest.mark.parametrize(
    ("hits", "met", "holds", "words"),
    [
        (87, True, True, "holds"),
        (86, True, None, "met here, but not certain"),
        (73, False, None, "within chance"),
        (72, False, False, "missed"),
    ],
)
def test_a_verdict_is_a_one_sided_binomial_test(hits, met, holds, words):
    above, below = (
        stats.binomtest(hits, 100, 0.8, side).pvalue < 0.05 for side in ("greater", "less")
    )
    assert (above, below) == (holds is True, holds is False)
    found = eum.report(FLOOR, *rows_with(hits, 50, 100 - hits, 300))
    assert (found["recall"]["met"], found["recall"]["holds"]) == (met, holds)
    (line,) = [line for line in str(found).splitlines() if line.startswith("recall")]
    assert line.endswith(words) and ">= 0.8" in line


def test_it_converts_to_plain_values():
    found = eum.report(FLOOR, *rows_with(8, 2, 2, 30))
    assert json.loads(json.dumps(found.to_dict())) == dict(found)
    assert pickle.loads(pickle.dumps(found)) == found and found["rows"] == 42


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_values_are_scikit_learns_and_marked_as_approximate(task, rng):
    p, y = stream(task, 300)
    decisions, weights = p.argmax(1) if task == "multiclass" else p > 0.3, rng.random(300)
    found = eum.report("f1_macro", y, decisions, task=task, sample_weight=weights)
    expected = metrics.f1_score(y, decisions, average="macro", sample_weight=weights)
    assert found["f1_macro"]["value"] == pytest.approx(expected)
    assert not found["f1_macro"]["exact"] and "approximate" in str(found)


@pytest.mark.parametrize(
    ("task", "utility", "weighted"),
    [
        ("binary", "g_mean", False),
        ("binary", "f1", False),
        ("binary", "recall", True),
        ("multiclass", "f1_macro", False),
        ("multilabel", "recall_micro", False),
    ],
)
@pytest.mark.sweep
def test_intervals_cover_without_being_wide(task, utility, weighted, rng):
    p, y = stream(task, 50_000)
    decisions = np.eye(4)[p.argmax(1)] if task == "multiclass" else p > 0.4
    weights = rng.lognormal(size=len(y)) if weighted else np.ones(len(y))
    metric = eum.metrics.UtilityScore(utility, task=task)
    metric.update_state(y, 1.0 * decisions, weights)
    found = [
        eum.report(utility, y[rows], decisions[rows], task=task, sample_weight=weights[rows])
        for rows in rng.integers(len(y), size=(200, 500))
    ]
    value, low, high = (np.array([r[utility][k] for r in found]) for k in ("value", "low", "high"))
    missed = (low > float(metric.result())) | (high < float(metric.result()))
    assert missed.sum() <= stats.binom.ppf(0.99, 200, 0.05)
    # Under skewed weights, it must allow for a heavy miss that these rows do not show.
    assert np.mean(high - low) < (4 if weighted else 1.4) * 2 * 1.96 * value.std()


def test_copies_of_a_row_are_no_new_evidence_in_a_group_or_an_image():
    y, decisions = rows_with(40, 20, 10, 130)
    once = eum.report("recall", y, decisions)["recall"]
    ids = pd.Series([f"customer {i}" for i in range(200)]).repeat(9)
    grouped = eum.report("recall", y.repeat(9), decisions.repeat(9), groups=ids)["recall"]
    images = (part.repeat(9).reshape(200, 3, 3, 1) for part in (y, decisions))
    assert eum.report("recall", *images)["recall"] == pytest.approx(grouped)
    assert once["low"] - 0.05 < grouped["low"] < once["low"] and not grouped["exact"]


def test_a_users_utility_gets_nearly_the_exact_interval():
    rows = rows_with(400, 200, 100, 1300)
    own, exact = eum.report(own_f1, *rows)["own_f1"], eum.report("f1", *rows)["f1"]
    for key in ("value", "low", "high"):
        assert own[key] == pytest.approx(exact[key], abs=0.003)


def test_flagged_rows_alone_get_a_note():
    assert "recall is unknown" in str(eum.report(FLOOR, [1, 0, 1], [1, 1, 1]))


@pytest.mark.parametrize(
    ("decisions", "options", "message"),
    [
        ([0.9, 0.2], {}, "`decisions` must be 0 or 1"),
        ([1, 0, 1], {}, "decisions"),
        ([1, 0], {"confidence": 95}, "confidence=95"),
        ([1, 0], {"groups": ["a", None]}, "no id in row 1"),
        ([1, 0], {"groups": [1]}, "`groups` has shape"),
    ],
)
def test_bad_input_is_named(decisions, options, message):
    with pytest.raises(ValueError, match=message):
        eum.report("f1", [1, 0], decisions, **options)


@pytest.mark.parametrize("audited", [0, 0.05])
def test_ignoring_the_unflagged_rows_leaves_only_precision_known(audited, rng):
    p = rng.beta(0.3, 2, 3000)
    y, flags, draws = rng.random(3000) < p, p > 0.3, rng.random(3000)
    found = eum.report("f1", np.where(flags | (draws < audited), y, -1), flags, ignore_class=-1)
    assert [found[name]["value"] for name in ("f1", "recall", "positive_rate")] == [None] * 3
    assert found["precision"]["value"] == pytest.approx(y[flags].mean())
    assert "only precision is known" in str(found).replace("\n", " ")
    found = eum.report("f1", np.where(draws < 0.5, y, -1), flags, ignore_class=-1)
    assert found["recall"]["value"] == pytest.approx(flags[y & (draws < 0.5)].mean())


def test_an_interval_that_is_undefined_leaves_the_verdict_open():
    def precision(c):
        return keras.ops.sum(c.tp) / keras.ops.sum(c.tp + c.fp)

    goal = eum.utilities.Constrained("recall", at_least=[(precision, 0.5)])
    assert "met here, but not certain" in str(eum.report(goal, [1, 0, 1, 0], [1, 0, 0, 0]))


def test_precision_over_both_classes_needs_the_unflagged_rows_too():
    found = eum.report("precision_macro", [1, 0, -1] * 99, [1, 1, 0] * 99, ignore_class=-1)
    assert found["precision_macro"]["value"] is None and found["precision"]["value"] == 0.5


@pytest.mark.parametrize("name", ["sample_weight", "groups"])
def test_a_reordered_column_is_refused(name):
    y = pd.Series([0, 1] * 5)
    with pytest.raises(ValueError, match=f"`y_true` and `{name}`"):
        eum.report("f1", y, y, **{name: pd.Series(range(1, 11))[::-1]})


def test_no_sample_shows_that_a_weighted_bound_holds():
    y, decisions = rows_with(950, 50, 50, 950)
    money = eum.utilities.Constrained("precision", at_least=[(Weighted("recall", "amount"), 0.8)])
    for name, found in (
        ("recall", eum.report(FLOOR, y, decisions, sample_weight=np.ones(2000))),
        ("recall_by_amount", eum.report(money, y, decisions, context={"amount": 2 + y})),
    ):
        shown = [found[name][key] for key in ("holds", "exact", "holds_at_these_weights")]
        assert shown == [None, False, True] and "only if no heavier rows exist" in str(found)
    assert eum.report(FLOOR, y, decisions, sample_weight=np.ones(2000, bool))["recall"]["holds"]
    assert eum.report(money, y, decisions, context={"amount": y})["recall_by_amount"]["holds"]
