import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from keras_eum import export_saved_model
from keras_eum.layers import OMMA, Calibration
from tests.support import TASKS, flags, stream


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("from_logits", [False, True])
def test_it_recovers_the_true_probabilities_and_saves(task, from_logits, tmp_path):
    p, y = stream(task, 20_000)
    multiclass = task == "multiclass"
    logits = 1.7 * (np.log(p) if multiclass else special.logit(p)) + np.linspace(2, 0, p.shape[1])
    outputs = (
        logits
        if from_logits
        else special.softmax(logits, 1)
        if multiclass
        else special.expit(logits)
    )
    layer = Calibration(
        task="multilabel" if task == "multilabel" else None, from_logits=from_logits
    )
    layer.adapt(outputs, y)
    assert abs(layer(outputs).numpy() - p).mean() < 0.007
    keras.Sequential([keras.Input(p.shape[1:]), layer]).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(outputs), layer(outputs)
    )


def test_it_equals_weighted_logistic_regression(rng):
    p, y = stream("binary", 5000)
    z, w = 40 * special.logit(p) + 7, np.where(y == 1, 3.0, 1) * rng.random(5000)
    layer = Calibration(from_logits=True)
    layer.adapt(z, y, sample_weight=w)
    expected = (
        LogisticRegression(C=1e9, tol=1e-9).fit(z, y, sample_weight=w).predict_proba(z)[:, 1:]
    )
    np.testing.assert_allclose(layer(z), expected, atol=2e-3)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_separable_rows_and_absent_classes_stay_finite(task):
    y = np.eye(3)[[0, 1] * 10][:, : 1 if task == "binary" else 3]
    layer = Calibration(task=task)
    layer.adapt(y, y)
    found = layer(y).numpy()
    assert ((found > 0) & (found < 1)).all()
    np.testing.assert_array_equal(found > 0.5, y)


def test_it_is_refused_until_adapted_and_keeps_its_width(tmp_path):
    p, y = stream("multilabel")
    layer = Calibration(task="multilabel")
    model = keras.Sequential([keras.Input((4,)), layer])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for call in (
        lambda: layer(p),
        lambda: loaded.predict(p, verbose=0),
        lambda: tf.function(model, jit_compile=True)(p),
        lambda: export_saved_model(model, tmp_path / "export"),
    ):
        with pytest.raises(ValueError, match="never adapted"):
            call()
    assert not (tmp_path / "export").exists()
    layer.adapt(p, y)
    loaded.set_weights(model.get_weights())
    np.testing.assert_allclose(loaded.predict(p, verbose=0), layer(p), atol=1e-6)
    with pytest.raises(ValueError, match="2 columns"):
        layer.adapt(p[:, :2], y[:, :2])


def adapted(outputs, y, weights=None, **options):
    layer = Calibration(**options)
    layer.adapt(outputs, y, sample_weight=weights)
    return layer


def as_logits(p, task):
    with np.errstate(divide="ignore"):
        return np.log(p) if task == "multiclass" else special.logit(p)


def test_thinned_and_weighted_negatives_give_weighted_logistic_regression(rng):
    z = rng.normal(-10.5, 2, 2_000_000)
    y = rng.random(len(z)) < special.expit(z)
    kept = y | (rng.random(len(z)) < 1 / 400)
    z, y, w = z[kept, None], y[kept], np.where(y, 1, 400)[kept]
    at = np.array([[1e-4], [1e-2], [0.1]])
    oracle = LogisticRegression(C=1e9, tol=1e-9).fit(z, y, sample_weight=w)
    for weights in (w, w * rng.uniform(0.99, 1.01, len(w)) / 777):
        found = adapted(special.expit(z), y, weights)(at)
        np.testing.assert_allclose(found, oracle.predict_proba(special.logit(at))[:, 1:], rtol=0.05)


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 999), power=st.integers(-8, 8), digits=st.sampled_from([1, 7]))
def test_the_scale_of_logits_does_not_matter(task, seed, power, digits):
    p, y = stream(task, 150, seed=seed)
    z = as_logits(p.round(digits), task)
    plain, scaled = (adapted(s, y, task=task, from_logits=True)(s) for s in (z, z * 10.0**power))
    np.testing.assert_allclose(scaled, plain, atol=5e-3, equal_nan=False)


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 999), unit=st.sampled_from([1e-6, 1.0, 3e4]))
def test_weights_are_repeats_in_any_unit(task, seed, unit):
    p, y = stream(task, 80, seed=seed)
    times = np.append(1, np.random.default_rng(seed).integers(0, 5, 79))
    rows = np.repeat(np.arange(80), times)
    weighted, repeated = (
        adapted(p, y, unit * times, task=task),
        adapted(p[rows], y[rows], task=task),
    )
    np.testing.assert_allclose(weighted(p), repeated(p), atol=5e-3, equal_nan=False)


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 999), from_logits=st.booleans())
def test_votes_with_exact_zeros_and_ones_get_no_worse(task, seed, from_logits):
    p, y = stream(task, 3000, seed=seed)
    rng = np.random.default_rng(seed)
    shares = p.astype("float64") / p.astype("float64").sum(1, keepdims=True)
    votes = (rng.multinomial(10, shares) if task == "multiclass" else rng.binomial(10, p)) / 10
    outputs = as_logits(votes, task) if from_logits else votes
    found = adapted(outputs[:1500], y[:1500], task=task, from_logits=from_logits)(outputs).numpy()
    after, before = (np.mean((one - flags(y, p))[1500:] ** 2) for one in (found, votes))
    assert after < 1.01 * before


@pytest.mark.parametrize("task", ["binary", "multilabel"])
@pytest.mark.parametrize("from_logits", [False, True])
def test_weak_scores_on_few_rows_are_never_reversed(task, from_logits, rng):
    columns = 1 if task == "binary" else 3
    grid = np.tile(np.linspace(-4, 0, 30)[:, None], columns)
    encode = (lambda z: z) if from_logits else special.expit
    for _ in range(60):
        y = rng.permuted(np.tile(np.arange(50)[:, None] < 4, columns), axis=0)
        layer = adapted(encode(rng.normal(-2 + 0.2 * y)), y, task=task, from_logits=from_logits)
        assert (np.diff(layer(encode(grid)), axis=0) > 0).all()


@pytest.mark.parametrize("task", TASKS)
def test_scores_that_rank_backwards_are_named(task):
    p, y = stream(task, 2000)
    with pytest.raises(ValueError, match="lower for positive rows"):
        adapted(-as_logits(p, task), y, task=task, from_logits=True)


def test_nearest_neighbours_lose_nothing_in_omma(shared):
    data = np.load(shared / "data" / "mammography.npz")
    x, y = data["x"][~data["is_test"]], data["y"][~data["is_test"]]
    p = cross_val_predict(KNeighborsClassifier(10), x, y, cv=3, method="predict_proba")[:, 1:]
    order = np.random.default_rng(0).permutation(len(y))
    (p_val, p), (y_val, y) = np.split(p[order], [3000]), np.split(y[order], [3000])
    raw, calibrated = (f1_score(y, OMMA("f1").replay(q, y)) for q in (p, adapted(p_val, y_val)(p)))
    assert calibrated > raw - 0.02


def test_one_tiny_weight_does_not_make_the_other_rows_count_for_hundreds():
    z, y = np.linspace(-2, 2, 10)[:, None], np.arange(10) >= 5
    plain, light = (adapted(z, y, w, from_logits=True)(z) for w in (None, [0.01] + [1] * 9))
    np.testing.assert_allclose(light, plain, atol=0.05)


def test_a_table_of_counts_equals_its_rows(rng):
    p, y = np.repeat([0.1, 0.3, 0.6, 0.9], 2)[:, None], np.tile([0, 1], 4)
    counts = np.array([970, 23, 410, 61, 130, 75, 17, 88])
    rows = np.repeat(np.arange(8), counts)
    np.testing.assert_allclose(adapted(p, y, counts)(p), adapted(p[rows], y[rows])(p), atol=2e-3)
