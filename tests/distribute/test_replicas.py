"""Several devices must give one device's result. KERAS_EUM_DEVICES=GPU runs this on GPUs."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from tests.replicated import CASES, assert_same, in_batches, on_one_device, train
from tests.support import (
    DEVICES,
    TOLERANCE,
    counts_in,
    network,
    omma_f1_loop,
    own_f1,
    stream,
    table,
)


def mirrored(count):
    devices = tf.config.list_logical_devices(DEVICES)
    assert devices, f"TensorFlow sees no {DEVICES}."
    # Too few GPUs are made up with CPU devices, so that a single one is tested too.
    devices = list(dict.fromkeys(devices + tf.config.list_logical_devices("CPU")))[:count]
    return tf.distribute.MirroredStrategy(
        [device.name for device in devices], tf.distribute.ReductionToOneDevice()
    )


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_fit_equals_one_device(case, count):
    assert_same(train(mirrored(count), **CASES[case]), on_one_device(case))


@pytest.mark.parametrize("gradient", ["log", "exact"])
@pytest.mark.slow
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
        batches = strategy.experimental_distribute_dataset(in_batches((x, y), 16))
        losses = [float(run(batch)) for batch in batches]
        return np.concatenate([losses, [metric.result()], *map(np.ravel, model.get_weights())])

    found, expected = loop(mirrored(2)), loop(tf.distribute.get_strategy())
    np.testing.assert_allclose(found, expected, atol=TOLERANCE, equal_nan=False)


@pytest.mark.slow
def test_pure_layers_predict_on_replicas():
    p, y = stream("multilabel", 25)
    strategy = mirrored(2)
    with strategy.scope():
        omma = eum.layers.OMMA("f1_macro", task="multilabel", num_labels=4)
    omma.replay(p, y)
    with strategy.scope():
        restored = eum.layers.OMMA("f1_macro", task="multilabel")
        restored.set_state(omma.get_state())
        pure = [keras.Sequential([keras.Input((4,)), one]) for one in (restored, restored.freeze())]
    for model in pure:
        np.testing.assert_array_equal(model.predict(p, batch_size=8, verbose=0), omma(p))


@pytest.mark.parametrize("count", [2, 4])
def test_a_stateful_layer_predicts_as_on_one_device(count):
    p, _ = stream("multilabel", 25)  # the last batch has one row, which leaves replicas empty
    with mirrored(count).scope():
        omma = eum.layers.OMMA("f1_macro", task="multilabel", stateful=True)
        model = keras.Sequential([keras.Input((4,)), omma])
    decisions, counts = omma_f1_loop(p, p.astype("float64"))
    np.testing.assert_array_equal(model.predict(p, batch_size=8, verbose=0), decisions)
    np.testing.assert_allclose(counts_in(omma.get_state(), 4)[1], counts, atol=1e-6)


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
@pytest.mark.slow
def test_ommas_calls_in_a_custom_loop_equal_one_device(wrap):
    p, y = stream("binary", 23)

    def loop(strategy):
        with strategy.scope():
            omma = eum.layers.OMMA("f1", num_labels=1, half_life=9)

        def step(p, y):
            decisions, receipt = omma.decide(p, return_receipt=True)
            omma.feedback(y, probabilities=p, decisions=decisions, receipt=receipt)
            return decisions

        run = wrap(lambda batch: strategy.experimental_local_results(strategy.run(step, batch)))
        batches = in_batches((p, y), 11)
        parts = [run(batch) for batch in strategy.experimental_distribute_dataset(batches)]
        return np.concatenate(tf.nest.flatten(parts)), omma.get_state()

    np.testing.assert_equal(loop(mirrored(2)), loop(tf.distribute.get_strategy()))


class Wrapper(keras.layers.Layer):
    """Keras puts off making the variables of a layer that it first meets in a call."""

    def __init__(self):
        super().__init__()
        self.omma = eum.layers.OMMA("f1", stateful=True)

    def build(self, input_shape):
        pass

    def call(self, inputs):
        return self.omma(inputs)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.slow
def test_a_model_of_a_scope_exports(inside, tmp_path):
    x, _ = table("binary", 20)
    strategy = mirrored(2)
    with strategy.scope():
        scorer, last = network("binary"), Wrapper() if inside else eum.layers.OMMA("f1")
        model = keras.Sequential([keras.Input((5,), name="features"), scorer, last])
    with strategy.scope() if inside else contextlib.nullcontext():
        eum.export_saved_model(model, tmp_path)
    served = tf.saved_model.load(tmp_path)
    found = served.signatures["decide"](features=x)
    p = found["probabilities"].numpy()
    decisions, counts = omma_f1_loop(p, p.astype("float64"))
    np.testing.assert_allclose(p, scorer(x), atol=TOLERANCE)
    np.testing.assert_array_equal(found["decisions"], decisions)
    state = served.signatures["get_state"](request=0)["state"]
    np.testing.assert_allclose(counts_in(state, 1)[1], counts, atol=1e-6)


@pytest.mark.parametrize(
    ("devices", "message"),
    [(["/device:CPU:0"], "several workers"), (["/device:TPU:0", "/device:TPU:1"], "a TPU lacks")],
)
def test_where_a_state_cannot_work_the_error_gives_a_recipe(devices, message, monkeypatch):
    omma, strategy = eum.layers.OMMA("f1", num_labels=1), mirrored(2)
    state = omma.get_state()

    def step():
        with monkeypatch.context() as patch:
            patch.setattr(type(strategy.extended), "worker_devices", devices)
            omma.decide([0.5])

    with pytest.raises(ValueError, match=f"{message}.*freeze"):
        strategy.run(step)
    np.testing.assert_array_equal(omma.get_state(), state)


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


@pytest.mark.parametrize("before", ["nothing", "evaluate", "fit"])
@pytest.mark.slow
def test_class_weights_are_refused_on_replicas(before):
    x, y = table("binary", 32)
    with mirrored(2).scope():
        model = eum.EUMModel(network("binary"), weight_decay=0)
        model.compile("sgd", eum.losses.UtilityLoss("f1"))
    if before != "nothing":
        getattr(model, before)(x, y, verbose=0)
    with pytest.raises(ValueError, match="class_weight"):
        model.fit(x, y, class_weight={0: 1, 1: 9}, verbose=0)
