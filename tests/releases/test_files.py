"""Files that earlier releases wrote must keep opening, with the same outputs."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from tests.releases import reopening
from tests.releases.make import CONFUSION, GOAL, OPTIONS, STREAMS
from tests.support import ROOT, run_python

RELEASES, SLOW = ("0.1.0", "0.2.0"), pytest.mark.slow
# What release 0.1.0 reads from the two states of `bounds.npz`.
THRESHOLDS = [[0.393516305], [0.36990839]]


@pytest.fixture(params=[RELEASES[0], *(pytest.param(one, marks=SLOW) for one in RELEASES[1:])])
def folder(request):
    return ROOT / "tests" / "releases" / request.param


@pytest.fixture
def expected(folder):
    return np.load(folder / "expected.npz")


def test_a_trained_model(folder, expected):
    model = keras.saving.load_model(folder / "trained.keras")
    np.testing.assert_allclose(
        model.evaluate(expected["x"], expected["y"], verbose=0), expected["logs"], rtol=1e-4
    )
    assert int(model.optimizer.iterations) == 40
    assert [weight.numpy().all() for weight in model.weights if weight.name == "counts"] == [True]


def test_a_model_with_omma_and_a_bare_state(folder, expected):
    network, calibration, saved = keras.saving.load_model(folder / "decider.keras").layers
    np.testing.assert_allclose(
        calibration(network(expected["x"])), expected["probabilities"], atol=1e-5
    )
    restored = eum.layers.OMMA(GOAL, **OPTIONS)
    restored.set_state(np.load(folder / "state.npy"))
    for omma in (saved, restored):
        reopening.assert_same_counts(omma.get_state(), np.load(folder / "state.npy"))
        np.testing.assert_array_equal(omma.decide(expected["probabilities"]), expected["decisions"])
        reopening.assert_same_counts(omma.get_state(), expected["next_state"], atol=1e-6)


@pytest.mark.slow
def test_a_saved_model_and_a_fresh_export_decide_alike(folder, expected, tmp_path):
    model = keras.saving.load_model(folder / "decider.keras")
    old, fresh = reopening.stored_and_fresh(folder, model, tmp_path)
    for served in (old, fresh):
        answer = served.signatures["decide"](features=tf.constant(expected["x"]))
        np.testing.assert_array_equal(answer["decisions"], expected["decisions"])
    np.testing.assert_allclose(reopening.state_of(old), expected["next_state"], atol=1e-4)
    reopening.assert_same_counts(reopening.state_of(fresh), expected["next_state"], atol=1e-4)
    reopening.check_taken_over(old, fresh, model.layers[-1])


def test_a_pickled_estimator(folder, expected):
    estimator = pickle.loads((folder / "estimator.pickle").read_bytes())
    np.testing.assert_array_equal(estimator.predict(expected["x"]), expected["predict"])
    np.testing.assert_allclose(
        estimator.predict_proba(expected["x"]), expected["predict_proba"], atol=1e-5
    )


@pytest.mark.parametrize("name", ["constrained", "object"])
def test_pickled_estimators_and_scorers_with_utility_objects(name, folder):
    estimator, scorer = pickle.loads((folder / "estimators" / f"{name}.pickle").read_bytes())
    stored = np.load(folder / "estimators" / f"{name}.npz")
    x, y = stored["x"], stored["y"]
    np.testing.assert_array_equal(estimator.predict(x), stored["predict"])
    np.testing.assert_allclose(estimator.predict_proba(x), stored["predict_proba"], atol=1e-5)
    np.testing.assert_allclose([estimator.score(x, y), scorer(estimator, x, y)], stored["score"])
    flags = estimator.model_.predict(x, verbose=0)
    np.testing.assert_array_equal(
        flags.any(axis=1), stored["predict"] != "ok" if name == "constrained" else True
    )
    estimator.set_params(hidden_units=16, max_epochs=20, learning_rate=0.03)
    assert estimator.fit(x, y).predict(x).shape == y.shape


@pytest.mark.slow
def test_a_new_process_finds_the_modules_that_a_pickle_names():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    stored = ROOT / "tests" / "releases" / "0.2.0" / "results" / "fitted.pickle"
    assert run_python("-c", script, stored).startswith("<Fitted: ")


def test_every_pickled_utility(folder):
    pairs = pickle.loads((folder / "utilities" / "utilities.pickle").read_bytes())
    assert len(pairs) > 40
    for utility, value in pairs:
        assert float(utility(eum.utilities.Confusion(**CONFUSION))) == pytest.approx(value), utility


def test_rules_and_calibrations(folder):
    stored = np.load(folder / "layers" / "expected.npz")
    loaded = [
        (name, keras.saving.load_model(folder / "layers" / f"{name}.keras")) for name in stored
    ]
    loaded.append(("mixture", pickle.loads((folder / "layers" / "mixture.pickle").read_bytes())))
    for name, model in loaded:
        inputs, outputs = stored[name]
        for layer in (model, pickle.loads(pickle.dumps(model))):
            np.testing.assert_allclose(layer(inputs), outputs, atol=1e-5, err_msg=name)


def test_running_counts_price_the_next_step(folder):
    folder = folder / "running_counts"
    stored = np.load(folder / "expected.npz")
    for model in (
        keras.saving.load_model(folder / "model.keras"),
        pickle.loads((folder / "model.pickle").read_bytes()),
    ):
        model.train_on_batch(stored["x"], stored["y"])
        weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
        np.testing.assert_allclose(weights, stored["next_weights"], atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("0.1.0", "drift"),
        ("0.1.0", "matrix"),
        pytest.param("0.1.0", "bounds", marks=SLOW),
        *(pytest.param("0.2.0", name, marks=SLOW) for name in STREAMS),
    ],
    indirect=["folder"],
)
def test_states_and_receipts(name, folder):
    stored, (utility, options) = np.load(folder / "states" / f"{name}.npz"), STREAMS[name]
    reopening.check_resumed(eum.layers.OMMA(utility, **options), stored, f"{folder.name}/{name}")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("folder", ["0.1.0"], indirect=True)
def test_a_state_with_bounds_keeps_its_rule_also_through_a_merge(folder):
    stored, (goal, options) = np.load(folder / "states" / "bounds.npz"), STREAMS["bounds"]
    omma = eum.layers.OMMA(goal, **options)
    for name, threshold in zip(("state", "next_state"), THRESHOLDS, strict=True):
        for state in (stored[name], eum.merge_states(stored["state"], [stored[name]])):
            omma.set_state(state)
            np.testing.assert_allclose(omma.thresholds(), threshold, rtol=1e-6)
    omma.set_state(stored["state"])
    pending = {"decisions": stored["decided"], "receipt": stored["receipt"]}
    omma.feedback(stored["y"], probabilities=stored["p"], **pending)
    # It is steered by today's steps, which are not quite those of release 0.2.0.
    steered = np.load(folder.parent / "0.2.0" / "steered" / "expected.npz")["decisions"]
    assert np.mean(omma.decide(stored["p"]).numpy() == steered) > 0.97


@pytest.mark.slow
def test_an_old_state_of_another_goal_is_refused_or_forgiven():
    cap = eum.utilities.Constrained(
        "recall", at_least={"precision": 0.3}, at_most={"positive_rate": 0.05}
    )
    omma, old = eum.layers.OMMA(cap), ROOT / "tests" / "releases"
    with pytest.raises(ValueError, match="another goal"):
        omma.set_state(np.load(old / "0.2.0" / "states" / "bounds.npz")["state"])
    stored = np.load(old / "0.1.0" / "states" / "bounds.npz")  # which names no goal
    omma.set_state(stored["state"])
    assert 1 <= omma.decide(stored["p"]).numpy().sum() <= 5 + 0.05 * len(stored["p"])
