"""Writes stored formats with their outputs: `python -m tests.releases.make FOLDER [PART ...]`."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier, make_scorer
from keras_eum.utilities._lookup import NAMED
from tests.releases import reopening, since_0_2, since_0_3, smaller_kinds
from tests.support import money, network, own_f1, stream, table

GOAL = eum.utilities.Constrained(
    eum.utilities.FBeta(2, "macro"), at_most={"positive_rate_micro": 0.4}
)
OPTIONS = {"task": "multilabel", "half_life": 100, "correction_rate": 0.02}
BOUNDS = eum.utilities.Constrained(
    "precision", at_least={"recall": 0.8}, at_most={"positive_rate": 0.7}
)
STREAMS = {
    "drift": ("g_mean", {"task": "multiclass", "half_life": 40, "correction_rate": 0.05}),
    "bounds": (BOUNDS, {"task": "binary"}),
    "matrix": ("quadratic_kappa", {"task": "multiclass"}),
}
CONFUSION = {"tp": [0.2], "fp": [0.1], "fn": [0.15], "tn": [0.55], "task": "binary"}
SMALL = {"hidden_units": 2, "max_epochs": 2, "random_state": 0}


def pipeline(folder):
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


def estimators(folder):
    for name, task, utility in (
        ("constrained", "binary", BOUNDS),
        ("object", "multiclass", eum.utilities.FBeta(0.5, "macro")),
    ):
        x, y = table(task, 120)
        y = np.array(["fraud", "ok", "review", "spam"])[1 - y if task == "binary" else y]
        positive = {"pos_label": "fraud"} if task == "binary" else {}
        estimator = EUMClassifier(utility, **positive, **SMALL).fit(x, y)
        scorer = make_scorer(utility, **positive)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((estimator, scorer)))
        outputs = {call: getattr(estimator, call)(x) for call in ("predict", "predict_proba")}
        np.savez_compressed(
            folder / f"{name}.npz", x=x, y=y, score=estimator.score(x, y), **outputs
        )


def utilities(folder):
    confusion = eum.utilities.Confusion(**CONFUSION)
    every = [*NAMED.values(), eum.utilities.get(own_f1), BOUNDS]
    pairs = [(utility, float(utility(confusion))) for utility in every]
    (folder / "utilities.pickle").write_bytes(pickle.dumps(pairs))


def layers(folder):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 4, 300)
    flat = (np.array([0.4, 0.3, 0.2, 0.1]) + rng.uniform(-1e-3, 1e-3, (300, 4))).astype("float32")
    p, labels = stream("multiclass", 300)
    edges, logits = p.round(1), np.where(p < 0.02, -np.inf, 3e3 * np.log(p)).astype("float32")
    omma = eum.layers.OMMA(money, task="multiclass", from_logits=True, correction_rate=0.05)
    omma.replay(np.log(p), labels)
    rounded, scaled = (
        eum.layers.Calibration(),
        eum.layers.Calibration(task="multilabel", from_logits=True),
    )
    rounded.adapt(edges, labels)
    scaled.adapt(logits, np.eye(4)[labels])
    made = {
        "mixture": (eum.decisions.frank_wolfe("h_mean", y, flat), flat),
        "matrix_mixture": (eum.decisions.frank_wolfe(matrix_h_mean, y, flat), flat),
        "frozen": (omma.freeze(), np.log(p)),
        "calibration": (rounded, edges),
        "calibration_of_logits": (scaled, logits),
    }
    expected = {}
    for name, (layer, inputs) in made.items():
        keras.Sequential([keras.Input((4,)), layer]).save(folder / f"{name}.keras")
        expected[name] = np.stack([inputs, layer(inputs)])[:, :100]
    (folder / "mixture.pickle").write_bytes(pickle.dumps(made["mixture"][0]))
    np.savez_compressed(folder / "expected.npz", **expected)


def running_counts(folder):
    x, y = table("multiclass")
    model = eum.EUMModel(network("multiclass"), weight_decay=0.01, count_momentum=0.9)
    model.compile(keras.optimizers.SGD(0.5), loss=eum.losses.UtilityLoss("quadratic_kappa"))
    model.fit(x, y, verbose=0)
    model.save(folder / "model.keras")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    model.train_on_batch(x[:4], y[:4])
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
    np.savez_compressed(folder / "expected.npz", x=x[:4], y=y[:4], next_weights=weights)


def states(folder):
    for name, (utility, options) in STREAMS.items():
        p, y = stream(options["task"], 700)
        omma = eum.layers.OMMA(utility, **options)
        omma.replay(p[100:], y[100:])
        stored = reopening.pause_and_resume(omma, p[:100], y[:100])
        np.savez_compressed(folder / f"{name}.npz", **stored)


@keras.saving.register_keras_serializable(package="tests")
def matrix_h_mean(c):
    recalls = keras.ops.diagonal(c.matrix) / keras.ops.sum(c.matrix, axis=1)
    return 1 / keras.ops.mean(1 / (recalls + 1e-6))


PARTS = (pipeline, estimators, utilities, layers, running_counts, states)
PARTS += since_0_2.PARTS + smaller_kinds.PARTS + since_0_3.PARTS


def main(root, names):
    for part in PARTS:
        if part.__name__ in names or not names:
            folder = root if part is pipeline else root / part.__name__
            folder.mkdir()  # refuses to write over a release's files
            keras.utils.set_random_seed(0)
            part(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
