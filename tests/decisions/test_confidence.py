"""Draws from a known population, so that each rule's true figures are known."""

import re
from functools import partial

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from keras_eum._rows.held_out import read_held_out
from keras_eum.decisions import frank_wolfe, tune_thresholds
from keras_eum.decisions._certify import certified_rule
from keras_eum.decisions._problem import Problem
from keras_eum.metrics import UtilityScore
from keras_eum.utilities import Constrained
from tests.support import score, stream

FLOOR = Constrained("precision", at_least={"recall": 0.8})
DRAWS = 200


def chance_allows(draws, confidence):
    return stats.binom.ppf(0.99, draws, 1 - confidence)


def drawn_until_settled(draw, bound):
    """Up to `DRAWS` figures. Fewer once their misses are shown to be well within the allowance."""
    found, allowed = [], chance_allows(DRAWS, 0.95) / DRAWS
    while len(found) < DRAWS:
        found.append(draw())
        if stats.binom.cdf(np.sum(np.less(found, bound)), len(found), allowed) < 0.01:
            break
    return np.array(found)


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_a_recall_floor_cuts_at_the_binomial_order_statistic(confidence):
    p, y = stream("binary", 1000)
    goal = Constrained("specificity", at_least={"recall": 0.8})
    hits = metrics.confusion_matrix(y, tune_thresholds(goal, y, p, confidence=confidence)(p))[1, 1]
    assert hits == stats.binom.ppf(confidence, y.sum(), 0.8) + 1


@pytest.mark.parametrize(
    ("objective", "at_least", "at_most"),
    [
        ("precision", {"recall": 0.8}, {}),
        ("recall", {"precision": 0.7}, {}),
        ("f1", {"recall": 0.5, "specificity": 0.8}, {}),
        ("recall", {"precision": 0.6}, {"positive_rate": 0.3}),
        ("recall", {}, {"false_positive_rate": 0.1}),
    ],
)
@pytest.mark.slow
def test_rates_hold_together_at_a_small_cost(objective, at_least, at_most, rng):
    p, y = stream("binary", 40_000)
    goal, found = Constrained(objective, at_least=at_least, at_most=at_most), {0.9: [], None: []}
    for rows in rng.integers(len(y), size=(DRAWS, 2000)):
        for confidence, results in found.items():
            cut = tune_thresholds(goal, y[rows], p[rows], confidence=confidence).thresholds()
            tn, fp, fn, tp = np.bincount(2 * y + (p[:, 0] >= cut))
            true = {"precision": tp / (tp + fp), "recall": tp / (tp + fn)}
            true |= {"specificity": tn / (tn + fp), "false_positive_rate": fp / (tn + fp)}
            true |= {"positive_rate": (tp + fp) / len(y), "f1": 2 * tp / (2 * tp + fp + fn)}
            missed = [true[name] < bound for name, bound in at_least.items()]
            missed += [true[name] > bound for name, bound in at_most.items()]
            results.append((any(missed), true[objective]))
    (misses, value), (plain_misses, plain_value) = (np.sum(one, axis=0) for one in found.values())
    assert misses <= chance_allows(DRAWS, 0.9) < plain_misses
    assert value > 0.88 * plain_value


def beta_rows(rng, count):
    p = rng.beta(0.3, 2, count)
    return p, rng.random(count) < p


def true_rates(cut):
    """The precision and the recall of a threshold on all of `beta_rows`' population."""
    flagged, caught = stats.beta.sf(cut, 0.3, 2), stats.beta.sf(cut, 1.3, 2)
    return {"precision": caught * 0.3 / 2.3 / flagged, "recall": caught}


def cut_of(goal, y, p, **options):
    """NaN, which misses no bound, where the rows are refused as too few."""
    try:
        return tune_thresholds(goal, y, p, **options).thresholds()[0]
    except ValueError as error:
        assert "No rule can be shown" in str(error)
        return np.nan


@pytest.mark.parametrize(
    ("objective", "bounded", "bound"), [("precision", "recall", 0.8), ("recall", "precision", 0.45)]
)
@pytest.mark.sweep
def test_by_default_a_floor_holds_on_new_rows(objective, bounded, bound, rng):
    goal, draws = Constrained(objective, at_least={bounded: bound}), range(DRAWS)
    samples = [beta_rows(rng, 1000) for _ in draws]
    promised, plain = (
        true_rates(np.array([cut_of(goal, y, p, **options) for p, y in samples]))[bounded]
        for options in ({}, {"confidence": None})
    )
    assert np.sum(promised < bound) <= chance_allows(DRAWS, 0.95) < np.sum(plain < bound)
    assert np.isnan(promised).sum() < DRAWS / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "objective", "bounded", "bound", "weighted"),
    [
        ("binary", "precision", "recall", 0.7, True),
        ("binary", "recall", "g_mean", 0.62, False),
        ("multilabel", "precision_micro", "recall_micro", 0.8, False),
        ("multiclass", "accuracy", "recall_macro", 0.47, False),
    ],
)
def test_other_goals_hold_by_approximation(task, objective, bounded, bound, weighted, rng):
    p, y = stream(task, 50_000)
    weights = rng.lognormal(size=len(y)) if weighted else np.ones(len(y))
    goal = Constrained(objective, at_least={bounded: bound})
    metric = UtilityScore(bounded, task=task)

    def draw():
        rows = rng.integers(len(y), size=1200 if task == "multilabel" else 2500)
        rule = tune_thresholds(goal, y[rows], p[rows], task=task, sample_weight=weights[rows])
        metric.reset_state()
        return float(metric(y, rule(p), weights))

    found = drawn_until_settled(draw, bound)
    assert np.sum(found < bound) <= chance_allows(DRAWS, 0.95)
    assert found.mean() < bound + 0.15


@pytest.mark.slow
def test_like_rows_need_groups(rng):
    def recall(grouped):
        p, y = (np.repeat(part, 20) for part in beta_rows(rng, 600))
        p = p * rng.uniform(0.999, 1, len(p))
        groups = np.arange(len(p)) // 20 if grouped else None
        return true_rates(tune_thresholds(FLOOR, y, p, groups=groups).thresholds()[0])["recall"]

    recalls, unaware = (drawn_until_settled(partial(recall, one), 0.8) for one in (True, False))
    assert np.sum(recalls < 0.8) <= chance_allows(DRAWS, 0.95) < np.sum(unaware < 0.8)
    assert recalls.mean() < 0.9


def test_a_small_cap_is_nearly_spent_on_weighted_rows(rng):
    p, y = beta_rows(rng, 200_000)
    goal = Constrained("recall", at_most={"positive_rate": 0.002})
    cut = cut_of(goal, y, p, sample_weight=rng.uniform(1, 2, len(y)))
    assert 0.0016 < stats.beta.sf(cut, 0.3, 2) < 0.002


@pytest.mark.parametrize("goal", [FLOOR, Constrained("recall", at_least={"precision": 0.4})])
def test_copied_rows_count_once(goal, rng):
    p, y = beta_rows(rng, 2000)
    copied = rng.permutation(np.r_[np.arange(2000), rng.choice(np.flatnonzero(y), 1500)])
    assert cut_of(goal, y[copied], p[copied]) == cut_of(goal, y, p)
    assert cut_of(goal, y[copied], p[copied], groups=np.arange(3500)) != cut_of(goal, y, p)


@pytest.mark.parametrize("digits", [1, 2, 3, 4])
def test_scores_that_tie_by_chance_are_no_copies(digits, rng):
    p, y = beta_rows(rng, 20_000)
    p = p.round(digits)
    assert cut_of(FLOOR, y, p) == cut_of(FLOOR, y, p, groups=np.arange(len(p)))


def test_other_rows_choose_among_the_certified_rules(rng):
    goal, errors = Constrained("f1", at_least={"recall": 0.1}), {True: [], False: []}
    for _ in range(100):
        drawn = (read_held_out(*beta_rows(rng, 400)[::-1], None, None) for _ in range(2))
        apart, others = (Problem.of(goal, rows) for rows in drawn)
        for is_helped, found in errors.items():
            rule = certified_rule(apart, 0.95, 0, others if is_helped else None)
            true = stats.hmean([*true_rates(rule.thresholds()[0]).values()])
            found.append(apart.value_of(rule) - true)
    assert abs(np.mean(errors[True])) < 0.012 and np.mean(errors[False]) > 0.03


@pytest.mark.slow
def test_a_bound_under_a_budget_keeps_a_margin():
    (p, y), (new, y_new) = stream("multilabel", 4000), stream("multilabel", 100_000, seed=1)
    goal = Constrained("recall_micro", at_least={"recall_macro": 0.67})
    plain, promised = (
        score("recall_macro", y_new, rule(new), task="multilabel")
        for confidence in (None, 0.95)
        for rule in [frank_wolfe(goal, y, p, task="multilabel", top_k=2, confidence=confidence)]
    )
    assert promised >= 0.67 and plain > 0.65


def test_logits_give_the_same_decisions():
    p, y = stream("binary", 1000)
    logits = special.logit(p.astype("float64"))
    np.testing.assert_array_equal(
        tune_thresholds(FLOOR, y, logits, from_logits=True, confidence=0.9)(logits),
        tune_thresholds(FLOOR, y, p, confidence=0.9)(p),
    )


def test_too_few_rows_get_a_number_that_is_enough():
    y = np.arange(1000) % 10 == 0
    goal, p = Constrained("precision", at_least={"recall": 0.9}), 0.2 + 0.5 * y
    with pytest.raises(ValueError, match=r"on 100 rows\. It takes about") as caught:
        tune_thresholds(goal, y[:100], p[:100], confidence=0.95)
    needed = int(re.search(r"about (\d+)", str(caught.value))[1])
    assert 290 <= needed <= 330  # 29 positives, as 0.9**29 < 0.05 < 0.9**28
    rule = tune_thresholds(goal, y[:needed], p[:needed], confidence=0.95)
    np.testing.assert_array_equal(rule(p), y)


def test_what_cannot_be_promised_is_refused():
    p, y = stream("binary", 1000)
    impossible = Constrained("f1", at_least={"recall": 0.9}, at_most={"positive_rate": 0.05})
    for goal, confidence, message in [
        (impossible, 0.95, r"nearest rule found, .* is 0\.\d+, .*Loosen the bounds"),
        (impossible, None, "Loosen the bounds"),
        ("f1", 0.9, "has none"),
        (FLOOR, 1, "confidence=1"),
    ]:
        with pytest.raises(ValueError, match=message):
            tune_thresholds(goal, y, p, confidence=confidence)
