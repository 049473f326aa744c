"""Files that earlier releases wrote must keep opening, with the same outputs."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from tests.releases.make import GOAL, OPTIONS


@pytest.fixture(params=["0.1.0"])
def folder(request):
    return Path(__file__).parent / "releases" / request.param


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
        np.testing.assert_array_equal(omma.decide(expected["probabilities"]), expected["decisions"])
        np.testing.assert_allclose(omma.get_state(), expected["next_state"], atol=1e-6)


def test_a_saved_model(folder, expected):
    served = tf.saved_model.load(str(folder / "export"))
    answer = served.signatures["decide"](features=tf.constant(expected["x"]))
    np.testing.assert_array_equal(answer["decisions"], expected["decisions"])
    np.testing.assert_allclose(
        served.signatures["get_state"]()["state"], expected["next_state"], atol=1e-4
    )


def test_a_pickled_estimator(folder, expected):
    estimator = pickle.loads((folder / "estimator.pickle").read_bytes())
    np.testing.assert_array_equal(estimator.predict(expected["x"]), expected["predict"])
    np.testing.assert_allclose(
        estimator.predict_proba(expected["x"]), expected["predict_proba"], atol=1e-5
    )
