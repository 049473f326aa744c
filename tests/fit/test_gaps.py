"""A NaN feature is decided only by a network that fills it in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import keras_eum as eum
from keras_eum._fit.batches import given_rows
from keras_eum._fit.gap_probe import unfilled
from tests.support import Served, table

QUICK = {"folds": 1, "max_epochs": 2, "learning_rate": 0.03, "seed": 0, "verbose": 0}
QUICK |= {"from_logits": True}


def pooling():
    layers = keras.layers.Conv1D(8, 1, activation="relu"), keras.layers.GlobalMaxPooling1D()
    return keras.Sequential([*layers, keras.layers.Dense(1)])


def filling(columns):
    inputs = keras.Input((5,))
    filled = ops.where(ops.isnan(inputs) & np.isin(np.arange(5), columns), 0.0, inputs)
    return keras.Model(inputs, keras.layers.Dense(1)(filled))


def is_refused(call):
    try:
        return bool(np.isnan(call()).all())
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        return "NaN" in str(error)


@pytest.mark.slow
def test_a_gap_is_never_decided(tmp_path):
    x, y = table("binary", 300)
    eum.fit("f1", pooling, x[..., None], y, **QUICK).model.save(tmp_path / "model.keras")
    model, x = keras.saving.load_model(tmp_path / "model.keras"), x[:4, :, None]
    expected = model(x)
    x[1, 2] = np.nan
    assert is_refused(lambda: model(x)) and is_refused(lambda: model.predict(x, verbose=0))
    assert is_refused(lambda: Served(model, tmp_path / "export")("serving_default", inputs=x))
    model.compile(jit_compile=True)
    np.testing.assert_array_equal(
        model.predict(x, verbose=0), np.where([[0], [1], [0], [0]], np.nan, expected)
    )


@pytest.mark.slow
def test_a_gap_that_the_network_fills_in_is_decided():
    x, y = table("binary", 300)
    x[::9, 3] = np.nan
    model = eum.fit("f1", lambda: filling([3]), x, y, **QUICK).model
    np.testing.assert_array_equal(model(x), model(np.nan_to_num(x)))
    assert is_refused(lambda: model(np.roll(x[:1], 1)))


@pytest.mark.slow
def test_ragged_rows_fit():
    x, y = table("binary", 300)
    ragged = tf.RaggedTensor.from_tensor(x[..., None], lengths=1 + np.arange(300) % 3)

    def build():
        layers = keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((None, 1)), *layers])

    assert eum.fit("f1", build, ragged, y, **QUICK).report["f1"]["value"] > 0.3


def test_what_a_network_fills_in_is_found_by_trying():
    x, y = table("binary")
    gaps = np.where(np.arange(5) == 3, np.nan, x)

    def found(network, rows):
        return unfilled(network, tf.constant(x), [given_rows("x", rows, y, None, 8)])

    # This one hides a NaN after it has met the weights, as some processors' ReLU does.
    hiding = keras.Sequential([filling([]), keras.layers.Lambda(ops.nan_to_num)])
    hiding(x)
    assert found(filling(range(5)), x) == {} and found(filling([3]), gaps) == {0: [3]}
    assert found(filling([3]), gaps.astype(object)) == {0: [3]}
    assert found(filling([3]), x) == found(hiding, x) == {0: []}
    with pytest.raises(ValueError, match=r"NaN in the columns \[3\]"):
        found(hiding, gaps)
