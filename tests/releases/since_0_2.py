"""The parts of `make` for the formats that release 0.2.0 added."""

import json
import pickle

import keras
import numpy as np
import pandas as pd

import keras_eum as eum
from keras_eum._tables.layers.bins import Bins, fitted_bins
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import Constrained, Weighted
from tests.releases import reopening
from tests.support import network, stream, table

FLOOR = Constrained("precision", at_least={"recall": 0.7})
MONEY = Constrained(Weighted("recall", by="amount"), at_most={"positive_rate": 0.2})
MONEY_OPTIONS = {"recent_rows": 50, "correction_rate": 0.02}
HISTORIES = {
    "recent": ("f1_macro", {"task": "multilabel", "recent_rows": 50}),
    "restarted": (FLOOR, {"half_life": 300}),
    "retrained": ("f1_macro", {"task": "multiclass", "correction_rate": 0.05}),
    "context": (MONEY, MONEY_OPTIONS),
}
CALLS = ("predict", "predict_proba")
SMALL = {"folds": 2, "max_epochs": 2}


def amounts(rows):
    return np.random.default_rng(1).lognormal(3, 1, rows).astype("float32")


def context_for(utility, rows):
    return {"amount": amounts(rows)} if utility is MONEY else None


def raw_table(rows=200, seed=0):
    """A column of each kind, with gaps, and a city that only this seed has."""
    x, y = table("binary", rows, seed)
    draws = np.random.default_rng(seed)
    words = np.array(["late", "fee", "refund", "card", "lost", "twice", "thanks", "abroad"])
    columns = {
        "score": np.where(draws.random(rows) < 0.1, np.nan, x[:, 0]),
        "city": draws.choice(["Oslo", "Lima", None, f"Town {seed}"], rows),
        "member": x[:, 1] > 0,
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(draws.integers(0, 700, rows), "D"),
        "note": [" ".join(draws.choice(words, 6)) for _ in range(rows)],
    }
    return pd.DataFrame(columns), y


def later_states(folder):
    for name, (utility, options) in HISTORIES.items():
        p, y = stream(options.get("task", "binary"), 600)
        omma = eum.layers.OMMA(utility, **options)
        omma.replay(p[100:], y[100:], context=context_for(utility, 500))
        if name == "restarted":
            omma.restart_count()
        omma = omma.for_new_model() if name == "retrained" else omma
        stored = reopening.pause_and_resume(omma, p[:100], y[:100], context_for(utility, 100))
        np.savez_compressed(folder / f"{name}.npz", **stored)


def with_context(folder):
    p, y = stream("binary", 600)
    context = context_for(MONEY, 600)
    omma = eum.layers.OMMA(MONEY, **MONEY_OPTIONS)
    omma.replay(p, y, context=context)
    rows = {"probabilities": p[:100], "amount": context["amount"][:100]}
    inputs = {name: keras.Input(part.shape[1:], name=name) for name, part in rows.items()}
    tuned = eum.decisions.tune_thresholds(MONEY, y, p, context=context)
    decisions = {}
    for name, layer in (("tuned", tuned), ("frozen", omma.freeze()), ("omma", omma)):
        model = keras.Model(inputs, layer(inputs))
        model.save(folder / f"{name}.keras")
        decisions[name] = model(rows)
    eum.export_saved_model(model, folder / "export")
    decisions["decided"] = omma.decide(p[:100], context={"amount": rows["amount"]})
    np.savez_compressed(folder / "expected.npz", **rows, **decisions, next_state=omma.get_state())


def fitted_models(folder):
    x, y = table("multiclass", 200)
    bins = fitted_bins({0: x[:, 0]}, 4)

    def binned():
        layer = Bins(count=len(bins[0]))
        layer.set_weights(bins)
        return keras.Sequential([keras.Input((5,)), layer, keras.layers.Dense(4)])

    def two_inputs():
        inputs = {name: keras.Input((5,), name=name) for name in ("left", "right")}
        return keras.Model(inputs, keras.layers.Dense(4)(inputs["left"] - inputs["right"]))

    models = {
        name: eum.fit("f1_macro", build, rows, y, seed=0, verbose=0, **SMALL).model
        for name, build, rows in (
            ("binned", binned, x),
            ("two_inputs", two_inputs, {"left": x, "right": -x}),
        )
    }
    on_logits = eum.decisions.tune_thresholds("f1_macro", y, 30 * x[:, :4], from_logits=True)
    models["on_logits"] = keras.Sequential([keras.Input((4,)), on_logits])
    outputs = {}
    for name, model in models.items():
        model.save(folder / f"{name}.keras")
        outputs[name] = model(inputs_of(name, x))
    np.savez_compressed(folder / "expected.npz", x=x, **outputs)


def inputs_of(name, x):
    return {"binned": x, "two_inputs": {"left": x, "right": -x}, "on_logits": 30 * x[:, :4]}[name]


def loss_options(folder):
    x, y = table("multiclass")
    utility = eum.utilities.get("f1_macro", labels=[1, 2, 3])
    extra = {"extra_loss": "sparse_categorical_crossentropy", "extra_weight": 0.3}
    model, score = network("multiclass"), eum.metrics.UtilityScore(utility)
    model.compile("sgd", loss=eum.losses.UtilityLoss(utility, **extra), weighted_metrics=[score])
    model.fit(x, y, epochs=5, verbose=0)
    model.save(folder / "model.keras")
    (folder / "utilities.pickle").write_bytes(pickle.dumps((utility, MONEY)))
    np.savez_compressed(folder / "expected.npz", x=x, y=y, logs=model.evaluate(x, y, verbose=0))


def raw_estimator(folder):
    options = {"hidden_units": 2, "confidence": 0.8, "random_state": 0, **SMALL}
    estimator = EUMClassifier(FLOOR, **options).fit(*raw_table(400))
    (folder / "estimator.pickle").write_bytes(pickle.dumps(estimator))
    estimator.model_.save(folder / "model.keras")
    eum.export_saved_model(estimator.model_, folder / "export")
    frame = raw_table(50, seed=1)[0].assign(day=lambda rows: rows["day"].dt.strftime("%Y-%m-%d"))
    columns = {name: frame[name].tolist() for name in frame}
    outputs = {call: getattr(estimator, call)(frame).tolist() for call in CALLS}
    expected = {"columns": columns, **outputs, "report": estimator.report_.to_dict()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


PARTS = (later_states, with_context, fitted_models, loss_options, raw_estimator)
