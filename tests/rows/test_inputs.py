"""Shapes, masks, weights and bad input, in the loss, the metric and the layers alike."""

import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import keras_eum as eum
from tests.support import TASK_UTILITIES, flags, money, network, score, stream, table


def loss_and_gradient(utility, y, p, weights=None, **options):
    p = tf.convert_to_tensor(p)
    with tf.GradientTape() as tape:
        tape.watch(p)
        value = eum.losses.UtilityLoss(utility, **options)(y, p, weights)
    return float(value), tape.gradient(value, p).numpy()


def results(utility, y, p, weights=None, **options):
    """The metric, the loss and, where there are no weights, what OMMA learns."""
    values = [score(utility, y, p, weights, **options)]
    values.append(float(eum.losses.UtilityLoss(utility, **options)(y, p, weights)))
    if weights is None:
        omma = eum.layers.OMMA(utility, **options)
        assert omma.replay(p, y).shape == np.shape(p)
        values.append(omma.running_utility())
    return values


@pytest.mark.parametrize("dtype", [bool, "uint8", "int64", "float32"])
@pytest.mark.parametrize("label_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("output_shape", [(-1,), (-1, 1)])
def test_a_perfect_column_scores_one_in_any_form(dtype, label_shape, output_shape):
    y = np.array([1, 0, 0, 1, 0])
    found = results(
        "f1", y.astype(dtype).reshape(label_shape), y.astype("f4").reshape(output_shape)
    )
    assert found == pytest.approx([1, 0, 1])


def test_lists_and_pandas_are_arrays():
    p, y = stream("binary")
    assert results("f1", pd.Series(y, dtype="Int64"), pd.DataFrame(p)) == pytest.approx(
        results("f1", y.tolist(), p.tolist())
    )


def test_class_indices_equal_one_hot_labels():
    p, y = stream("multiclass")
    expected = results("f1_macro", y, p, task="multiclass")
    assert expected[0] == pytest.approx(f1_score(y, p.argmax(1), average="macro"))
    for labels in (y[:, None], np.eye(4)[y]):
        assert results("f1_macro", labels, p, task="multiclass") == pytest.approx(expected)


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
def test_every_leading_axis_is_rows(task, utility, rng):
    p, y = stream(task, 60)
    images, masks = p.reshape(3, 4, 5, -1), y.reshape(3, 4, 5, *y.shape[1:])
    assert results(utility, masks, images, task=task) == pytest.approx(
        results(utility, y, p, task=task)
    )
    for weights in (rng.random(3), rng.random((3, 4, 5))):
        flat = np.repeat(weights, 60 // weights.size)
        assert results(utility, masks, images, weights, task=task) == pytest.approx(
            results(utility, y, p, flat, task=task), rel=1e-5
        )


def test_each_label_may_have_its_own_weight(rng):
    p, y = stream("multilabel")
    w = rng.random(y.shape)
    each = [f1_score(y[:, j], p[:, j] >= 0.5, sample_weight=w[:, j]) for j in range(4)]
    pooled = f1_score(y.ravel(), p.ravel() >= 0.5, sample_weight=w.ravel())
    assert score("f1_macro", y, p, w, task="multilabel") == pytest.approx(np.mean(each))
    assert score("f1_micro", y, p, w, task="multilabel") == pytest.approx(pooled)


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
def test_padding_under_a_keras_mask_changes_nothing(task, utility):
    p, y = stream(task, 24)
    kept = np.tile([True] * 4 + [False] * 2, 4)
    padded = keras.layers.Masking(-7.0)(np.where(kept[:, None], p, -7).reshape(4, 6, -1))
    y[~kept] = 99
    assert results(utility, y.reshape(4, 6, -1), padded, task=task) == pytest.approx(
        results(utility, y[kept], p[kept], task=task)
    )


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
@pytest.mark.parametrize("ignored", [255, -1])
@pytest.mark.sweep
def test_an_ignored_class_changes_nothing(task, utility, ignored):
    p, y = stream(task, 40)
    expected = results(utility, y[:30], p[:30], task=task)
    for labels in (y, flags(y, p)):
        labels = labels.copy()
        labels[30:] = ignored
        assert results(utility, labels, p, task=task, ignore_class=ignored) == pytest.approx(
            expected
        )


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
@pytest.mark.parametrize("gradient", ["log", "exact"])
@given(seed=st.integers(0, 1000))
@pytest.mark.sweep
def test_integer_weights_equal_repeated_rows(task, utility, gradient, seed):
    p, y = stream(task, 12, seed=seed)
    times = np.append(1, np.random.default_rng(seed).integers(0, 4, 11))
    rows = np.repeat(np.arange(12), times)
    weighted, slope = loss_and_gradient(utility, y, p, times, task=task, gradient=gradient)
    repeated, slopes = loss_and_gradient(utility, y[rows], p[rows], task=task, gradient=gradient)
    assert weighted == pytest.approx(repeated, abs=1e-6)
    np.testing.assert_allclose(slope, np.eye(12)[rows].T @ slopes, rtol=1e-3, atol=1e-6)
    assert score(utility, y, p, times, task=task) == pytest.approx(
        score(utility, y[rows], p[rows], task=task)
    )


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
def test_all_zero_weights_are_finite(task, utility):
    p, y = stream(task, 8)
    value, gradient = loss_and_gradient(utility, y, p, np.zeros(8), task=task)
    assert (value, score(utility, y, p, np.zeros(8), task=task)) == (1, 0)
    assert not gradient.any()


def test_a_large_float16_mask_does_not_overflow(rng):
    y = (rng.random((1, 512, 512, 1)) < 0.6).astype("float16")
    p = np.abs(y - (rng.random(y.shape) < 0.1)).astype("float16")
    expected = f1_score(y.ravel(), p.ravel())
    assert results("f1", y, p)[:2] == pytest.approx([expected, 1 - expected], abs=1e-5)


def test_class_indices_survive_bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    outputs = tf.one_hot([257, 256], 300, dtype=tf.bfloat16)
    assert results("accuracy", tf.constant([257, 256]), outputs, task="multiclass") == [1, 0, 1]


GOOD = np.array([[0.2, 0.7, 0.1], [0.5, 0.25, 0.25]], "float32")


@pytest.mark.parametrize(
    ("task", "y", "p", "message"),
    [
        ("binary", [0, 1], [-1.5, 3.0], r"between 0 and 1.*-1\.5.*from_logits"),
        ("binary", [0, 1], [0.5, np.nan], r"between 0 and 1.*nan"),
        ("binary", [-1, 1], [0.5, 0.5], r"`y_true`.*0 or 1.*-1.*Encode"),
        ("binary", [np.nan, 1], [0.5, 0.5], r"`y_true`.*nan"),
        ("binary", ["spam", "ham"], [0.5, 0.5], r"`y_true`.*spam.*LabelEncoder"),
        ("binary", [0, 1, 1], [0.5, 0.5], r"`y_true`.*\(3,\).*\(2, 1\)"),
        ("binary", [1], [0.5, 0.5], r"`y_true`.*\(1,\).*\(2, 1\)"),
        ("multiclass", [0, 3], GOOD, r"`y_true`.*0 to 2.*3.*ignore_class"),
        ("multiclass", [0, 1.5], GOOD, r"`y_true`.*1\.5"),
        ("multiclass", [[1, 1, 0], [0, 0, 1]], GOOD, r"one-hot.*2"),
        ("multilabel", [[1, 2, 0], [0, 0, 1]], GOOD, r"`y_true`.*0 or 1.*2"),
        ("multilabel", [1, 0], GOOD, r"multi-hot"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(task, y, p, message):
    good_p, good_y = stream(task, columns=3)
    metric = eum.metrics.UtilityScore("f1_macro", task=task)
    omma, calibration = eum.layers.OMMA("f1_macro", task=task), eum.layers.Calibration(task=task)
    metric.update_state(good_y, good_p)
    omma.replay(good_p, good_y)
    calibration.adapt(good_p, good_y)
    variables = metric.variables + omma.variables + calibration.variables
    before = [variable.numpy() for variable in variables]
    for call in (
        lambda: eum.losses.UtilityLoss("f1_macro", task=task)(y, p),
        lambda: metric.update_state(y, p),
        lambda: omma.replay(p, y),
        lambda: omma.feedback(y, probabilities=p, decisions=np.zeros(np.shape(p))),
        lambda: calibration.adapt(p, y),
        lambda: eum.decisions.tune_thresholds("f1_macro", y, p, task=task),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    for variable, value in zip(variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(0), np.zeros(0)), "empty"),
        ((np.eye(3)[:2], GOOD), "task='multiclass'.*task='multilabel'"),
        (([0, 1], [0.5, 0.5], [1, -2]), "sample_weight.*-2"),
        (([0, 1], [0.5, 0.5], [1, 1, 1]), r"sample_weight.*\(3,\)"),
    ],
)
def test_bad_batches_are_named(arguments, message):
    for call in (eum.losses.UtilityLoss("f1_macro"), eum.metrics.UtilityScore("f1_macro")):
        with pytest.raises(ValueError, match=message):
            call(*arguments)


def compiled_with_bad_labels(jit_compile):
    x, y = table("multiclass")
    y[3] = 7
    model = network("multiclass")
    model.compile(
        "sgd",
        loss=eum.losses.UtilityLoss("f1_macro"),
        weighted_metrics=[eum.metrics.UtilityScore("f1_macro")],
        jit_compile=jit_compile,
    )
    return model, model.get_weights(), lambda: model.fit(x, y, batch_size=64, verbose=0).history


def test_bad_labels_in_a_graph_raise_before_any_update():
    model, before, fit = compiled_with_bad_labels(jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"from 0 to 3.*7"):
        fit()
    np.testing.assert_equal(model.get_weights(), before)


def test_bad_labels_under_xla_give_nan_and_no_update():
    model, before, fit = compiled_with_bad_labels(jit_compile=True)
    assert np.isnan(list(fit().values())).all()
    np.testing.assert_equal(model.get_weights(), before)


def soft_and_hard(task, rng):
    """Mixed-up labels, and the two weighted hard rows that each stands for."""
    p, y = stream(task, 60)
    first, share = flags(y, p), rng.random((60, 1))
    second = first[rng.permutation(60)]
    soft = share * first + (1 - share) * second
    return (soft, p), (np.vstack([first, second]), np.vstack([p, p]), np.append(share, 1 - share))


@pytest.mark.parametrize(("task", "utility"), [*TASK_UTILITIES, ("multiclass", money)])
@pytest.mark.sweep
def test_a_soft_row_counts_as_its_weighted_hard_rows(task, utility, rng):
    soft, hard = soft_and_hard(task, rng)
    expected = score(utility, *hard, task=task)
    assert score(utility, *soft, task=task) == pytest.approx(expected, rel=1e-5)
    for gradient in ("log", "exact"):
        value, slope = loss_and_gradient(utility, *soft, task=task, gradient=gradient)
        hard_value, slopes = loss_and_gradient(utility, *hard, task=task, gradient=gradient)
        assert value == pytest.approx(hard_value, abs=1e-5)
        np.testing.assert_allclose(slope, slopes[:60] + slopes[60:], rtol=1e-3, atol=1e-6)
    options = {"task": task, "shrinkage": 0}
    tuned = eum.decisions.tune_thresholds(utility, *soft, **options)(soft[1])
    rule = eum.decisions.tune_thresholds(utility, *hard[:2], sample_weight=hard[2], **options)
    np.testing.assert_array_equal(tuned, rule(soft[1]))
    omma = eum.layers.OMMA(utility, task=task)
    decisions = np.tile(omma.replay(soft[1], soft[0]), (2, 1))
    assert omma.running_utility() == pytest.approx(
        score(utility, hard[0], decisions, hard[2], task=task), rel=1e-5
    )


def test_an_ignored_class_takes_its_share_out_of_a_soft_row(rng):
    soft, hard = soft_and_hard("multiclass", rng)
    options = {"task": "multiclass", "ignore_class": 0}
    assert score("f1_macro", *soft, **options) == pytest.approx(score("f1_macro", *hard, **options))


def entry_points(task):
    return [
        eum.losses.UtilityLoss("f1_macro", task=task),
        eum.metrics.UtilityScore("f1_macro", task=task),
        lambda y, p: eum.layers.OMMA("f1_macro", task=task).replay(p, y),
        lambda y, p: eum.layers.Calibration(task=task).adapt(p, y),
        lambda y, p: eum.decisions.tune_thresholds("f1_macro", y, p, task=task),
        lambda y, p: eum.data.stratified_batches(p, y, batch_size=2, task=task),
    ]


@pytest.mark.parametrize("wrap", [list, tf.ragged.constant, pd.Series])
def test_ragged_labels_are_named(wrap):
    for call in entry_points("multilabel"):
        with pytest.raises(ValueError, match=r"one length.*MultiLabelBinarizer"):
            call(wrap([[0, 2], [1]]), GOOD)


def test_pandas_rows_in_different_orders_are_refused():
    p, y = stream("binary", 20)
    p, y = pd.DataFrame(p), pd.Series(y)
    for call in entry_points("binary"):
        with pytest.raises(ValueError, match=r"indexes of .* disagree.*\.align\("):
            call(y[::-1], p)
        with warnings.catch_warnings(action="error", category=UserWarning):
            call(y.set_axis(y.index + 100), p)


def test_channels_first_is_never_read_as_channels_last(rng):
    p = rng.random((4, 3, 16, 16)).astype("float32")
    y = rng.random(p.shape) < p
    last = [np.moveaxis(one, 1, -1) for one in (y, p)]
    keras.config.set_image_data_format("channels_first")
    try:
        for call in entry_points("multilabel")[:-1]:
            with pytest.raises(ValueError, match=r"channels_first.*\(4, 3, 16, 16\).*Permute"):
                call(y, p)
        expected = f1_score(last[0].reshape(-1, 3), last[1].reshape(-1, 3) >= 0.5, average="macro")
        assert score("f1_macro", *last, task="multilabel") == pytest.approx(expected)
    finally:
        keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
@pytest.mark.sweep
def test_where_nothing_can_raise_a_bad_row_spoils_only_itself(task, utility):
    p, y = stream(task, 40)
    calibration, omma = eum.layers.Calibration(task=task), eum.layers.OMMA(utility, task=task)
    calibration.adapt(p, y)
    omma.replay(p, y)
    spoiled = p.copy()
    spoiled[3, 0] = np.nan
    for layer in (calibration, omma, omma.freeze()):
        expected = np.where(np.arange(40)[:, None] == 3, np.nan, layer(p))
        np.testing.assert_allclose(
            tf.function(layer, jit_compile=True)(spoiled), expected, atol=1e-6
        )
        with pytest.raises(tf.errors.InvalidArgumentError, match="between 0 and 1"):
            tf.function(layer)(spoiled)
