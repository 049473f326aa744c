"""Writes one of each stored format, with its outputs, into a new folder."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier
from tests.support import network, table

GOAL = eum.utilities.Constrained(
    eum.utilities.FBeta(2, "macro"), at_most={"positive_rate_micro": 0.4}
)
OPTIONS = {"task": "multilabel", "half_life": 100, "correction_rate": 0.02}


def main(folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    x, y = table("multilabel")
    trained = eum.EUMModel(network("multilabel"), weight_decay=0.01, count_momentum=0.9)
    metric = eum.metrics.UtilityScore("f1_macro", task="multilabel")
    trained.compile("adam", loss=eum.losses.UtilityLoss(GOAL, task="multilabel"), metrics=[metric])
    trained.fit(x, y, epochs=20, verbose=0)
    trained.save(folder / "trained.keras")

    calibration, omma = eum.layers.Calibration(task="multilabel"), eum.layers.OMMA(GOAL, **OPTIONS)
    calibration.adapt(trained(x), y)
    p = calibration(trained(x))
    omma.replay(p, y)
    omma.decide(p[:9])
    decider = keras.Sequential(
        [keras.Input((5,), name="features"), trained.network, calibration, omma]
    )
    decider.save(folder / "decider.keras")
    eum.export_saved_model(decider, folder / "export")
    np.save(folder / "state.npy", omma.get_state())

    estimator = EUMClassifier("f1_macro", hidden_units=4, max_epochs=2, random_state=0).fit(x, y)
    (folder / "estimator.pickle").write_bytes(pickle.dumps(estimator))
    np.savez(
        folder / "expected.npz",
        x=x,
        y=y,
        logs=trained.evaluate(x, y, verbose=0),
        probabilities=p,
        decisions=omma.decide(p),
        next_state=omma.get_state(),
        predict=estimator.predict(x),
        predict_proba=estimator.predict_proba(x),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
