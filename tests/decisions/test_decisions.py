import itertools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from keras_eum._goal.gains import Line
from keras_eum._goal.objective import Objective
from keras_eum.decisions import block_coordinate_ascent, frank_wolfe, tune_thresholds
from keras_eum.decisions._frank_wolfe import mixed_rule
from keras_eum.layers import Calibration
from keras_eum.utilities import Confusion, Constrained, get
from tests.releases.make import matrix_h_mean
from tests.support import COSTS, TASK_UTILITIES, money, own_f1, score, stream


def multiclass_objective(p):
    return Objective(get("f1_macro"), "multiclass", p.shape[1])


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
    goal = Constrained(objective, at_least={floor: bound})
    decisions = fit(goal, y, p, task=task, confidence=None)(p)
    assert bound - 1e-6 <= score(floor, y, decisions, task=task) < bound + 0.03
    if task == "binary":
        precision, recall, _ = metrics.precision_recall_curve(y, p)
        assert metrics.precision_score(y, decisions) > precision[recall >= bound].max() - 0.01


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
    with pytest.raises(ValueError, match=r"cannot be met.* is 0\.\d+, but must be at least 0.99"):
        fit(Constrained("f1", at_least={"precision": 0.99, "recall": 0.99}), y, p)


def saturated(rng):
    """Scores of an overconfident model: most positives are 1 in float32."""
    y = rng.random(2000) < 0.1
    return 16 + 3 * rng.normal(2.5 * y), y


def test_scores_that_float32_merges_are_named_and_the_remedy_works(rng):
    z, y = saturated(rng)
    p = special.expit(z)
    for fit in (tune_thresholds, frank_wolfe, lambda _, y, p: Calibration().adapt(p, y)):
        with pytest.raises(ValueError, match=r"all 1 in float32.*from_logits=True"):
            fit("f1", y, p)
    rule = tune_thresholds("f1", y, special.logit(p), from_logits=True)
    best = max(metrics.f1_score(y, p >= t) for t in p[y])
    assert metrics.f1_score(y, rule(special.logit(p))) == pytest.approx(best)


def test_ties_far_from_the_best_threshold_are_no_error(rng):
    z = rng.normal(-10, 15, 200_000)
    y = rng.random(len(z)) < special.expit(z / 8)
    rule, p = tune_thresholds("f1", y, special.expit(z)), special.expit(z)
    best = tune_thresholds("f1", y, z, from_logits=True)
    assert metrics.f1_score(y, rule(p)) == pytest.approx(metrics.f1_score(y, best(z)), abs=1e-3)
    floor = Constrained("precision", at_least={"recall": 0.8})
    assert 0.8 < metrics.recall_score(y, tune_thresholds(floor, y, p)(p)) < 0.81
    with pytest.raises(ValueError, match="all 1 in float32"):
        Calibration().adapt(p, y)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_rows_that_can_teach_no_rule_are_refused(task):
    p, y = stream(task, 500)
    name, backwards = "f1" if task == "binary" else "f1_macro", special.softmax(-np.log(p), axis=1)
    for fit in (tune_thresholds, frank_wolfe):
        with pytest.raises(ValueError, match="must rise with the label"):
            fit(name, y, backwards if task == "multiclass" else 1 - p, task=task)
        with pytest.raises(ValueError, match="must have positive and negative rows"):
            fit(name, 0 * y, p, task=task)
    with pytest.raises(ValueError, match="must have positive and negative rows"):
        Calibration(task=task).adapt(p, 0 * y)


def test_one_backwards_column_is_named():
    p, y = stream("multilabel", 2000)
    with pytest.raises(ValueError, match="column 2, which is far lower"):
        tune_thresholds("f1_macro", y, np.where(np.arange(4) == 2, 1 - p, p), task="multilabel")


@pytest.mark.parametrize("top_k", [None, 1])
def test_frank_wolfe_loses_little_on_scores_that_are_not_calibrated(top_k):
    p, y = stream("multilabel", 3000)
    shifted = special.expit(special.logit(p) + np.array([4, -3, 3, 5]))
    best, found = (
        score("f1_macro", y, frank_wolfe("f1_macro", y, one, **options)(one), task="multilabel")
        for one in (p, shifted)
        for options in [{"task": "multilabel", "top_k": top_k}]
    )
    assert found > best - (0.05 if top_k else 0.005)


@pytest.mark.filterwarnings("error")
def test_ordinary_float64_scores_raise_no_warning(rng):
    p = rng.uniform(0.5, 0.51, 100_000)
    assert tune_thresholds("f1", rng.random(len(p)) < 1e-3, p).thresholds() < 0.51


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
def test_every_rule_takes_logits(task, utility):
    p, y = stream(task, 300)
    z = np.log(p) + 5 if task == "multiclass" else special.logit(p)
    for fit in (tune_thresholds, frank_wolfe):
        rule = fit(utility, y, z, task=task, from_logits=True)
        assert np.mean(rule(z) != fit(utility, y, p, task=task)(p)) < 0.01
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(rule))(z), rule(z))
    found = block_coordinate_ascent(utility, z, task=task, from_logits=True)
    np.testing.assert_array_equal(found, block_coordinate_ascent(utility, p, task=task))


@pytest.mark.parametrize("scale", [1e-6, 1e5])
def test_a_threshold_on_logits_has_any_scale_and_takes_infinity(scale):
    p, y = stream("binary", 300)
    p = p.round(1)
    with np.errstate(divide="ignore"):
        z = scale * special.logit(p)
    for goal in ("f1", Constrained("precision", at_least={"recall": 1})):
        rule = tune_thresholds(goal, y, z, from_logits=True, confidence=None)
        np.testing.assert_array_equal(rule(z), tune_thresholds(goal, y, p, confidence=None)(p))


@pytest.mark.parametrize("seed", [0, 3])
def test_frank_wolfe_meets_a_floor_that_one_threshold_meets(seed):
    rng = np.random.default_rng(seed)
    p = special.expit(rng.normal(-2, 2, 1000)).astype("float32")
    y = rng.random(1000) < p
    decisions = frank_wolfe(Constrained("recall", at_least={"precision": 0.8}), y, p)(p)
    precision, recall, _ = metrics.precision_recall_curve(y, p)
    assert metrics.precision_score(y, decisions) >= 0.8
    assert metrics.recall_score(y, decisions) >= 0.98 * recall[precision >= 0.8].max()


def test_frank_wolfe_meets_a_floor_under_a_budget():
    p, y = stream("multilabel", 600, 5)
    goal = Constrained("recall_macro", at_least={"precision_macro": 0.7})
    decisions = frank_wolfe(goal, y, p, task="multilabel", top_k=2)(p).numpy()
    assert (decisions.sum(1) == 2).all()
    assert metrics.precision_score(y, decisions, average="macro", zero_division=0) >= 0.7


@pytest.mark.parametrize(
    ("task", "shape", "budget", "goal"),
    [
        ("binary", (12, 1), None, Constrained("recall", at_least={"precision": 0.6})),
        ("binary", (12, 1), None, Constrained("f1", at_most={"positive_rate": 0.2})),
        (
            "multilabel",
            (5, 3),
            None,
            Constrained("recall_macro", at_least={"precision_micro": 0.5}),
        ),
        ("multilabel", (8, 3), 2, Constrained("precision_macro", at_least={"recall_macro": 0.8})),
        ("multiclass", (8, 3), 1, Constrained("accuracy", at_least={"min_recall": 0.4})),
    ],
)
def test_coordinate_ascent_under_a_bound_is_near_brute_force(task, shape, budget, goal):
    p = stream(task, *shape, seed=1)[0].astype("float64")

    def value(d):
        pairs = {"tp": (p, d), "fp": (1 - p, d), "fn": (p, 1 - d), "tn": (1 - p, 1 - d)}
        cells = {name: (a * b).mean(-2) for name, (a, b) in pairs.items()}
        return np.asarray(goal(Confusion(**cells, task=task)))

    options = [
        row for row in itertools.product((0, 1), repeat=shape[1]) if budget in (None, sum(row))
    ]
    best = value(np.array(list(itertools.product(options, repeat=shape[0])))).max()
    found = value(block_coordinate_ascent(goal, p, task=task, top_k=budget).astype("float64"))
    assert best + 1e-9 >= found >= 0.98 * best > 0


@pytest.mark.parametrize("utility", ["h_mean", matrix_h_mean])
@pytest.mark.parametrize("spread", [1e-3, 0.05])
def test_a_mixture_ignores_the_last_bit(utility, spread, rng):
    y = rng.integers(0, 3, 3000)
    p = (np.array([0.5, 0.3, 0.2]) + rng.uniform(-spread, spread, (3000, 3))).astype("float32")
    lines = [
        Line(np.eye(3)[[j] * 3], None) if utility != "h_mean" else Line(np.eye(3)[j], np.zeros(3))
        for j in range(3)
    ]
    rule = mixed_rule(lines, np.array([0.2, 0.3, 0.5]), multiclass_objective(p), p, False)
    np.testing.assert_allclose(np.mean(rule(p), axis=0), [0.2, 0.3, 0.5], atol=0.03)
    moved = np.nextafter(p, rng.choice(np.float32([0, 1]), p.shape))
    for one in (rule, frank_wolfe(utility, y, p)):
        assert np.any(one(p) != one(moved), axis=1).mean() < 0.005


def test_a_mixture_of_matrices_holds_no_matrix_for_each_row(rng):
    p, _ = stream("multiclass", 200, 30)
    lines = [Line(rng.random((30, 30)), None) for _ in range(3)]
    rule = mixed_rule(lines, np.ones(3) / 3, multiclass_objective(p), p, False)
    graph = tf.function(rule).get_concrete_function(tf.constant(p)).graph
    sizes = [out.shape.num_elements() or 0 for op in graph.get_operations() for out in op.outputs]
    assert max(sizes) == p.size
    each = np.stack([(p @ line.slope).argmax(1) for line in lines])
    assert (np.argmax(rule(p), axis=1) == each).any(axis=0).all()


def test_many_classes_leave_no_single_offset_to_improve():
    p, y = stream("multiclass", 3000, 60)
    slopes = tune_thresholds("f1_macro", y, p, shrinkage=0).get_weights()[0][0]

    def value(slopes):
        return metrics.f1_score(y, (p * slopes).argmax(1), average="macro")

    for j, factor in itertools.product(range(0, 60, 7), (0.3, 0.8, 1.2, 3)):
        assert value(slopes * np.where(np.arange(60) == j, factor, 1)) <= value(slopes) + 1e-6


def test_heavy_negatives_do_not_make_the_positives_fewer():
    p, y = stream("multilabel", 600)
    weights = np.where(y == 1, 1, 5)
    rules = [
        tune_thresholds("f1_macro", y, p, task="multilabel", sample_weight=weights, shrinkage=s)
        for s in (0, 10, 1e9)
    ]
    own, shrunk, shared = (special.logit(rule.thresholds()) for rule in rules)
    np.testing.assert_allclose(
        shrunk - shared, (own - shared) * y.sum(0) / (y.sum(0) + 10), atol=1e-4
    )


def test_ascent_takes_a_users_function_of_one_column():
    p, _ = stream("binary", 300)
    np.testing.assert_array_equal(*(block_coordinate_ascent(one, p) for one in (own_f1, "f1")))
