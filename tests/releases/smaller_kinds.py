"""The parts of `make` for results, rivals, bare weights and exports without a state."""

import json
import pickle
from pathlib import Path

import keras
import numpy as np

import keras_eum as eum
from keras_eum.baselines import OFO, Greedy, OnlineFrankWolfe
from keras_eum.utilities import Constrained
from tests.support import network, stream, table

FLOOR = Constrained("precision", at_least={"recall": 0.7})
BOUNDS = Constrained("precision", at_least={"recall": 0.8}, at_most={"positive_rate": 0.7})
RIVALS = {"ofo": OFO, "greedy": Greedy, "frank_wolfe": OnlineFrankWolfe}
FIRST_RELEASE = Path(__file__).parent / "0.1.0"


def decider():
    return keras.Sequential([network("binary"), eum.layers.Calibration(), eum.layers.OMMA(FLOOR)])


def results(folder):
    x, y = table("binary", 400)
    options = {"folds": 2, "max_epochs": 2, "learning_rate": 0.03, "seed": 0, "verbose": 0}
    fitted = eum.fit(FLOOR, lambda: network("binary"), x, y, confidence=0.8, **options)
    (folder / "fitted.pickle").write_bytes(pickle.dumps(fitted))
    arrays = {name: getattr(fitted, name) for name in ("probabilities", "labels", "rows", "scores")}
    np.savez_compressed(folder / "expected.npz", x=x, decisions=fitted.model(x), **arrays)
    omma = eum.layers.OMMA(FLOOR, recent_rows=50)
    omma.replay(fitted.probabilities, fitted.labels)
    (folder / "report.pickle").write_bytes(pickle.dumps(omma.report()))
    (folder / "omma.pickle").write_bytes(pickle.dumps(omma))
    shown = {"fitted": fitted.report, "omma": omma.report()}
    reports = {name: {"dict": one.to_dict(), "text": str(one)} for name, one in shown.items()}
    (folder / "reports.json").write_text(json.dumps(reports) + "\n")


def rivals(folder):
    p, y = stream("binary", 150)
    expected = {"p": p[100:]}
    for name, kind in RIVALS.items():
        layer = kind("f1")
        layer.replay(p[:100], y[:100])
        keras.Sequential([keras.Input((1,)), layer]).save(folder / f"{name}.keras")
        expected[name] = layer.decide(p[100:])
    np.savez_compressed(folder / "expected.npz", **expected)


def weights(folder):
    x, y = table("binary", 300)
    model = decider()
    model.build((None, 5))
    trained, calibration, omma = model.layers
    keras.Sequential([trained, calibration]).save(folder / "not_adapted.keras")
    plain = calibration(trained(x))
    calibration.adapt(x[:, :1] > 0, y)
    omma.replay(calibration(trained(x)), y)
    model.save_weights(folder / "decider.weights.h5")
    outputs = {"probabilities": calibration(trained(x)), "state": omma.get_state()}
    np.savez_compressed(folder / "expected.npz", x=x, not_adapted=plain, **outputs)


def stateless_exports(folder):
    x, y = table("binary", 100)
    trained, omma = network("binary"), eum.layers.OMMA("f1")
    omma.replay(trained(x), y)
    eum.export_saved_model(keras.Sequential([trained, omma]), folder / "external", state="external")
    eum.export_saved_model(trained, folder / "network")
    state, decisions = omma.get_state(), omma.decide(trained(x))
    outputs = {"probabilities": trained(x), "decisions": decisions, "next_state": omma.get_state()}
    np.savez_compressed(folder / "expected.npz", x=x, state=state, **outputs)


def steered(folder):
    """How the release goes on from a bounded state of release 0.1.0, which did not steer."""
    stored, omma = np.load(FIRST_RELEASE / "states" / "bounds.npz"), eum.layers.OMMA(BOUNDS)
    omma.set_state(stored["state"])
    pending = {"decisions": stored["decided"], "receipt": stored["receipt"]}
    omma.feedback(stored["y"], probabilities=stored["p"], **pending)
    np.savez_compressed(folder / "expected.npz", decisions=omma.decide(stored["p"]))


PARTS = (results, rivals, weights, stateless_exports, steered)
