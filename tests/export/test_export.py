import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import f1_score

import keras_eum as eum
from keras_eum.layers import OMMA, Calibration
from tests.support import (
    Served,
    assert_same_course,
    counts_in,
    money,
    network,
    run_python,
    stream,
    table,
)


def pipeline(task, utility="f1_macro", **options):
    x, y = table(task, 300)
    net, calibration = network(task), Calibration(task=task)
    for layer, gain in zip(net.layers, (0.3, 3), strict=True):
        layer.kernel.assign(gain * np.eye(*layer.kernel.shape))
    calibration.adapt(net(x), y)
    omma = OMMA(utility, task=task, **options)
    omma.replay(calibration(net(x)), y)
    labels = y[:, None] if task == "binary" else y
    return keras.Sequential([net, calibration, omma]), omma, x, labels.astype("float32")


@pytest.mark.parametrize(
    ("task", "utility", "options"),
    [
        (
            "binary",
            eum.utilities.Constrained("precision", at_least={"recall": 0.8}),
            {"stateful": True},
        ),
        ("multiclass", money, {}),
        ("multilabel", "f1_macro", {"top_k": 2}),
        ("multilabel", "f1_micro", {"half_life": 50, "correction_rate": 0.02}),
    ],
)
@pytest.mark.parametrize("state", ["internal", "external"])
@pytest.mark.sweep
def test_the_export_adapts_as_the_layer_does(task, utility, options, state, tmp_path):
    model, omma, x, y = pipeline(task, utility, **options)
    served, exported = Served(model, tmp_path, state=state, receipts=True), omma.get_state()
    assert set(served.loaded.signatures) == {
        "serving_default",
        "decide",
        "score",
        "feedback",
        "get_state",
        "report",
        "set_state",
        "reset",
    }
    pure = served("serving_default", features=x)
    np.testing.assert_array_equal(pure["decisions"], omma.freeze()(pure["probabilities"]))

    carried = {"state": exported} if state == "external" else {}
    assert served("decide", features=x[:0], **carried)["decisions"].shape == (
        0,
        pure["decisions"].shape[1],
    )
    answer = served("decide", features=x, **carried)
    p = answer["probabilities"]
    decisions, receipt = omma.decide(p, return_receipt=True)
    np.testing.assert_array_equal(answer["decisions"], decisions)
    after = served("feedback", labels=y, **answer)
    omma.feedback(y, probabilities=p, decisions=decisions, receipt=receipt)
    assert after["utility"] == pytest.approx(omma.running_utility())
    assert_same_course(after.get("state", served("get_state")["state"]), omma.get_state())

    served("set_state", state=omma.get_state())
    np.testing.assert_array_equal(
        served("get_state")["state"], exported if carried else omma.get_state()
    )
    np.testing.assert_array_equal(served("reset")["state"], exported)
    np.testing.assert_array_equal(served("get_state")["state"], exported)


def test_bad_requests_change_nothing_and_hold_no_lock(tmp_path):
    served = Served(OMMA("f1_macro", task="multilabel", num_labels=4), tmp_path)
    p, y = stream("multilabel", 6)
    state = served("get_state")["state"]
    for name, inputs, message in [
        ("decide", {"probabilities": p * np.nan}, "`probabilities` holds NaN"),
        ("decide", {"probabilities": p + 1}, "between 0 and 1"),
        ("decide", {"probabilities": p.reshape(12, 2)}, "probabilities"),
        ("feedback", {"labels": 2 * y, "probabilities": p, "decisions": y}, "0 or 1"),
        ("feedback", {"labels": y[:1], "probabilities": p, "decisions": y}, "does not fit"),
        ("feedback", {"labels": y, "probabilities": p, "decisions": y[:1]}, "does not fit"),
        ("set_state", {"state": state[:-1]}, "state"),
        ("set_state", {"state": state + 1}, "header"),
        ("set_state", {"state": np.append(state[:-1], -1)}, "0 or more"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            served(name, **inputs)
        np.testing.assert_array_equal(served("get_state")["state"], state)
    served("decide", probabilities=p)
    assert counts_in(served("get_state")["state"], 4).sum() == 24


@pytest.mark.slow
def test_eight_threads_lose_no_row(tmp_path):
    p, y = stream("binary", 100_000)
    served = Served(OMMA("f1", num_labels=1), tmp_path)

    def request(rows):
        answer = served("decide", probabilities=p[rows])
        served("feedback", labels=y[rows, None], **answer)
        return answer["decisions"]

    with ThreadPoolExecutor(8) as pool:
        decisions = np.concatenate(list(pool.map(request, np.split(np.arange(100_000), 1000))))
    labelled, pending = counts_in(served("get_state")["state"], 1)
    assert (labelled.sum(), pending.sum()) == (100_000, 0)
    assert served("report")["f1.value"] == pytest.approx(f1_score(y, decisions))


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["keras_eum"] = None
import numpy as np, tensorflow as tf
x = np.load("x.npy")
loaded = tf.saved_model.load("export")
answers = [loaded.signatures["decide"](features=tf.constant(x)) for _ in range(2)]
np.save("eager.npy", [answer["decisions"] for answer in answers])
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    decide = tf.compat.v1.saved_model.load(session, ["serve"], "export").signature_def["decide"]
    fetch, feed = decide.outputs["decisions"].name, {decide.inputs["features"].name: x}
    np.save("session.npy", [session.run(fetch, feed) for _ in range(2)])
"""


@pytest.mark.slow
def test_both_loaders_run_it_without_the_package_or_xla(tmp_path):
    model, omma, x, _ = pipeline("multilabel")
    eum.export_saved_model(model, tmp_path / "export")
    assert b"_XlaMustCompile" not in (tmp_path / "export" / "saved_model.pb").read_bytes()
    np.save(tmp_path / "x.npy", x)
    run_python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path)
    expected = [omma.decide(model.layers[1](model.layers[0](x))) for _ in range(2)]
    assert not np.array_equal(*expected)
    for name in ("eager.npy", "session.npy"):
        np.testing.assert_array_equal(np.load(tmp_path / name), expected)


@pytest.mark.slow
def test_xla_on_request_and_logits(tmp_path):
    p, _ = stream("multiclass")
    omma = OMMA("g_mean", task="multiclass", from_logits=True, num_labels=4)
    answer = Served(omma, tmp_path, jit_compile=True)("decide", logits=np.log(p))
    assert b"_XlaMustCompile" in (tmp_path / "saved_model.pb").read_bytes()
    np.testing.assert_allclose(answer["probabilities"], p, atol=1e-6)
    np.testing.assert_array_equal(answer["decisions"], omma.decide(np.log(p)))


@pytest.mark.slow
def test_candidates_export(tmp_path, rng):
    omma = OMMA("f1_macro", task="multilabel", num_labels=50, top_k=2)
    inputs = {"probabilities": keras.Input((5,)), "indices": keras.Input((5,), dtype="int32")}
    served = Served(keras.Model(inputs, omma(inputs)), tmp_path)
    p, indices = rng.random((90, 5)).astype("float32"), np.argsort(rng.random((90, 50)))[:, :5]
    labels = np.stack([indices[:, 0], np.full(90, -1)], axis=1)
    answer = served("decide", probabilities=p, indices=indices)
    served("feedback", labels=labels, **answer)
    omma.feedback(
        labels, probabilities=p, decisions=omma.decide(p, indices=indices), indices=indices
    )
    assert_same_course(served("get_state")["state"], omma.get_state())


def test_padded_sequences_count_only_their_tokens(tmp_path):
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    tagger = keras.Model(
        tokens,
        keras.layers.Dense(3, "softmax")(keras.layers.Embedding(9, 4, mask_zero=True)(tokens)),
    )
    served = Served(keras.Sequential([tagger, OMMA("f1_macro", task="multiclass")]), tmp_path)
    answer = served("decide", tokens=[[1, 2, 0], [3, 0, 0]])
    assert answer["decisions"].sum(-1).tolist() == [[1, 1, 0], [1, 0, 0]]
    served("feedback", labels=[[0, 1, 99], [2, 99, 99]], **answer)
    assert counts_in(served("get_state")["state"], 3).sum((1, 2)).tolist() == [9, 0]


@pytest.mark.slow
def test_named_inputs_through_nested_models(tmp_path):
    inputs = {"word": keras.Input((1,), dtype="string"), "age": keras.Input((1,))}
    word = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="multi_hot")(inputs["word"])
    features = keras.layers.concatenate([keras.ops.cast(word, "float32"), inputs["age"]])
    net = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(features))
    model = keras.Sequential([eum.EUMModel(net, weight_decay=0), OMMA("f1")])
    rows = {"word": tf.constant([["a"], ["z"]]), "age": tf.constant([[1.0], [2.0]])}
    np.testing.assert_allclose(
        Served(model, tmp_path)("decide", **rows)["probabilities"], net(rows), rtol=1e-6
    )


def test_a_model_without_omma_has_one_signature(tmp_path):
    model, omma, x, _ = pipeline("binary")
    frozen = keras.Sequential([*model.layers[:2], omma.freeze()])
    served = Served(frozen, tmp_path / "rule")
    assert list(served.loaded.signatures) == ["serving_default"]
    np.testing.assert_array_equal(served("serving_default", features=x)["decisions"], model(x))
    assert list(Served(model.layers[0], tmp_path / "bare")("serving_default", features=x)) == [
        "probabilities"
    ]


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.sweep
def test_stock_export(stateful, tmp_path):
    model, _, x, _ = pipeline("binary", stateful=stateful)
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for _ in range(2):
        np.testing.assert_array_equal(loaded.serve(x), model(x))


def test_models_that_cannot_be_served_are_refused(tmp_path):
    hidden = keras.Sequential([network("binary"), OMMA("f1"), keras.layers.Rescaling(2)])
    for model, options, message in [
        (hidden, {}, "one decision layer"),
        (OMMA("f1"), {}, "input_signature"),
        (network("binary"), {"state": "shared"}, "state='shared'"),
    ]:
        with pytest.raises(ValueError, match=message):
            eum.export_saved_model(model, tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


@pytest.mark.slow
def test_a_models_other_outputs_are_kept(tmp_path):
    features = keras.Input((5,), name="features")
    hidden = keras.layers.Dense(3)(features)
    decisions = OMMA("f1")(keras.layers.Dense(1, "sigmoid")(hidden))
    answer = Served(keras.Model(features, [hidden, decisions]), tmp_path)(
        "decide", features=np.ones((2, 5))
    )
    assert {name: value.shape[1] for name, value in answer.items()} == {
        "output_0": 3,
        "probabilities": 1,
        "decisions": 1,
    }
    with pytest.raises(ValueError, match="Rename"):
        eum.export_saved_model(keras.Model(features, {"state": hidden, "d": decisions}), tmp_path)


@pytest.mark.slow
def test_no_acknowledged_row_is_lost_beside_refused_and_cancelled_calls(tmp_path):
    found = json.loads(run_python("-m", "tests.contended", tmp_path, TF_NUM_INTEROP_THREADS="8"))
    for place in ("layer", "export"):
        acknowledged, counted = found[place]
        assert counted == acknowledged, place
    acknowledged, counted, timeouts = found["deadlines"]
    assert timeouts > 0 and acknowledged <= counted <= acknowledged + timeouts


def imputing_row_by_row(x):
    return tf.map_fn(lambda row: tf.where(tf.math.is_nan(row), 0.0, row), x)


def imputing_the_first(x):
    first = keras.ops.where(keras.ops.isnan(x[:, :1]), 0.0, x[:, :1])
    return keras.ops.concatenate([first, x[:, 1:]], axis=1)


@pytest.mark.parametrize(
    ("prepare", "accepted"),
    [
        (lambda x: x, []),
        (keras.layers.Normalization(mean=1, variance=4), []),
        (lambda x: keras.ops.cast(keras.layers.Discretization([0.0])(x), "float32"), ["infinite"]),
        (imputing_the_first, ["first"]),
        (lambda x: keras.ops.nan_to_num(x, posinf=9), ["first", "second", "infinite"]),
        (
            keras.layers.Lambda(tf.function(lambda x: tf.where(tf.math.is_nan(x), 0.0, x))),
            ["first", "second"],
        ),
        (
            keras.layers.Lambda(tf.function(lambda x: tf.where(x == x, x, 0.0))),
            ["first", "second"],
        ),
        (keras.layers.Lambda(imputing_row_by_row, output_shape=(2,)), ["first", "second"]),
        (lambda x: x[:, 1:], ["first"]),
    ],
)
@pytest.mark.sweep
def test_a_gap_in_the_features_is_refused_unless_the_model_fills_it(prepare, accepted, tmp_path):
    features = keras.Input((2,), name="readings")
    p = keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(8, "relu")(prepare(features)))
    served = Served(keras.Model(features, OMMA("f1")(p)), tmp_path)
    rows = {"first": [np.nan, 1], "second": [1, np.nan], "infinite": [1, np.inf]}
    for kind, row in rows.items():
        for name in ("serving_default", "decide"):
            if kind in accepted:
                assert np.isin(served(name, readings=[[0, 0], row])["decisions"], (0, 1)).all()
            else:
                with pytest.raises(tf.errors.InvalidArgumentError, match="`readings` holds NaN"):
                    served(name, readings=[[0, 0], row])
    assert counts_in(served("get_state")["state"], 1).sum() == 2 * len(accepted)


def test_the_check_of_features_can_be_turned_off(tmp_path):
    bins = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Discretization([0.0])])
    (found,) = Served(bins, tmp_path, check_features=False)(
        "serving_default", x=[[np.nan]]
    ).values()
    np.testing.assert_array_equal(found, bins(np.array([[np.nan]])))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.sweep
def test_tied_rows_get_the_decisions_of_one_row_at_a_time(task, tmp_path):
    p, _ = stream(task, 5000)
    p[2500:4500] = p[0]
    omma = OMMA("g_mean", task=task, num_labels=p.shape[1])
    served = Served(omma, tmp_path)
    np.testing.assert_array_equal(served("decide", probabilities=p)["decisions"], omma.decide(p))
    assert_same_course(served("get_state")["state"], omma.get_state())


@pytest.mark.slow
def test_an_export_refuses_the_state_of_another_goal(tmp_path):
    floor, other = (
        OMMA(eum.utilities.Constrained("precision", at_least={"recall": bound}), num_labels=1)
        for bound in (0.9, 0.5)
    )
    served = Served(floor, tmp_path, state="external")
    for name, inputs in (("set_state", {}), ("decide", {"probabilities": [[0.5]]})):
        served(name, state=floor.get_state(), **inputs)
        with pytest.raises(tf.errors.InvalidArgumentError, match="another goal"):
            served(name, state=other.get_state(), **inputs)


def test_names_that_tensorflow_refuses_are_changed_but_never_merged(tmp_path):
    def export(*names):
        inputs = {name: keras.Input((), name=name) for name in names}
        model = keras.Model(inputs, keras.ops.stack(list(inputs.values()), axis=1))
        eum.export_saved_model(model, tmp_path)
        return tf.saved_model.load(tmp_path).signatures["serving_default"]

    served = export("unit price", "class", "_id", "né")
    given = {name: [float(i)] for i, name in enumerate(["unit_price", "class_", "x_id", "nu00e9"])}
    assert served(**given)["outputs"].numpy().tolist() == [[0, 1, 2, 3]]
    for pair in (("price ($)", "price (%)"), ("Age", "age")):
        with pytest.raises(ValueError, match="cannot tell them apart"):
            export(*pair)


@pytest.mark.parametrize("state", ["external", "internal"])
@pytest.mark.slow
def test_the_exports_report_is_the_layers(state, tmp_path):
    p, y = stream("binary", 600)
    goal = eum.utilities.Constrained("g_mean", at_most={"positive_rate": 0.2})
    omma = OMMA(goal, recent_rows=100)
    omma.replay(p[:200], y[:200])
    omma.restart_count()
    served = Served(omma, tmp_path, state=state)
    carried = {"state": omma.get_state()} if state == "external" else {}
    answer = served("decide", probabilities=p, **carried)
    after = served("feedback", labels=y[:, None], **answer)
    omma.feedback(y, probabilities=p, decisions=omma.decide(p))
    found = served("report", **{name: after[name] for name in carried})
    expected = omma.report().to_dict()
    del expected["notes"]
    flat = {".".join(path): one for path, one in keras.tree.flatten_with_path(expected)}
    flat = {name: np.nan if one is None else float(one) for name, one in flat.items()}
    assert {name: float(one) for name, one in found.items()} == pytest.approx(flat, nan_ok=True)
    assert found["rows"] == 600 and found["recent.g_mean.low"] < found["g_mean.low"]
