"""Several devices must give one device's result. KERAS_EUM_DEVICES=GPU runs this on GPUs."""

import functools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from tests.replicated import CASES, assert_same, train
from tests.support import network, own_f1, stream, table


def mirrored(count):
    kind = os.environ.get("KERAS_EUM_DEVICES", "CPU")
    devices = tf.config.list_logical_devices(kind)
    assert devices, f"TensorFlow sees no {kind}."
    # Too few GPUs are made up with CPU devices, so that a single one is tested too.
    devices = list(dict.fromkeys(devices + tf.config.list_logical_devices("CPU")))[:count]
    return tf.distribute.MirroredStrategy(
        [device.name for device in devices], tf.distribute.ReductionToOneDevice()
    )


@functools.cache
def on_one_device(case):
    return train(tf.distribute.get_strategy(), **CASES[case])


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("case", CASES)
def test_fit_equals_one_device(case, count):
    assert_same(train(mirrored(count), **CASES[case]), on_one_device(case))


@pytest.mark.parametrize("gradient", ["log", "exact"])
def test_a_custom_loop_equals_one_device(gradient):
    x, y = table("multiclass", 33)

    def loop(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model, optimizer = network("multiclass"), keras.optimizers.SGD(0.5)
            optimizer.build(model.trainable_weights)
            metric = eum.metrics.UtilityScore("f1_macro")
        loss = eum.losses.UtilityLoss("g_mean", gradient=gradient)

        def step(x, y):
            with tf.GradientTape() as tape:
                p = model(x)
                value = loss(y, p)
            optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
            metric.update_state(y, p)
            return value

        run = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(step, batch), None))
        batches = strategy.experimental_distribute_dataset(
            tf.data.Dataset.from_tensor_slices((x, y)).batch(16)
        )
        losses = [float(run(batch)) for batch in batches]
        return np.concatenate([losses, [metric.result()], *map(np.ravel, model.get_weights())])

    found, expected = loop(mirrored(2)), loop(tf.distribute.get_strategy())
    np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)


def test_pure_layers_predict_on_replicas_and_a_stateful_one_refuses():
    p, y = stream("multilabel", 25)
    strategy = mirrored(2)
    with strategy.scope():
        omma = eum.layers.OMMA("f1_macro", task="multilabel", num_labels=4)
    omma.replay(p, y)
    with strategy.scope():
        restored = eum.layers.OMMA("f1_macro", task="multilabel")
        restored.set_state(omma.get_state())
        stateful = eum.layers.OMMA("f1_macro", task="multilabel", stateful=True)
        *pure, refusing = (
            keras.Sequential([keras.Input((4,)), one])
            for one in (restored, restored.freeze(), stateful)
        )
    for model in pure:
        np.testing.assert_array_equal(model.predict(p, batch_size=8, verbose=0), omma(p))
    with pytest.raises(ValueError, match="2 replicas"):
        refusing.predict(p, batch_size=8, verbose=0)


def test_single_batches_are_traced_once_with_several_steps_per_execution():
    x, y = table("binary", 16)
    traces = []
    with mirrored(2).scope():
        model = eum.EUMModel(network("binary"), weight_decay=0)
        loss = eum.losses.UtilityLoss(lambda c: traces.append(1) or own_f1(c))
        model.compile("sgd", loss=loss, steps_per_execution=2)
    counts = []
    for _ in range(3):
        model.train_on_batch(x, y), model.test_on_batch(x, y)
        counts.append(len(traces))
    assert counts[0] == counts[-1] > 0
