"""Each fails when Keras moves a private name that the package relies on."""

import inspect

import keras
import numpy as np
import tensorflow as tf

from keras_eum import _keras_private


def test_masks():
    masked = keras.layers.Masking()(np.array([[[1.0], [0.0]]]))
    assert _keras_private.mask_of(masked).numpy().tolist() == [[True, False]]


def test_logits():
    logits = tf.constant([[1.0, 2.0]])
    for activation in (keras.activations.sigmoid, keras.activations.softmax):
        np.testing.assert_array_equal(_keras_private.logits_of(activation(logits)), logits)


def test_direction():
    ours = keras.metrics.Metric()
    _keras_private.set_direction(ours, maximize=True)
    assert ours._direction == keras.metrics.Precision()._direction


def test_symbolic_build():
    parameters = inspect.signature(keras.Model._maybe_symbolic_build).parameters
    assert list(parameters) == ["self", "iterator", "data_batch"]
