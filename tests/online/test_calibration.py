"""OMMA calibrates itself, and labels that are chosen by their outcome do not mislead it."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from keras_eum.layers import OMMA
from keras_eum.utilities import Constrained
from tests.online.cases import R8, scores_and_labels, with_late_labels
from tests.support import assert_same_course, parts_of, stream


def distorted(p, slope, offset, task="binary"):
    if task == "multiclass":
        return special.softmax(slope * np.log(p) + offset, 1).astype("float32")
    return special.expit(slope * special.logit(p) + offset).astype("float32")


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["binary", "multilabel", "multiclass"])
def test_a_calibrated_stream_gets_the_papers_decisions(task):
    p, y = stream(task, 20_000)
    own, plain = (OMMA("f1_macro", task=task, calibrate=one) for one in (True, False))
    np.testing.assert_array_equal(own.replay(p, y), plain.replay(p, y))


@pytest.mark.parametrize(("slope", "offset"), [(1, 4), (1, -3), (2, 2), (0.3, 0)])
def test_the_line_is_that_of_a_logistic_regression(slope, offset):
    p, y = stream("binary", 20_000)
    scores, omma = distorted(p, slope, offset), OMMA("f1")
    decisions = with_late_labels(omma, scores, y, size=500)
    logits = special.logit(scores.astype("float64"))
    oracle = LogisticRegression(C=1e6).fit(logits, y).predict_proba(logits)[:, 1]
    own_offset, stretch = parts_of(omma.get_state()).line[:, 0]
    assert abs(special.expit(own_offset + (1 + stretch) * logits[:, 0]) - oracle).mean() < 0.04
    assert metrics.f1_score(y, decisions) > metrics.f1_score(y, OMMA("f1").replay(p, y)) - 0.015
    np.testing.assert_array_equal(omma.freeze()(scores), omma(scores))
    np.testing.assert_array_equal(scores >= omma.thresholds(), omma(scores))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "options"), [("multiclass", {}), ("multilabel", {"top_k": 2})])
def test_several_columns(task, options):
    p, y = stream(task, 20_000)
    scores = distorted(p, 0.5, np.array([1.5, 0, 0, -1.5]), task)
    omma = OMMA("f1_macro", task=task, **options)
    omma.replay(p, y)
    best = omma.running_utility()
    omma.reset_state()
    omma.replay(scores, y)
    plain = OMMA("f1_macro", task=task, calibrate=False, **options)
    plain.replay(scores, y)
    assert plain.running_utility() + 0.03 < omma.running_utility() > best - 0.01
    assert np.mean(omma.freeze()(scores).numpy() != omma(scores).numpy()) < 1e-3


def test_how_labels_are_batched_changes_nothing():
    p, y = stream("binary", 1000)
    scores, omma, other = distorted(p, 1, 3), OMMA("f1"), OMMA("f1")
    whole = omma.replay(scores, y)
    parts = [other.replay(scores[at], y[at]) for at in np.split(np.arange(1000), [1, 64, 70, 700])]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert_same_course(other.get_state(), omma.get_state())
    other.reset_state()
    other.feedback(y, probabilities=scores, decisions=whole)
    learned = (parts_of(one.get_state()).line for one in (omma, other))
    assert parts_of(omma.get_state()).line[0, 0] < -2
    np.testing.assert_allclose(*learned, atol=1e-4)


@pytest.mark.parametrize("call", ["replay", "feedback"])
def test_rows_sorted_by_label_are_no_drift(call):
    p, y = stream("binary", 4000)
    (p, y), omma = (one[np.argsort(y, kind="stable")] for one in (p, y)), OMMA("f1")
    if call == "replay":
        decisions = omma.replay(p, y)
    else:
        omma.feedback(y, probabilities=p, decisions=(decisions := omma.decide(p)))
    assert not parts_of(omma.get_state()).line.any()
    assert omma.running_utility() == pytest.approx(metrics.f1_score(y, decisions))


def test_one_wild_row_and_certain_rows_move_nothing():
    p, y = stream("binary", 2000)
    p[:300], y[:300], p[1000], y[1000] = 0, np.arange(300) % 2, 1e-30, 1
    omma = OMMA("f1")
    omma.replay(p, y)
    assert not parts_of(omma.get_state()).line.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "gets_label",
    [
        lambda flagged, y: flagged,
        lambda flagged, y: flagged | y,
        lambda flagged, y: y,
        lambda flagged, y: flagged | y | (np.arange(len(y)) % 10 == 0),
    ],
)
def test_labels_for_flagged_rows_and_reported_misses(gets_label):
    p, y = scores_and_labels(20_000)
    omma = OMMA(R8)
    decisions = with_late_labels(omma, p, y, size=250, gets_label=gets_label)
    needed = np.mean(p >= np.quantile(p[y], 0.2))
    assert decisions.mean() == pytest.approx(needed, abs=0.015)
    assert metrics.recall_score(y, decisions) == pytest.approx(0.8, abs=0.015)
    assert omma.report()["recall"]["expected"] == pytest.approx(0.8, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_reviewed",
    [
        lambda at, flagged, p: flagged & (at < 30),
        lambda at, flagged, p: at < 6000,
        lambda at, flagged, p: flagged | (at < 6000),
        lambda at, flagged, p: flagged & (at % 2 == 0),
        lambda at, flagged, p: flagged & (p > 0.5),
        lambda at, flagged, p: at % 50 == 0,
        lambda at, flagged, p: at % 10 < 3,
    ],
)
def test_all_positives_are_reported_and_some_rows_reviewed(is_reviewed):
    (p, y), omma = scores_and_labels(20_000), OMMA("f1")
    decisions = np.zeros_like(p)
    for at in np.split(np.arange(len(p)), 80):
        decisions[at] = omma.decide(p[at])
        due = at[y[at] | is_reviewed(at, decisions[at, 0] == 1, p[at, 0])]
        omma.feedback(y[due], probabilities=p[due], decisions=decisions[due])
    best = OMMA("f1", calibrate=False).replay(p, y)
    assert metrics.f1_score(y, decisions) > metrics.f1_score(y, best) - 0.01


@pytest.mark.slow
def test_positives_come_at_once_and_negatives_at_night():
    (p, y), omma = scores_and_labels(20_000), OMMA("f1")
    decisions = np.zeros_like(p)
    for day in np.split(np.arange(len(p)), 10):
        for at in np.split(day, 8):
            decisions[at], due = omma.decide(p[at]), at[y[at]]
            omma.feedback(y[due], probabilities=p[due], decisions=decisions[due])
        due = day[~y[day]]
        omma.feedback(y[due], probabilities=p[due], decisions=decisions[due])
    best = OMMA("f1", calibrate=False).replay(p, y)
    assert metrics.f1_score(y, decisions) > metrics.f1_score(y, best) - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("offset", [3, -3])
def test_positives_and_negatives_in_two_calls_teach(offset):
    (p, y), omma = scores_and_labels(20_000), OMMA("f1")
    scores, decisions = distorted(p, 1, offset), np.zeros_like(p)
    for at in np.split(np.arange(len(p)), 80):
        decisions[at] = omma.decide(scores[at])
        for due in (at[y[at]], at[~y[at]]):
            omma.feedback(y[due], probabilities=scores[due], decisions=decisions[due])
    assert metrics.f1_score(y, decisions) > 0.95 * metrics.f1_score(y, OMMA("f1").replay(p, y))


@pytest.mark.slow
def test_flagged_rows_alone_teach_the_calibration():
    p, y = scores_and_labels(20_000)
    options = {"size": 250, "gets_label": lambda flagged, y: flagged | y}
    decisions = with_late_labels(OMMA("f1"), distorted(p, 1, 3), y, **options)
    assert metrics.f1_score(y, decisions) > 0.95 * metrics.f1_score(y, OMMA("f1").replay(p, y))


@pytest.mark.slow
def test_a_floor_on_precision_behind_scores_that_are_too_high(rng):
    p = rng.beta(0.3, 6, (60_000, 1))
    y, goal = rng.random(len(p)) < p[:, 0], Constrained("recall", at_least={"precision": 0.4})
    decisions = with_late_labels(OMMA(goal), distorted(p, 1, 2), y, delay=1000, size=250)
    assert metrics.precision_score(y, decisions) > 0.38 and decisions.sum() > 500


def test_a_rate_needs_a_calibration():
    with pytest.raises(ValueError, match=r"correction_rate=0.1 would have no effect"):
        OMMA("f1", calibrate=False, correction_rate=0.1)
