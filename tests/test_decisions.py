import itertools

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from keras_eum.decisions import block_coordinate_ascent, frank_wolfe, tune_thresholds
from keras_eum.utilities import Constrained
from tests.support import COSTS, money, own_f1, score, stream


def all_cuts(p):
    return [p >= t for t in np.append(np.unique(p), 2)]


@pytest.mark.parametrize(
    ("utility", "oracle"),
    [("f1", metrics.f1_score), ("mcc", metrics.matthews_corrcoef), (own_f1, metrics.f1_score)],
)
@given(seed=st.integers(0, 1000), digits=st.sampled_from([0, 1, 7]))
def test_one_column_equals_brute_force(utility, oracle, seed, digits):
    p, y = stream("binary", 30, seed=seed)
    p, w = p.round(digits), np.linspace(0.5, 2, 30)
    found = oracle(y, tune_thresholds(utility, y, p, sample_weight=w)(p), sample_weight=w)
    assert found == pytest.approx(max(oracle(y, d, sample_weight=w) for d in all_cuts(p)))


def test_neighbouring_floats_are_told_apart():
    for p in ([0, 1e-30], [0.5, np.nextafter(np.float32(0.5), 1)], [1 - 6e-8, 1]):
        p = np.array(p, "float32")
        assert tune_thresholds("f1", [0, 1], p)(p).numpy().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("utility", "average"),
    [("f1_macro", "macro"), ("f1_micro", "micro"), ("f1_weighted", "weighted"), (own_f1, "macro")],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_several_labels_equal_brute_force(utility, average, seed):
    p, y = stream("multilabel", 14, 2, seed)
    rule = tune_thresholds(utility, y, p, task="multilabel", shrinkage=0)
    pairs = itertools.product(*map(all_cuts, p.T))
    best = max(
        metrics.f1_score(y, np.transpose(d), average=average, zero_division=0) for d in pairs
    )
    assert metrics.f1_score(y, rule(p), average=average, zero_division=0) == pytest.approx(best)
    np.testing.assert_array_equal(p >= rule.thresholds(), rule(p))


def test_shrinkage_moves_a_rare_label_most():
    p, y = stream("multilabel", 2000)
    y[np.flatnonzero(y[:, 3])[2:], 3] = 0
    own, shrunk, shared = (
        special.logit(
            tune_thresholds("f1_macro", y, p, task="multilabel", shrinkage=s).thresholds()
        )
        for s in (0, 10, 1e9)
    )
    assert np.ptp(shared) < 1e-4
    np.testing.assert_allclose(
        shrunk - shared, (own - shared) * y.sum(0) / (y.sum(0) + 10), atol=1e-4
    )


@pytest.mark.parametrize("utility", ["f1_macro", "g_mean", money])
def test_no_single_class_offset_can_improve(utility):
    p, y = stream("multiclass", 300)
    rule = tune_thresholds(utility, y, p, shrinkage=0)
    found, slopes = score(utility, y, rule(p)), rule.get_weights()[0][0]
    assert found > score(utility, y, p)
    for j, factor in itertools.product(range(4), (0.3, 0.7, 0.9, 1.1, 1.5, 3)):
        moved = p * slopes * np.where(np.arange(4) == j, factor, 1)
        assert score(utility, y, moved / moved.sum(1, keepdims=True)) <= found + 1e-6


def test_class_offsets_leave_a_g_mean_of_zero():
    p, y = stream("multiclass", 500)
    skewed = special.softmax(np.log(p) + np.array([0, 0, -9, -14]), axis=1)
    assert score("g_mean", y, skewed) == 0
    assert score("g_mean", y, tune_thresholds("g_mean", y, skewed, shrinkage=0)(skewed)) > 0.55


def test_frank_wolfe_finds_known_optima():
    p, y = stream("multiclass", 5000)
    bayes = COSTS[y, (p @ COSTS).argmax(1)].mean()
    assert score(money, y, frank_wolfe(money, y, p)(p)) >= bayes - 1e-5
    p, y = stream("multilabel", 5000, 8)
    decisions = frank_wolfe("recall_macro", y, p, task="multilabel", top_k=2)(p).numpy()
    ratios = p / y.mean(0)
    best = metrics.recall_score(y, ratios >= np.sort(ratios)[:, [-2]], average="macro")
    assert (decisions.sum(1) == 2).all()
    assert metrics.recall_score(y, decisions, average="macro") == pytest.approx(best, abs=2e-3)


def test_a_mixture_randomizes_where_no_single_rule_will_do(rng, tmp_path):
    """The probabilities carry no signal, and so little spread that each rule takes one class."""
    y = rng.integers(0, 3, 3000)
    p = (np.array([0.5, 0.3, 0.2]) + rng.uniform(-1e-5, 1e-5, (3000, 3))).astype("float32")
    rule = frank_wolfe("h_mean", y, p)
    assert score("h_mean", y, rule(p)) > 0.31
    keras.Sequential([keras.Input((3,)), rule]).save(tmp_path / "rule.keras")
    loaded = keras.saving.load_model(tmp_path / "rule.keras")
    np.testing.assert_array_equal(loaded.predict(p[::-1], batch_size=77, verbose=0)[::-1], rule(p))


@pytest.mark.parametrize("top_k", [None, 1])
def test_no_single_row_can_improve_on_coordinate_ascent(top_k):
    p, _ = stream("multilabel", 25, 3)

    def expected_f1(d):
        return np.mean(2 * (p * d).sum(0) / (p.sum(0) + d.sum(0)))

    decisions = block_coordinate_ascent("f1_macro", p, task="multilabel", top_k=top_k)
    options = np.eye(3) if top_k else list(itertools.product((0, 1), repeat=3))
    assert top_k is None or (decisions.sum(1) == 1).all()
    for row, option in itertools.product(range(25), options):
        changed = decisions.copy()
        changed[row] = option
        assert expected_f1(changed) <= expected_f1(decisions) + 1e-5


def test_coordinate_ascent_takes_any_utility():
    p, y = stream("multiclass", 2000)
    decisions = block_coordinate_ascent(money, p, task="multiclass")
    np.testing.assert_array_equal(decisions.argmax(1), (p @ COSTS).argmax(1))
    assert score("g_mean", y, block_coordinate_ascent("g_mean", p, task="multiclass")) > score(
        "g_mean", y, p
    )


@pytest.mark.filterwarnings("error:The constraint")
@pytest.mark.parametrize("fit", [tune_thresholds, frank_wolfe])
@pytest.mark.parametrize(
    ("task", "objective", "floor", "bound"),
    [
        ("binary", "precision", "recall", 0.9),
        ("multilabel", "precision_micro", "recall_macro", 0.8),
        ("multiclass", "accuracy", "min_recall", 0.55),
    ],
)
def test_offline_rules_meet_a_floor(fit, task, objective, floor, bound):
    p, y = stream(task, 1500)
    assert score(floor, y, p, task=task) < bound
    decisions = fit(Constrained(objective, at_least={floor: bound}), y, p, task=task)(p)
    assert bound - 1e-6 <= score(floor, y, decisions, task=task) < bound + 0.03
    if task == "binary":
        precision, recall, _ = metrics.precision_recall_curve(y, p)
        assert metrics.precision_score(y, decisions) > precision[recall >= bound].max() - 0.01


@pytest.mark.filterwarnings("error:The constraint")
def test_coordinate_ascent_meets_a_cap():
    p, _ = stream("binary", 1000)
    decisions = block_coordinate_ascent(Constrained("recall", at_most={"positive_rate": 0.1}), p)
    assert 0.095 <= decisions.mean() <= 0.1 + 1e-7
    assert p[decisions == 1].sum() > 0.95 * np.sort(p[:, 0])[-100:].sum()


@pytest.mark.parametrize(
    "fit", [tune_thresholds, frank_wolfe, lambda u, y, p: block_coordinate_ascent(u, p)]
)
def test_an_impossible_constraint_says_how_near_it_came(fit):
    p, y = stream("binary")
    with pytest.warns(UserWarning, match=r"cannot be met.* is 0\.\d+, but must be at least 0.99"):
        fit(Constrained("f1", at_least={"precision": 0.99, "recall": 0.99}), y, p)
