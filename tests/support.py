"""Data, small models and independent oracles that several test files use."""

import os
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy import special

import keras_eum as eum
from keras_eum._base.backend import tf
from keras_eum._online import loading
from keras_eum._online.state import CALIBRATION, LATELY
from keras_eum.data._epochs import untuned

ROOT = Path(__file__).parents[1]
DEVICES = os.environ.get("KERAS_EUM_DEVICES", "CPU")
# A GPU rounds the inputs of each product to TF32's 10 bits.
TOLERANCE = 1e-5 if DEVICES == "CPU" else 5e-3
TASKS = ("binary", "multiclass", "multilabel")
TASK_UTILITIES = [("binary", "f1"), ("multiclass", "f1_macro"), ("multilabel", "f1_macro")]


def missing(reason):
    (pytest.fail if os.environ.get("KERAS_EUM_SKIP_NOTHING") else pytest.skip)(reason)


def turn_off_the_tuner():
    """In every iterator: no option reaches a replica's own, or that of Keras's `fit` on arrays."""
    iterate = tf.data.Dataset.__iter__
    tf.data.Dataset.__iter__ = lambda dataset: iterate(untuned(dataset))


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def stream(task, rows=200, columns=4, seed=0):
    """Calibrated float32 probabilities `(rows, m)`, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    columns = 1 if task == "binary" else columns
    logits = rng.normal(-np.linspace(0.5, 2, columns), 1.5, (rows, columns))
    if task == "multiclass":
        p = special.softmax(logits, axis=1)
        return p.astype("float32"), (rng.random((rows, 1)) > p.cumsum(1)[:, :-1]).sum(1)
    p = special.expit(logits)
    y = (rng.random(p.shape) < p).astype("int64")
    return p.astype("float32"), y[:, 0] if task == "binary" else y


def flags(y, p):
    return np.eye(p.shape[1])[y] if y.ndim == 1 and p.shape[1] > 1 else y.reshape(p.shape)


def score(utility, y, outputs, sample_weight=None, **options):
    metric = eum.metrics.UtilityScore(utility, **options)
    metric.update_state(y, outputs, sample_weight)
    return float(metric.result())


def cells(y, d):
    return np.stack([y * d, (1 - y) * d, y * (1 - d), (1 - y) * (1 - d)]).astype("float64")


def omma_f1_loop(p, targets, top_k=None, decay=1.0):
    """Macro-F1 OMMA from the formula, with a hand-derived gradient."""
    counts, decisions = np.zeros((4, p.shape[1])), np.zeros(p.shape)
    for i, row in enumerate(p.astype("float64")):
        tp, fp, fn, _ = counts + 0.3
        size = 2 * tp + fp + fn
        gains = 2 * (row * size - tp) / size**2
        chosen = gains >= 0 if top_k is None else np.argsort(-gains, kind="stable")[:top_k]
        decisions[i, chosen] = 1
        counts = decay * counts + cells(targets[i], decisions[i])
    return decisions, counts


def counts_in(state, m):
    """The labelled and the pending counts, by the documented layout."""
    return np.asarray(state)[20 : 20 + 8 * m].reshape(2, 4, m)


def parts_of(state):
    return loading.read("state", state)[1]


def assert_same_course(state, other, atol=1e-9):
    """In all that later decisions depend on. How the labels came may differ."""
    tallies = ("announced", "unannounced", "scores", *LATELY, "answered", "merges", "sharers")
    own, theirs = parts_of(state), parts_of(other)
    for name in set(own._fields) - set(tallies):
        # The calibration works in float32, and so does all that follows from a line.
        limit = 1e-3 if name in CALIBRATION or own.line.any() else atol
        np.testing.assert_allclose(
            getattr(own, name), getattr(theirs, name), 1e-6, limit, err_msg=name
        )


def network(task, features=5, columns=4, normalize=False):
    activation = "softmax" if task == "multiclass" else "sigmoid"
    middle = [keras.layers.BatchNormalization(synchronized=True)] if normalize else []
    return keras.Sequential(
        [
            keras.Input((features,), name="features"),
            keras.layers.Dense(6, activation="tanh"),
            *middle,
            keras.layers.Dense(1 if task == "binary" else columns, activation=activation),
        ]
    )


def table(task, rows=64, seed=0):
    p, y = stream(task, rows, seed=seed)
    noise = np.random.default_rng(seed).normal(size=(rows, 5 - p.shape[1]))
    return np.hstack([special.logit(p), noise]).astype("float32"), y


class Served:
    def __init__(self, model, path, **options):
        eum.export_saved_model(model, path, **options)
        self.loaded = tf.saved_model.load(str(path))

    def __call__(self, name, **inputs):
        signature = self.loaded.signatures[name]
        specs = signature.structured_input_signature[1]
        inputs = {"request": 0, **inputs} if "request" in specs else inputs
        outputs = signature(
            **{key: tf.constant(value, specs[key].dtype) for key, value in inputs.items()}
        )
        return {key: value.numpy() for key, value in outputs.items()}


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def run_python(*arguments, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


COSTS = np.array([[1.0, 0, -1, -1], [-2, 2, 0, -1], [-4, 0, 3, 0], [-9, -1, 0, 5]])


@keras.saving.register_keras_serializable(package="tests")
def money(confusion):
    return keras.ops.sum(confusion.matrix * COSTS)


@keras.saving.register_keras_serializable(package="tests")
def own_f1(c):
    return keras.ops.mean(2 * c.tp / (2 * c.tp + c.fp + c.fn))
