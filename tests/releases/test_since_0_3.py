"""The stored formats that release 0.3.0 added must keep opening, with the same outputs."""

import json
import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import psycopg
import pytest

import keras_eum as eum
from tests.releases.since_0_3 import IDS, STREAMS, beside
from tests.service.cases import Client
from tests.service.conftest import cluster, database, sqlite  # noqa: F401

pytestmark = pytest.mark.slow
RELEASE = Path(__file__).parent / "0.3.0"


@pytest.mark.parametrize("name", STREAMS)
def test_states_of_version_3(name):
    path, (goal, options) = RELEASE / "states_of_version_3" / name, STREAMS[name]
    stored, report = np.load(f"{path}.npz"), json.loads(Path(f"{path}.json").read_text())
    (restored := eum.layers.OMMA(goal, **options)).set_state(stored["state"])
    pending = {"decisions": stored["decided"], "receipt": stored["receipt"]}
    pending |= {"probabilities": stored["p"], "context": beside(name, 1100 + IDS).get("context")}
    for omma in (restored, pickle.loads(Path(f"{path}.pickle").read_bytes())):
        found = omma.report().to_dict(flat=True)
        assert {key: found[key] for key in report} == pytest.approx(report, nan_ok=True)
        for _ in range(2):
            omma.feedback(stored["y"], **pending)
        assert (report["awaiting_labels"], omma.report()["awaiting_labels"]) == (100, 0)


@pytest.mark.parametrize("name", ["omma", "frozen"])
def test_a_rule_behind_ommas_calibration(name):
    stored = np.load(RELEASE / "states_of_version_3" / "rule.npz")
    model = keras.saving.load_model(RELEASE / "states_of_version_3" / f"{name}.keras")
    assert 0 < stored["decisions"].mean() < 1
    np.testing.assert_array_equal(
        model(stored["p"][:, None]).numpy().ravel(), stored["decisions"].ravel()
    )


def test_goals_for_each_example():
    stored = np.load(RELEASE / "masks" / "expected.npz")
    fitted, compiled = (
        keras.saving.load_model(RELEASE / "masks" / f"{name}.keras")
        for name in ("fitted", "compiled")
    )
    assert 0 < stored["decisions"].mean() < 1
    np.testing.assert_array_equal(fitted(stored["x"]), stored["decisions"])
    logs = compiled.evaluate(stored["x"], stored["y"], verbose=0)
    np.testing.assert_allclose(logs, stored["logs"], rtol=1e-4)


def test_networks_that_share_a_backbone():
    stored = np.load(RELEASE / "shared_backbone" / "expected.npz")
    fitted = pickle.loads((RELEASE / "shared_backbone" / "fitted.pickle").read_bytes())
    assert "Variants" in fitted.model.to_json()
    np.testing.assert_array_equal(fitted.model(stored["x"]), stored["decisions"])
    np.testing.assert_array_equal(fitted.online()(stored["x"]), stored["online"])


def test_an_estimator_with_trees_zones_and_amounts(sqlite):  # noqa: F811
    folder = RELEASE / "blended_estimator"
    stored = json.loads((folder / "expected.json").read_text())
    estimator = pickle.loads((folder / "estimator.pickle").read_bytes())
    frame, p = pd.DataFrame(stored["columns"]), np.array(stored["predict_proba"])
    np.testing.assert_allclose(estimator.predict_proba(frame), p, atol=1e-5)
    assert estimator.predict(frame).tolist() == stored["predict"]
    assert estimator.for_new_goal("f1").predict(frame).tolist() == stored["for_f1"]
    flags = keras.saving.load_model(folder / "model.keras").predict(frame)
    assert np.where(flags[:, 0], "fraud", "ok").tolist() == stored["predict"]
    client = Client(folder / "export", sqlite)
    answer = client.decide(IDS[:50], **stored["columns"])
    np.testing.assert_allclose(answer["probabilities"], p[:, :1], atol=1e-5)
    assert client.feedback([0, 1], ["fraud", "ok"])["new"] == 2


def test_a_ledger_goes_on(database):  # noqa: F811
    folder, (kind, path) = RELEASE / "ledgers", database.split("://")
    if kind == "sqlite":
        shutil.copy(folder / "ledger.sqlite", path[1:])
    else:
        with psycopg.connect(database) as connection:
            connection.execute((folder / "ledger.sql").read_text())
    client = Client(folder / "export", database)
    stored = json.loads((folder / f"{kind}.json").read_text())
    assert {path: client.get(path) for path in stored} == stored
    assert client.decide([99, 100])["decisions"][0] == stored["/decisions/99"]["decision"]
    assert client.feedback(IDS) == {"new": 40, "corrected": 1, "repeated": 59}
