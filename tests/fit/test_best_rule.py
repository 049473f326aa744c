import pickle
from functools import partial

import keras
import numpy as np
import pandas as pd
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
    logs = model.fit(x[:8] + 1, y[:8], epochs=5, callbacks=[setter, best], verbose=0).history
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
    history = model.fit(x[:8] + 1, y[:8], epochs=3, callbacks=[setter, best, *others], verbose=0)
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
    model.fit(x[:8] + 1, y[:8], callbacks=[best], verbose=0)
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


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: [loss]], ids=["alone", "listed"])
@pytest.mark.parametrize(
    "kind",
    [
        keras.losses.SparseCategoricalCrossentropy,
        lambda **options: partial(keras.losses.sparse_categorical_crossentropy, **options),
    ],
)
@pytest.mark.sweep
def test_a_stock_losss_settings_hold(kind, wrap):
    x, y = table("multiclass", 300)
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, use_bias=False)])
    model.set_weights([np.eye(5, 4)])
    model.compile(keras.optimizers.SGD(0.0), wrap(kind(from_logits=True, ignore_class=0)))
    best = BestRule("accuracy", (x, y))
    model.fit(x[:8] + 1, y[:8], callbacks=[best], verbose=0)
    assert best.scores == pytest.approx([np.mean((np.argmax(best.rule(model(x)), 1) == y)[y > 0])])


@pytest.mark.parametrize("swapper", [None, "before", "after", "in validation"])
@pytest.mark.sweep
def test_an_optimizers_average_is_judged_and_kept(swapper, tmp_path):
    (x, y), (x_val, y_val) = table("binary", 200), table("binary", 300, seed=1)

    def trained(epochs, *callbacks):
        model, _ = scripted()
        model.set_weights([np.linspace(-0.5, 1, 5)[:, None]])
        model.compile(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9), model.loss)
        options = {"validation_data": (x_val, y_val), "shuffle": False, "verbose": 0}
        model.fit(x, y, epochs=epochs, callbacks=list(callbacks), **options)
        return model

    # At its end, Keras itself puts the average in the model.
    averages = [trained(epochs).get_weights()[0] for epochs in (1, 2, 3)]
    best = BestRule("f1", (x_val, y_val))
    options = {"monitor": best.monitor, "mode": "max", "save_best_only": True}
    callbacks = [best, keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", **options)]
    if swapper:
        own = keras.callbacks.SwapEMAWeights(swap_on_epoch=swapper != "in validation")
        callbacks.insert(swapper == "after", own)
    model = trained(3, *callbacks)
    assert best.scores == pytest.approx([best_f1(y_val, x_val @ one) for one in averages])
    for kept in (model, keras.saving.load_model(tmp_path / "best.keras")):
        np.testing.assert_allclose(kept.get_weights()[0], averages[best.best_epoch], atol=1e-5)


FLOOR = eum.utilities.Constrained("precision", at_least={"recall": 0.8})


def ended(data, goal=FLOOR, **options):
    best, (model, setter) = BestRule(goal, data, **options), scripted(*KERNELS)
    model.fit(*table("binary", 8, seed=1), epochs=3, callbacks=[setter, best], verbose=0)
    return best


@pytest.mark.slow
def test_a_bound_is_certified_on_rows_that_chose_no_epoch():
    x, y = table("binary", 1200)
    best, plain = ended((x, y)), ended((x, y), confidence=None)
    apart = best._halves.apart
    assert apart.sum() == 600 and best.best_epoch == 1
    assert eum.report(FLOOR, y[apart], best.rule(x[apart, :1]))["recall"]["holds"]
    tuned = eum.decisions.tune_thresholds(FLOOR, y, x[:, 0], from_logits=True, confidence=None)
    assert plain.rule.thresholds() == tuned.thresholds() != best.rule.thresholds()
    assert ended((x, np.where(apart, 1, y))).scores == best.scores


@pytest.mark.slow
def test_a_dataset_that_reshuffles_keeps_its_halves():
    x, y = table("binary", 1200)
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    best, (model, setter) = (
        BestRule(FLOOR, rows.shuffle(1200).batch(70)),
        scripted(*KERNELS[1:2] * 3),
    )
    model.fit(*table("binary", 8, seed=1), epochs=3, callbacks=[setter, best], verbose=0)
    assert len(set(best.scores)) == 1 and metrics.recall_score(y, best.rule(model(x))) > 0.8
    with pytest.raises(ValueError, match="other rows at each pass"):
        ended(rows.shuffle(1200).take(600).batch(70))
    with pytest.raises(ValueError, match="Remove its `shuffle`"):
        ended(rows.shuffle(1200).batch(70), groups=np.arange(1200) // 2)


@pytest.mark.slow
def test_validation_rows_have_groups_and_count_once():
    x, y = table("binary", 600)
    once, twice = ended((x, y)), ended((np.tile(x, (3, 1)), np.tile(y, 3)))
    assert twice.scores == once.scores and twice.rule.thresholds() == once.rule.thresholds()
    apart = ended((x, y), groups=np.arange(600) // 2)._halves.apart
    assert (apart[::2] == apart[1::2]).all()


@pytest.mark.parametrize(
    ("data", "goal", "message"),
    [
        (lambda x, y: (x, y), FLOOR, "400 of its 400 rows are training rows"),
        (lambda x, y: (x[:30] + 1, y[:30]), FLOOR, "It takes about"),
        (lambda x, y: (x + 1, 0 * y), "f1", "no positive row"),
    ],
)
def test_rows_that_can_give_no_rule_cost_no_epoch(data, goal, message):
    (x, y), (model, _) = table("binary", 400), scripted()
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, callbacks=[BestRule(goal, data(x, y))], verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_training_rows_are_known_behind_the_sampler():
    (x, y), (model, _) = table("binary", 400), scripted()
    batches = eum.data.stratified_batches(x, y, batch_size=16).repeat(2)
    with pytest.raises(ValueError, match="100 of its 100 rows are training rows"):
        model.fit(batches, callbacks=[BestRule("f1", (x[:100], y[:100]))], shuffle=False, verbose=0)


@pytest.mark.parametrize("confidence", [0.95, None])
@pytest.mark.sweep
def test_a_goal_that_cannot_be_met_ends_in_an_error_on_the_best_weights(confidence):
    goal = eum.utilities.Constrained("f1", at_least={"recall": 0.9, "precision": 0.8})
    best = BestRule(goal, table("binary", 800), confidence=confidence)
    model, setter = scripted(*KERNELS)
    with pytest.raises(ValueError, match="Loosen the bounds"):
        model.fit(*table("binary", 8, seed=1), epochs=3, callbacks=[setter, best], verbose=0)
    assert best.rule is None and model.get_weights()[0].ravel().tolist() == KERNELS[1]


def test_a_validation_frame_follows_the_training_columns():
    x, y = table("binary", 300)
    frame, (model, setter) = pd.DataFrame(x, columns=list("abcde")), scripted(KERNELS[1])
    best = BestRule("f1", (frame[list("edcba")], y))
    model.fit(frame[:8] + 1, y[:8], callbacks=[setter, best], verbose=0)
    assert best.scores == pytest.approx([best_f1(y, x[:, 0])])
