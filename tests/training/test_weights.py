"""The batch's weights reach the counts wherever the loss and the metric are put."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics

import keras_eum as eum
from keras_eum.losses import UtilityLoss
from keras_eum.metrics import UtilityScore
from tests.support import TASK_UTILITIES, network, stream, table

X, Y = table("binary", 256)
WEIGHTS = np.where(Y, 0.1, 1.0) / np.where(Y, 0.1, 1.0).mean()
STEP = {"batch_size": 256, "shuffle": False, "verbose": 0}
BCE = keras.losses.binary_crossentropy


def same_network():
    keras.utils.set_random_seed(1)
    return network("binary")


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.sweep
def test_a_score_in_metrics_counts_with_the_weights_of_its_own_output(jit_compile):
    inputs, trunk = keras.Input((5,)), same_network()
    heads = {name: keras.layers.Identity(name=name)(trunk(inputs)) for name in "ba"}
    model, weights = keras.Model(inputs, heads), {"b": WEIGHTS, "a": 1 / WEIGHTS}
    scores = {name: [UtilityScore("f1")] for name in heads}
    model.compile(keras.optimizers.SGD(0.0), BCE, metrics=scores, jit_compile=jit_compile)
    logs = model.fit(X, {"b": Y, "a": Y}, sample_weight=weights, **STEP).history
    for name, own in weights.items():
        expected = metrics.f1_score(Y, trunk(X) >= 0.5, sample_weight=own)
        assert logs[f"{name}_f1"] == pytest.approx([expected])


def test_class_weights_of_another_loss_are_no_part_of_a_score():
    model = same_network()
    model.compile(keras.optimizers.SGD(0.0), BCE, metrics=[UtilityScore("f1")])
    options = {"class_weight": {0: 1, 1: 50}, "validation_data": (X, Y, WEIGHTS)}
    logs = model.fit(X, Y, **options, **STEP).history
    for name, weights in (("f1", None), ("val_f1", WEIGHTS)):
        expected = metrics.f1_score(Y, model(X) >= 0.5, sample_weight=weights)
        assert logs[name] == pytest.approx([expected])


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: eum.EUMModel(one, weight_decay=0)])
@pytest.mark.parametrize("loss", [UtilityLoss("f1"), lambda t, p: UtilityLoss("f1")(t, p)])
def test_class_weights_are_refused_beside_our_loss(loss, wrap):
    model = wrap(same_network())
    model.compile("sgd", loss)
    for train in (model.fit, model.train_on_batch):
        with pytest.raises(ValueError, match=r"class_weight=\{0: 0.505, 1: 50\}. Drop it"):
            train(X, Y, class_weight={0: 0.505, 1: 50})
    assert int(model.optimizer.iterations) == 0


def test_class_weights_are_seen_in_a_later_fit():
    model, class_weight = same_network(), {0: 1, 1: 50}
    model.compile(keras.optimizers.SGD(0.0), UtilityLoss("f1"))
    model.fit(X, Y, sample_weight=WEIGHTS, **STEP)
    with pytest.raises(ValueError, match="Drop it"):
        model.fit(X, Y, class_weight=class_weight, **STEP)
    model.compile(keras.optimizers.SGD(0.0), BCE, metrics=[UtilityScore("f1")])
    for options in [{"sample_weight": WEIGHTS}, {"class_weight": class_weight}] * 2:
        weights = options.get("sample_weight")
        expected = metrics.f1_score(Y, model(X) >= 0.5, sample_weight=weights)
        assert model.fit(X, Y, **options, **STEP).history["f1"] == pytest.approx([expected])


def test_an_outer_loss_that_flattens_away_its_weights_is_told_so():
    ours, shape = UtilityLoss("f1"), (4, 3, 1)
    outer = keras.losses.get("MeanSquaredError")
    outer.call = lambda t, p: ours(tf.reshape(t, [-1]), tf.reshape(p, [-1]))
    y, p = tf.ones(shape), tf.fill(shape, 0.3)
    assert outer(y, p) == ours(y, p)
    with pytest.raises(ValueError, match="Drop the reshape"):
        outer(y, p, np.ones(4))


class Both(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return UtilityLoss("f1")(y_true, y_pred) + 0.1 * BCE(y_true[:, None], y_pred)


@pytest.mark.parametrize(
    ("added", "jit_compile"),
    [(lambda t, p: UtilityLoss("f1")(t, p) + 0.1 * BCE(t, p), xla) for xla in (False, True)]
    + [(Both(), False)],
)
@pytest.mark.sweep
def test_a_function_that_adds_two_losses_trains_as_extra_loss_does(added, jit_compile):
    found = []
    for loss in (added, UtilityLoss("f1", extra_loss=BCE, extra_weight=0.1)):
        model = same_network()
        model.compile(keras.optimizers.SGD(1.0), loss, jit_compile=jit_compile)
        logs = model.fit(X, Y, sample_weight=WEIGHTS, epochs=3, **STEP).history
        found.append(np.concatenate([logs["loss"], *map(np.ravel, model.get_weights())]))
    np.testing.assert_allclose(*found, atol=1e-5)


def test_in_a_users_own_step_too():
    ours, p = UtilityLoss("f1"), special.expit(X[:, :1])
    step = tf.function(lambda *batch: (Both()(*batch), ours(*batch)))
    added, alone = map(float, step(*map(tf.constant, (Y, p, WEIGHTS))))
    assert alone == pytest.approx(float(ours(Y, p, WEIGHTS)))
    assert added == pytest.approx(float(alone + 0.1 * np.mean(WEIGHTS * BCE(Y[:, None], p))))


def test_where_a_function_cannot_be_weighted_it_is_refused():
    ours, model = UtilityLoss("f1"), same_network()

    @tf.function
    def traced(y_true, y_pred):
        return ours(y_true, y_pred)

    model.compile("sgd", traced)
    with pytest.raises(ValueError, match=r"`tf.function` of its own.*`extra_loss`"):
        model.fit(X, Y, sample_weight=WEIGHTS, **STEP)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = same_network()
        model.compile("sgd", lambda t, p: ours(t, p))
    with pytest.raises(ValueError, match="several replicas"):
        model.fit(X, Y, **STEP)


@pytest.mark.parametrize(("task", "utility"), TASK_UTILITIES)
def test_label_smoothing_softens_each_rows_target_and_leaves_the_counts(task, utility):
    p, y = stream(task)
    soft = 0.9 * p + 0.1 / (p.shape[1] if task == "multiclass" else 2)

    def value_and_gradient(p, smoothing):
        logits = tf.constant(np.log(p) if task == "multiclass" else special.logit(p))
        loss = UtilityLoss(utility, task=task, from_logits=True, label_smoothing=smoothing)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = UtilityLoss.from_config(loss.get_config())(y, logits)
        return float(value), tape.gradient(value, logits).numpy()

    value, gradient = value_and_gradient(soft, 0.1)
    assert value == value_and_gradient(soft, 0)[0]
    # Outputs and targets are both softened, so each error is nine tenths of what it was.
    plain = value_and_gradient(p, 0)[1]
    if task == "multiclass":  # whose costs also weigh the other classes by their probability
        gradient, plain = (one / abs(one).sum(1, keepdims=True) for one in (gradient, plain))
        plain /= 0.9
    np.testing.assert_allclose(gradient, 0.9 * plain, rtol=1e-3, atol=1e-7)


@pytest.mark.slow
def test_label_smoothing_does_not_flag_more_rows_of_a_rare_class(rng):
    y = rng.random(60_000) < 0.0026
    x = rng.normal(size=(60_000, 4)) + np.outer(y, [3, 0, 0, 0])
    model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    loss = UtilityLoss("f1", label_smoothing=0.1)
    model.compile(keras.optimizers.Adam(0.01), loss, steps_per_execution=50)
    model.fit(eum.data.stratified_batches(x, y, batch_size=512, seed=0), epochs=12, verbose=0)
    assert y.mean() < np.mean(model(x) >= 0.5) < 0.01 and 0.04 < np.median(model(x)) < 0.07


def test_label_smoothing_needs_a_cross_entropy():
    with pytest.raises(ValueError, match="gradient='exact' has none"):
        UtilityLoss("f1", gradient="exact", label_smoothing=0.1)
