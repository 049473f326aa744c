import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import keras_eum as eum
from keras_eum.callbacks import BestRule
from tests.support import network, table


def best_f1(y, scores):
    precision, recall, _ = metrics.precision_recall_curve(np.ravel(y), np.ravel(scores))
    return (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()


def scripted(*kernels):
    """A model that has these weights after its epochs, and the callback that sets them."""
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.0), keras.losses.BinaryCrossentropy(from_logits=True))
    setter = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: model.set_weights([np.reshape(kernels[epoch], (5, 1))])
    )
    return model, setter


KERNELS = [1.0, 3, 0, 0, 0], [1.0, 0, 0, 0, 0], [1.0, 1, 0, 0, 0], [np.nan] * 5, [1.0, 0, 0, 0, 0]


@pytest.mark.parametrize("as_dataset", [False, True])
def test_each_epoch_is_judged_at_its_best_threshold(as_dataset):
    x, y = table("binary", 600)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(600).batch(70)
    best = BestRule("f1", shuffled if as_dataset else (x, y), patience=2)
    model, setter = scripted(*KERNELS)
    logs = model.fit(x[:8], y[:8], epochs=5, callbacks=[setter, best], verbose=0).history
    expected = [best_f1(y, x @ kernel) for kernel in KERNELS[:3]]
    np.testing.assert_allclose(logs["val_f1_tuned"], [*expected, np.nan], atol=1e-6)
    assert best.best_epoch == 1 and model.get_weights()[0].ravel().tolist() == KERNELS[1]
    assert metrics.f1_score(y, best.rule(model(x))) == pytest.approx(expected[1])


def test_beside_a_checkpoint_and_early_stopping_that_restores_other_weights(tmp_path):
    x, y = table("binary", 600)
    best, (model, setter) = BestRule("f1", (x, y)), scripted(*KERNELS)
    watch = {"monitor": best.monitor, "save_best_only": True}
    others = [
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", mode="max", **watch),
        keras.callbacks.EarlyStopping(best.monitor, mode="min", restore_best_weights=True),
    ]
    history = model.fit(x[:8], y[:8], epochs=3, callbacks=[setter, best, *others], verbose=0)
    for kept in (model, keras.saving.load_model(tmp_path / "best.keras")):
        assert kept.get_weights()[0].ravel().tolist() == KERNELS[1]
    assert len(pickle.loads(pickle.dumps(history)).epoch) == 2


def test_padded_sequences_of_several_lengths_count_only_their_tokens():
    x, y = table("multiclass", 120)
    lengths = np.tile([2, 3, 4, 11], 6)
    ragged = tuple(tf.RaggedTensor.from_row_lengths(part, lengths) for part in (x, y))
    batches = tf.data.Dataset.from_tensor_slices(ragged).map(lambda *row: row).padded_batch(3)
    model = keras.Sequential([keras.layers.Masking(), keras.layers.Dense(4, "softmax")])
    model.compile("sgd", eum.losses.UtilityLoss("f1_macro"))
    best = BestRule("f1_macro", batches)
    model.fit(batches.take(1), callbacks=[best], verbose=0)
    p = model(x[None])[0]
    expected = metrics.f1_score(y, np.argmax(best.rule(p), 1), average="macro")
    assert best.scores == pytest.approx([expected])


def test_weights_a_budget_and_the_losss_task():
    x, y = table("multilabel", 200)
    model, weights = network("multilabel"), np.arange(200) % 3
    model.compile("sgd", eum.losses.UtilityLoss("f1_macro", task="multilabel"))
    best = BestRule("f1_macro", (x, y, weights), top_k=2)
    model.fit(x[:8], y[:8], callbacks=[best], verbose=0)
    decisions = best.rule(model(x)).numpy()
    assert (decisions.sum(1) == 2).all()
    expected = metrics.f1_score(y, decisions, average="macro", sample_weight=weights)
    assert best.scores == pytest.approx([expected])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda x, y: x, "Received: a ndarray"),
        (lambda x, y: iter([(x, y)]), "can be read again"),
        (lambda x, y: tf.data.Dataset.from_tensors((x, y)).repeat(), "endless"),
        (lambda x, y: tf.data.Dataset.from_tensors(x), "Zip the labels"),
        (lambda x, y: tf.data.Dataset.from_tensors((x, y)).take(0), "is empty"),
        (lambda x, y: (x, y[1:]), "63 rows"),
        (lambda x, y: (x, y + 1), "Received: 2"),
        (lambda x, y: (x * np.nan, y), "hold NaN"),
    ],
)
def test_bad_validation_data_is_named_before_the_first_epoch(data, message):
    x, y = table("binary")
    model, _ = scripted()
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, callbacks=[BestRule("f1", data(x, y))], verbose=0)
    assert int(model.optimizer.iterations) == 0
