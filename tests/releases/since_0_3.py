"""The parts of `make` for the formats that release 0.3.0 added."""

import json
import pickle
import subprocess

import keras
import numpy as np
import pandas as pd
from scipy import special

import keras_eum as eum
from benchmarks import postgres
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import PerExample
from tests.online.cases import scores_and_labels
from tests.releases.since_0_2 import FLOOR, MONEY, amounts, raw_table
from tests.service.cases import Client, capped
from tests.support import table

STREAMS = {
    "calibrated": (FLOOR, {"recent_rows": 100}),
    "budget": ("recall", {"flags_per_period": 5}),
    "money": (MONEY, {"half_life": 500}),
}
QUICK = {"folds": 2, "max_epochs": 2, "learning_rate": 0.1, "seed": 0, "verbose": 0}
IDS = np.arange(100)


def beside(name, rows):
    """What a stream's rows come with."""
    own = {"budget": {"period": rows // 40}, "money": {"context": {"amount": amounts(1200)[rows]}}}
    return own.get(name, {})


def states_of_version_3(folder):
    p, y = scores_and_labels(1200)
    p, first, later = special.expit(special.logit(p) + 2), np.arange(1100), np.arange(1100, 1200)
    for name, (goal, options) in STREAMS.items():
        omma = eum.layers.OMMA(goal, **options)
        omma.replay(p[first], y[first], **beside(name, first))
        decided, receipt = omma.decide(p[later], return_receipt=True, **beside(name, later))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(omma))
        stored = {"p": p[later], "y": y[later], "decided": decided, "receipt": receipt}
        np.savez_compressed(folder / f"{name}.npz", state=omma.get_state(), **stored)
        if name == "calibrated":
            for kind, layer in (("omma", omma), ("frozen", omma.freeze())):
                keras.Sequential([keras.Input((1,)), layer]).save(folder / f"{kind}.keras")
            np.savez_compressed(folder / "rule.npz", p=p, decisions=omma(p))
        (folder / f"{name}.json").write_text(json.dumps(omma.report().to_dict(flat=True)) + "\n")


def masks(folder):
    rng = np.random.default_rng(0)
    y = rng.random((60, 6, 6)) < 0.3 * (np.arange(60) % 3 > 0)[:, None, None]
    x, dice = (3 * y + rng.normal(size=y.shape))[..., None].astype("f"), PerExample("dice", empty=1)

    def build():
        return keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(1, 1)])

    fitted, trained = eum.fit(dice, build, x, y, **QUICK), build()
    fitted.model.save(folder / "fitted.keras")
    loss = eum.losses.UtilityLoss(dice, from_logits=True, label_smoothing=0.1)
    trained.compile("sgd", loss, metrics=[eum.metrics.UtilityScore(dice, from_logits=True)])
    trained.save(folder / "compiled.keras")
    logs = trained.evaluate(x, y, verbose=0)
    np.savez_compressed(folder / "expected.npz", x=x, y=y, logs=logs, decisions=fitted.model(x))


def shared_backbone(folder):
    x, y = table("multiclass", 200)
    kernel = np.random.default_rng(0).normal(size=(5, 64))

    def build():
        layers = keras.layers.Dense(64, use_bias=False, trainable=False), keras.layers.Dense(4)
        built = keras.Sequential([keras.Input((5,)), *layers])
        layers[0].set_weights([kernel])
        return built

    fitted = eum.fit("f1_macro", build, x, y, **QUICK)
    (folder / "fitted.pickle").write_bytes(pickle.dumps(fitted))
    outputs = {"decisions": fitted.model(x), "online": fitted.online()(x)}
    np.savez_compressed(folder / "expected.npz", x=x, **outputs)


def blended_estimator(folder):
    def payments(rows, seed):
        frame, y = raw_table(rows, seed)
        day = frame["day"].dt.tz_localize("Europe/Paris").map(pd.Timestamp.isoformat)
        return frame.assign(day=day, amount=amounts(rows)), np.where(y, "fraud", "ok")

    options = {"hidden_units": 2, "folds": 2, "max_epochs": 2, "random_state": 0}
    estimator = EUMClassifier(MONEY, pos_label="fraud", confidence=0.8, **options)
    estimator.fit(*payments(600, 0))
    (folder / "estimator.pickle").write_bytes(pickle.dumps(estimator))
    estimator.model_.save(folder / "model.keras")
    eum.export_saved_model(estimator.online(), folder / "export")
    frame = payments(50, 1)[0]
    outputs = {
        "columns": frame.replace({np.nan: None}).to_dict("list"),
        "predict": estimator.predict(frame).tolist(),
        "predict_proba": estimator.predict_proba(frame).tolist(),
        "for_f1": estimator.for_new_goal("f1").predict(frame).tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(outputs) + "\n")


def ledgers(folder):
    """With labels, a correction, and rows that await theirs."""
    eum.export_saved_model(capped(), folder / "export")
    with postgres.cluster() as cluster:
        url = cluster.new_database("ledger")
        for name, database in (
            ("sqlite", f"sqlite:///{folder}/ledger.sqlite"),
            ("postgresql", url),
        ):
            client = Client(folder / "export", database)
            client.decide(IDS)
            client.feedback(IDS[:60])
            client.feedback([0], [1 - client.get("/decisions/0")["label"]])
            seen = {path: client.get(path) for path in ("/report", "/decisions/0", "/decisions/99")}
            (folder / f"{name}.json").write_text(json.dumps(seen) + "\n")
            client.ledger.close()
        dump = subprocess.check_output(["pg_dump", "--inserts", "-O", url])
    # Lines with a backslash are for `psql` alone.
    lines = [line for line in dump.decode().splitlines() if line and line[:1] not in "\\-"]
    (folder / "ledger.sql").write_text("\n".join(lines) + "\n")


PARTS = (states_of_version_3, masks, shared_backbone, blended_estimator, ledgers)
