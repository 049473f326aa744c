import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import precision_score

import keras_eum as eum
from keras_eum.losses import UtilityLoss
from keras_eum.metrics import UtilityScore
from tests.support import network, run_python, table


def compiled(task="binary", utility="f1", optimizer="adam", jit_compile=False, **options):
    model = eum.EUMModel(network(task), **{"weight_decay": 0.01, **options})
    model.compile(
        optimizer,
        loss=UtilityLoss(utility, task=task),
        metrics=[UtilityScore(utility, task=task)],
        jit_compile=jit_compile,
    )
    return model


def running_counts(model):
    (counts,) = (weight for weight in model.weights if weight.name == "counts")
    return counts.numpy()


def test_scores_get_the_sample_weights_and_other_metrics_do_not():
    x, y = table("binary")
    w = np.where(y == 1, 0.1, 1)
    model = eum.EUMModel(network("binary"), weight_decay=0)
    model.compile("sgd", loss=UtilityLoss("f1"), metrics=["accuracy", UtilityScore("precision")])
    logs = model.evaluate(x, y, sample_weight=w, return_dict=True, verbose=0)
    decisions = model.predict(x, verbose=0)[:, 0] >= 0.5
    assert logs["precision"] == pytest.approx(precision_score(y, decisions, sample_weight=w))
    assert logs["accuracy"] == pytest.approx(np.mean(y == decisions))


@pytest.mark.parametrize("pack", [lambda a, b: {"a": a, "b": b}, lambda a, b: [a, b]])
def test_scores_are_routed_for_each_output(pack):
    x, y = table("binary")
    w, features = np.where(y == 1, 0.1, 1), keras.Input((5,))
    heads = [keras.layers.Dense(1, "sigmoid", name=name)(features) for name in "ab"]
    model = eum.EUMModel(keras.Model(features, pack(*heads)), weight_decay=0.1)
    metrics = pack([UtilityScore("precision", name="ours")], ["accuracy"])
    model.compile("sgd", loss=pack(UtilityLoss("f1"), UtilityLoss("f2")), metrics=metrics)
    logs = model.evaluate(x, pack(y, y), sample_weight=w, return_dict=True, verbose=0)
    (found,) = (value for name, value in logs.items() if name.endswith("ours"))
    decisions = keras.tree.flatten(model(x))[0] >= 0.5
    assert found == pytest.approx(precision_score(y, decisions, sample_weight=w))


def test_an_optimizer_that_also_decays_is_refused():
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(weight_decay=0.1))
    for optimizer in ("adamw", keras.optimizers.Adam(weight_decay=0.1), scaled):
        with pytest.raises(ValueError, match="decay twice"):
            compiled(optimizer=optimizer)
    assert compiled(optimizer="adamw", weight_decay=0).optimizer.weight_decay > 0


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.slow
def test_mixed_precision_follows_float32(policy, jit_compile):
    x, y = table("multiclass", 256)
    trained = []
    for name in ("float32", policy):
        keras.config.set_dtype_policy(name)
        keras.utils.set_random_seed(0)
        model = compiled(
            "multiclass", "f1_macro", keras.optimizers.SGD(0.5), jit_compile, count_momentum=0.9
        )
        start = model.get_weights()[0]
        model.fit(x, y, batch_size=64, epochs=3, shuffle=False, verbose=0)
        trained.append(model.get_weights()[0] - start)
    assert abs(trained[0] - trained[1]).max() < 0.05 * abs(trained[0]).max()


def test_running_counts_decay_in_training_only():
    x, y = table("binary")
    model = compiled(optimizer=keras.optimizers.SGD(0.0), count_momentum=0.5)
    model.fit(x, y, batch_size=32, shuffle=False, verbose=0)
    model.evaluate(x, y, verbose=0)
    p, w = model(x).numpy()[:, 0], np.repeat([0.5, 1], 32)
    expected = [w @ (y * p), w @ ((1 - y) * p), w @ (y * (1 - p)), w @ ((1 - y) * (1 - p))]
    np.testing.assert_allclose(running_counts(model)[:, 0], expected, rtol=1e-5)


def test_running_counts_set_the_prices():
    x, y = table("binary")
    updates = {}
    for momentum in (None, 0.0, 0.9):
        keras.utils.set_random_seed(0)
        model = compiled(optimizer=keras.optimizers.SGD(0.1), count_momentum=momentum)
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        updates[momentum] = model.get_weights()[0]
    np.testing.assert_allclose(updates[0.0], updates[None], atol=1e-6)
    assert abs(updates[0.9] - updates[None]).max() > 1e-3


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.sweep
def test_a_reloaded_model_trains_on_as_the_original_does(suffix, tmp_path):
    x, y = table("binary")
    model = compiled(count_momentum=0.9)
    model.fit(x, y, verbose=0)
    path = tmp_path / f"model{suffix}"
    if suffix == ".keras":
        model.save(path)
        loaded = keras.saving.load_model(path)
    else:
        model.save_weights(path)
        loaded = compiled(count_momentum=0.9)
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(path)
    logs = [one.fit(x, y, shuffle=False, verbose=0).history for one in (model, loaded)]
    assert logs[0] == logs[1]
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_keras_file_loads_in_a_new_process_with_only_the_import(tmp_path):
    x, y = table("binary")
    goal = eum.utilities.Constrained(eum.utilities.FBeta(0.5), at_least={"recall": 0.2})
    model = compiled(utility=goal)
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    script = (
        "import keras, keras_eum, numpy; rows = numpy.load('rows.npz');"
        "print(keras.saving.load_model('model.keras').evaluate(rows['x'], rows['y'], verbose=0))"
    )
    assert run_python("-c", script, cwd=tmp_path).strip() == str(model.evaluate(x, y, verbose=0))


def test_a_network_without_an_input_builds_in_fit(tmp_path):
    x, y = table("binary")
    model = eum.EUMModel(keras.Sequential([keras.layers.Dense(1, "sigmoid")]), weight_decay=0.1)
    model.compile("sgd", loss=UtilityLoss("f1"))
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))


def test_named_outputs_and_stock_export(tmp_path):
    x, y = table("binary")
    features = keras.Input((5,))
    inner = keras.Model(
        features, [keras.layers.Dense(1, "sigmoid", name=n)(features) for n in "ab"]
    )
    model, logs = eum.EUMModel(inner, weight_decay=0), []
    for one in (inner, model):
        one.compile("sgd", loss={"a": UtilityLoss("f1"), "b": "binary_crossentropy"})
        logs.append(one.evaluate(x, {"a": y, "b": y}, verbose=0))
    assert logs[0] == logs[1]
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-6)


def everything_learned(model):
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.slow
def test_a_bad_batch_under_xla_changes_nothing_and_ends_fit(policy):
    keras.config.set_dtype_policy(policy)
    x, y = table("multiclass")
    model = eum.EUMModel(network("multiclass", normalize=True), weight_decay=1, count_momentum=0.5)
    model.compile("adam", loss=UtilityLoss("f1_macro"), jit_compile=True)
    bad, epochs = np.where(np.arange(64) == 9, 7, y), []
    counting = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    with pytest.raises(ValueError, match=r"`y_true` must hold class indices from 0 to 3.*: 7"):
        model.fit(x, bad, 64, 3, 0, [counting])
    assert epochs == [] and model.optimizer.iterations == 0
    model.fit(x, y, batch_size=64, verbose=0)
    before = everything_learned(model)
    assert np.isnan(model.train_on_batch(x, bad))
    np.testing.assert_equal(everything_learned(model), before)
    with pytest.raises(ValueError, match=r"`sample_weight` must be finite and not negative.*: -2"):
        model.fit(x, y, sample_weight=np.full(64, -2.0), batch_size=64, verbose=0)
    np.testing.assert_equal(everything_learned(model), before)
    with pytest.raises(ValueError, match="class indices"):
        model.fit(x, y, validation_data=(x, bad), batch_size=64, verbose=0)


def test_the_training_step_is_kerass_own_with_the_decay_as_a_regularizer():
    x, y = table("binary")
    ours, plain = compiled(weight_decay=0.3), network("binary")
    for layer in plain.layers:
        layer.kernel.regularizer = keras.regularizers.L2(0.15)
    plain.set_weights(ours.get_weights())
    plain.compile("adam", loss=UtilityLoss("f1"))
    logs = [one.fit(x, y, 24, 2, 0, shuffle=False).history["loss"] for one in (ours, plain)]
    np.testing.assert_allclose(*logs, rtol=1e-5)
    for found, expected in zip(*map(everything_learned, (ours, plain)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
