"""Exact macro-F1 OMMA against loops written for that one metric, and on candidates."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numba
import numpy as np
import tensorflow as tf
from scipy import special

import keras_eum as eum
from benchmarks import timing
from benchmarks.harness import Benchmark, Record, table, values

# Decisions stay under 32 MB, beyond which page faults would slow the numba loop.
ROWS = {1: 400_000, 14: 50_000, 195: 24_154, 2456: 2000}
AMAZONCAT_ROWS, AMAZONCAT_LABELS, CANDIDATES, REQUEST = 306_784, 13_330, 100, 4096


@numba.njit
def numba_loop(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    tp, errors = np.full(p.shape[1], 0.3), np.full(p.shape[1], 0.6)
    decisions = np.zeros(p.shape, np.float32)
    for i in range(p.shape[0]):
        for j in range(p.shape[1]):
            d = 1.0 if p[i, j] * (2 * tp[j] + errors[j]) >= tp[j] else 0.0
            tp[j] += d * y[i, j]
            errors[j] += abs(d - y[i, j])
            decisions[i, j] = d
    return decisions


def f1(tp: Any, fp: Any, fn: Any, tn: Any) -> Any:
    return 2 * tp / (2 * tp + fp + fn)


def g_mean(tp: Any, fp: Any, fn: Any, tn: Any) -> Any:
    return tf.sqrt(tp / (tp + fn) * tn / (tn + fp))


@tf.function
def graph_loop(probabilities: Any, formula: Any = f1) -> Any:
    """The plain way: one row at a time, with the gradient from a tape."""

    def decide(carried: Any, p: Any) -> Any:
        counts = carried[0]
        with tf.GradientTape() as tape:
            tape.watch(counts)
            tp, fp, fn, tn = counts
            utility = tf.reduce_mean(formula(tp, fp, fn, tn))
        g_tp, g_fp, g_fn, g_tn = tape.gradient(utility, counts, unconnected_gradients="zero")
        d = tf.cast((g_tp - g_fp - g_fn + g_tn) * p + g_fp - g_tn >= 0, tf.float64)
        return (tp + p * d, fp + (1 - p) * d, fn + p * (1 - d), tn + (1 - p) * (1 - d)), d

    p = tf.cast(probabilities, tf.float64)
    return tf.scan(decide, p, ((tf.zeros_like(p[0]) + 0.3,) * 4, p[0]))[1]


def loaded(model: keras.Layer) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        eum.export_saved_model(model, folder)
        return tf.saved_model.load(folder)


def exported(omma: eum.layers.OMMA, request: Any) -> Callable[[], Any]:
    served = loaded(omma)

    def serve() -> Any:
        served.signatures["reset"](request=0)
        return served.signatures["decide"](probabilities=request)["decisions"]

    return serve


def tied(quick: bool) -> Record:
    request = tf.fill([1000 if quick else 10_000, 1], 0.1)
    serve = exported(eum.layers.OMMA("g_mean", num_labels=1), request)
    took = timing.seconds({"served": serve, "graph": lambda: graph_loop(request, g_mean)}, 15)
    return {
        "tied": [f"{len(request) / took['served']:,.0f}", f"{took['graph'] / took['served']:.2f}"]
    }


def one_row(quick: bool) -> Record:
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    network = keras.Sequential(
        [keras.Input((54,), name="features"), *hidden, keras.layers.Dense(1, "sigmoid")]
    )
    omma, x, p = eum.layers.OMMA("f1", num_labels=1), tf.ones((1, 54)), tf.constant([[0.3]])
    with tempfile.TemporaryDirectory() as folder:
        network.export(folder, verbose=False)
        bare = tf.saved_model.load(folder)
    whole = loaded(keras.Sequential([keras.Input((54,), name="features"), network, omma]))
    took = timing.seconds(
        {
            "bare": lambda: bare.signatures["serving_default"](features=x),
            "export": lambda: whole.signatures["decide"](features=x),
            "decide": lambda: omma.decide(p),
            "call": lambda: omma(p),
        },
        100 if quick else 2000,
    )
    ratios = [f"{took[name] / took['bare']:.2f}" for name in ("export", "decide", "call")]
    return {"one_row": [f"{1000 * took['bare']:.2f}", *ratios]}


def dense(labels: int, quick: bool) -> Record:
    rng, rows = np.random.default_rng(0), ROWS[labels] // (20 if quick else 1)
    p = special.expit(rng.normal(-3, 2, (rows, labels))).astype("float32")
    y = (rng.random(p.shape) < p).astype("float32")
    omma = eum.layers.OMMA("f1_macro", task="multilabel", num_labels=labels, calibrate=False)
    p_tensor, y_tensor, few = tf.constant(p), tf.constant(y), min(rows, 20_000)
    request = p_tensor[:few]
    serve = exported(omma, request)

    calibrating = eum.layers.OMMA("f1_macro", task="multilabel", num_labels=labels)

    def replay(omma: eum.layers.OMMA = omma) -> Any:
        omma.reset_state()
        return omma.replay(p_tensor, y_tensor)

    np.testing.assert_array_equal(replay(), numba_loop(p, y))
    np.testing.assert_array_equal(serve(), graph_loop(request))
    took = timing.seconds(
        {
            "xla": replay,
            "default": lambda: replay(calibrating),
            "numba": lambda: numba_loop(p, y),
            "served": serve,
            "graph": lambda: graph_loop(request),
        },
        7,
    )
    speeds = f"{rows / took['xla']:,.0f}", f"{took['numba'] / took['xla']:.2f}"
    return {
        "dense": [
            f"{labels:,}",
            *speeds,
            f"{took['default'] / took['xla']:.2f}",
            f"{few / took['served']:,.0f}",
            f"{took['graph'] / took['served']:.1f}",
        ]
    }


def candidates(quick: bool) -> Record:
    rng, rows = np.random.default_rng(0), AMAZONCAT_ROWS // (30 if quick else 1)
    omma = eum.layers.OMMA("f1_macro", task="multilabel", num_labels=AMAZONCAT_LABELS, top_k=3)
    stride = AMAZONCAT_LABELS // CANDIDATES

    def request(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices = (
            np.arange(CANDIDATES) * stride + rng.integers(stride, size=(size, CANDIDATES))
        ).astype("int32")
        p = special.expit(rng.normal(-4, 2, indices.shape)).astype("float32")
        return p, -np.sort(-np.where(rng.random(p.shape) < p, indices, -1))[:, :20], indices

    def stream(length: int) -> None:
        for start in range(0, length, REQUEST):
            p, labels, indices = request(min(REQUEST, length - start))
            omma.replay(p, labels, indices=indices)

    stream(REQUEST)
    tenth, whole = (timing.peak_memory(lambda n=n: stream(n)) for n in (rows // 10, rows))
    p, labels, indices = request(REQUEST)
    wide = np.zeros((2, REQUEST, AMAZONCAT_LABELS + 1), "float32")
    np.put_along_axis(wide[0], indices, p, 1)
    np.put_along_axis(wide[1], labels, 1, 1)
    wide_p, wide_y = tf.constant(wide[0, :, :-1]), tf.constant(wide[1, :, :-1])
    took = timing.seconds(
        {
            "sparse": lambda: omma.replay(p, labels, indices=indices),
            "dense": lambda: omma.replay(wide_p, wide_y),
        },
        3,
    )
    return {
        "candidates": [
            f"{REQUEST / took['sparse']:,.0f}",
            f"{took['dense'] / took['sparse']:.1f}",
            f"{whole / tenth:.2f}",
        ]
    }


def report(records: list[Record], images: Path) -> str:
    header = [
        "Labels",
        "`replay`, rows a second",
        "÷ numba's",
        "Time with `calibrate=True` ÷ without",
        "Export without XLA, rows a second",
        "÷ a plain graph loop's",
    ]
    sparse = [
        "Candidates, rows a second",
        "÷ the dense path's",
        "Peak memory, whole stream ÷ a tenth",
    ]
    ties = ["A G-mean export on equal probabilities, rows a second", "÷ a plain graph loop's"]
    single = ["One row: Keras's export of the bare network, ms", "÷ that: the export's `decide`"]
    single += ["`omma.decide(p)`", "`omma(p)`"]
    tables = {"dense": header, "one_row": single, "tied": ties, "candidates": sparse}
    return "\n\n".join(table(columns, values(records, key)) for key, columns in tables.items())


OTHERS = {"one_row": one_row, "tied": tied, "candidates": candidates}
BENCHMARK = Benchmark(
    lambda quick: [{"labels": labels} for labels in (*list(ROWS)[: 1 if quick else None], *OTHERS)],
    lambda labels, quick: dense(labels, quick) if labels in ROWS else OTHERS[labels](quick),
    report,
    timed=True,
)
