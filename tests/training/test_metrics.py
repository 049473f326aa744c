import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import f1_score, top_k_accuracy_score

import keras_eum as eum
from keras_eum.metrics import UtilityScore
from tests.support import TASK_UTILITIES, network, score, stream, table


def test_counts_are_summed_not_scores_averaged():
    metric = UtilityScore("f1")
    metric.update_state([1, 0], [1, 1])
    metric.update_state([0, 1], [0, 0])
    assert float(metric.result()) == pytest.approx(0.5)
    metric.reset_state()
    assert float(metric([1, 0], [1, 0])) == 1


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
@given(cuts=st.sets(st.integers(1, 199), max_size=5))
def test_any_batching_equals_scikit_learn(task, utility, cuts):
    p, y = stream(task)
    w = np.linspace(0.1, 3, len(y))
    metric = UtilityScore(utility, task=task)
    for rows in np.split(np.arange(len(y)), sorted(cuts)):
        metric.update_state(y[rows], p[rows], w[rows])
    decisions = p.argmax(1) if task == "multiclass" else p >= 0.5
    expected = f1_score(
        y, decisions, average="binary" if task == "binary" else "macro", sample_weight=w
    )
    assert float(metric.result()) == pytest.approx(expected, abs=1e-6)


def test_threshold_top_k_and_soft():
    p, y = stream("binary")
    found = score("f1", y, special.logit(p), threshold=0.3, from_logits=True)
    assert found == pytest.approx(f1_score(y, p >= 0.3))
    assert score("f1", y, p, soft=True) == pytest.approx(2 * y @ p[:, 0] / (y.sum() + p.sum()))
    p, y = stream("multiclass", columns=14)
    for k in (2, 10):
        expected = top_k_accuracy_score(y, p, k=k, labels=range(14))
        assert score("accuracy", y, p, top_k=k) == pytest.approx(expected)


@pytest.mark.parametrize("k", [2, 10])
def test_ties_go_to_the_lowest_index(k):
    first = (np.arange(12) < k)[None]
    assert score("f1_micro", first, np.full((1, 12), 0.5), task="multilabel", top_k=k) == 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_counts_keep_growing_past_two_to_the_24(jit_compile):
    metric = UtilityScore("recall")
    metric.update_state([1, 1], [1, 0], [2.0**25, 2.0**25])
    update = tf.function(metric.update_state, jit_compile=jit_compile)
    for _ in range(2000):
        update(tf.ones(1), tf.ones(1))
    assert float(metric.result()) == pytest.approx((2**25 + 2000) / (2**26 + 2000), abs=1e-7)
    assert {variable.dtype for variable in metric.variables} == {"float32"}


def test_early_stopping_maximizes_without_a_mode():
    x, y = table("binary")
    model = network("binary")
    model.compile("sgd", loss=eum.losses.UtilityLoss("f1"), weighted_metrics=[UtilityScore("f1")])
    stopping = keras.callbacks.EarlyStopping("val_f1", patience=9)
    history = model.fit(
        x, y, validation_data=(x, y), epochs=4, callbacks=[stopping], verbose=0
    ).history
    assert stopping.best == max(history["val_f1"]) > min(history["val_f1"])


def test_conflicting_options_are_refused():
    with pytest.raises(ValueError, match="top_k=2, soft=True"):
        UtilityScore("f1", top_k=2, soft=True)
    with pytest.raises(ValueError, match="takes the argmax"):
        score("f1_macro", [0], [[0.5, 0.5]], threshold=0.2)
    metric = UtilityScore("f1_macro")
    metric.update_state([0], [[0.5, 0.5]])
    with pytest.raises(ValueError, match="3 columns"):
        metric.update_state([0], [[0.5, 0.5, 0]])
