"""Results, rivals, bare weights, snapshots and exports without a state must keep opening too."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_eum._service.export import Export
from keras_eum._service.joining import read_snapshot
from tests.releases import reopening, smaller_kinds
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(params=["0.2.0"])
def release(request):
    return ROOT / "tests" / "releases" / request.param


def test_a_pickled_result_of_fit(release):
    fitted = pickle.loads((release / "results" / "fitted.pickle").read_bytes())
    stored = np.load(release / "results" / "expected.npz")
    np.testing.assert_array_equal(fitted.model.predict(stored["x"], verbose=0), stored["decisions"])
    for name in ("probabilities", "labels", "rows", "scores"):
        np.testing.assert_array_equal(getattr(fitted, name), stored[name])


def test_pickled_reports_and_a_pickled_layer(release):
    fitted, report, omma = (
        pickle.loads((release / "results" / f"{name}.pickle").read_bytes())
        for name in ("fitted", "report", "omma")
    )
    stored = json.loads((release / "results" / "reports.json").read_text())
    for name, found in (("fitted", fitted.report), ("omma", report)):
        assert {"dict": found.to_dict(), "text": str(found)} == stored[name]
    found = omma.report()["recall"]
    assert {key: found[key] for key in report["recall"]} == pytest.approx(report["recall"])


@pytest.mark.parametrize("name", smaller_kinds.RIVALS)
def test_rivals(name, release):
    stored = np.load(release / "rivals" / "expected.npz")
    (layer,) = keras.saving.load_model(release / "rivals" / f"{name}.keras").layers
    np.testing.assert_array_equal(layer.decide(stored["p"]), stored[name])


def test_bare_weights(release):
    stored, model = np.load(release / "weights" / "expected.npz"), smaller_kinds.decider()
    model.build((None, 5))
    model.load_weights(release / "weights" / "decider.weights.h5")
    network, calibration, omma = model.layers
    np.testing.assert_allclose(
        calibration(network(stored["x"])), stored["probabilities"], atol=1e-6
    )
    reopening.assert_same_counts(omma.get_state(), stored["state"])


def test_a_calibration_that_was_stored_before_it_was_adapted(release):
    stored = np.load(release / "weights" / "expected.npz")
    model = keras.saving.load_model(release / "weights" / "not_adapted.keras")
    np.testing.assert_allclose(model(stored["x"]), stored["not_adapted"], atol=1e-6)


def test_exports_without_a_state_of_their_own(release):
    folder = release / "stateless_exports"
    stored = np.load(folder / "expected.npz")
    network, external = (tf.saved_model.load(str(folder / one)) for one in ("network", "external"))
    features = tf.constant(stored["x"])
    found = network.signatures["serving_default"](features=features)
    np.testing.assert_allclose(found["probabilities"], stored["probabilities"], atol=1e-6)
    found = external.signatures["decide"](features=features, state=tf.constant(stored["state"]))
    np.testing.assert_array_equal(found["decisions"], stored["decisions"])
    np.testing.assert_allclose(found["state"], stored["next_state"], atol=1e-4)


def test_a_servers_snapshot(release):
    state, is_own = read_snapshot(release / "snapshot" / "snapshot.npy", Export(release / "export"))
    np.testing.assert_array_equal(state, np.load(release / "snapshot" / "expected.npz")["state"])
    assert is_own
