"""What the loss and the samplers cost, as ratios within one process."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import make_classification

import keras_eum as eum
from benchmarks import datasets, timing, training
from benchmarks.harness import Benchmark, Record, seeds, table
from keras_eum._fit.networks import layers_in
from keras_eum.sklearn import EUMClassifier

Lines = list[list[str]]


def step(quick: bool) -> Lines:
    lines = []
    for positive, utility in ((4, "f1"), (None, "f1_macro")):
        data = datasets.split("covtype", 0, positive, quick=True)
        x, y = data.train
        batches = eum.data.stratified_batches(x, y, batch_size=256, seed=0).cache().repeat()
        usual = (
            keras.losses.BinaryCrossentropy
            if positive
            else keras.losses.SparseCategoricalCrossentropy
        )
        rivals = {}
        for name, loss in (("usual", usual), ("ours", partial(eum.losses.UtilityLoss, utility))):
            model = training.network(x.shape[1], data.columns)
            model.compile(
                "adamw", loss=loss(from_logits=True), jit_compile=True, steps_per_execution=100
            )
            model.make_train_function()
            rivals[name] = partial(model.train_function, iter(batches))
        took = timing.seconds(rivals, 3 if quick else 60)
        lines.append(
            [
                f"A training step for `{utility}`, over cross-entropy's",
                f"{took['ours'] / took['usual']:.2f}",
            ]
        )
    return lines


def drain(batches: Any) -> None:
    batches.reduce(0, lambda count, _: count + 1)


def sampler(quick: bool) -> Lines:
    x, y = datasets.split("covtype", 0, 4, quick=quick).train
    ours = eum.data.stratified_batches(x, y, batch_size=256, seed=0)
    classes = [tf.data.Dataset.from_tensor_slices((x[y == j], y[y == j])) for j in (0, 1)]
    usual = tf.data.Dataset.sample_from_datasets([one.shuffle(10_000).repeat() for one in classes])
    took = timing.seconds(
        {"ours": partial(drain, ours), "usual": partial(drain, usual.batch(256).take(200))}
    )
    rate, rival = 256 * len(ours) / took["ours"], 256 * 200 / took["usual"]
    return [
        [
            "The sampler's speed, over `sample_from_datasets`",
            f"{rate / rival:.0f} ({rate:,.0f} rows a second)",
        ]
    ]


def sampler_memory(quick: bool) -> Lines:
    rng = np.random.default_rng(0)
    x = rng.random((20_000 if quick else 500_000, 400), "float32")
    y = rng.random(len(x)) < 0.02
    drain(eum.data.stratified_batches(x[:1000], y[:1000], batch_size=256))
    before = timing.memory()
    peak = timing.peak_memory(lambda: drain(eum.data.stratified_batches(x, y, batch_size=256)))
    return [
        ["The sampler's peak memory, in copies of the data", f"{(peak - before) / x.nbytes:.2f}"]
    ]


def classes_memory(quick: bool) -> Lines:
    def one_step(classes: int) -> None:
        logits, y = tf.random.normal((256, classes)), np.arange(256) % classes
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = eum.losses.UtilityLoss("f1_macro", from_logits=True)(y, logits)
        tape.gradient(value, logits)
        eum.metrics.UtilityScore("f1_macro", from_logits=True)(y, logits)

    one_step(10)
    before, sizes = timing.memory(), (1000, 10_000, 20_000)
    peaks = [timing.peak_memory(partial(one_step, classes)) - before for classes in sizes]
    shown = ", ".join(f"{peak / 1e6:.0f} MB" for peak in peaks)
    return [
        ["Eager loss, gradient and metric on 256 rows of 1,000, 10,000 and 20,000 classes", shown]
    ]


def in_a_new_process(call: str) -> Any:
    code = f"import json, {__name__} as module; print(json.dumps(module.{call}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def all_reduce(quick: bool) -> Lines:
    return in_a_new_process("bytes_sent()")  # devices can only be made before TensorFlow starts


def bytes_sent() -> Lines:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    sent = []

    class Counting(tf.distribute.ReductionToOneDevice):
        def batch_reduce_implementation(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
            sent.extend(value.values[0].numpy().nbytes for value, _ in pairs)
            return super().batch_reduce_implementation(reduce_op, pairs, options)

    strategy, lines = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], Counting()), []
    for classes in (10, 1000):
        totals = []
        for rows in (32, 4096):
            sent.clear()
            strategy.run(
                eum.losses.UtilityLoss("f1_macro", from_logits=True),
                (tf.zeros(rows), tf.zeros((rows, classes))),
            )
            totals.append(f"{sum(sent):,}")
        lines.append(
            [
                f"Bytes all-reduced by the loss, {classes:,} classes, 32 and 4,096 rows",
                " and ".join(totals),
            ]
        )
    return lines


def streaming(quick: bool) -> Lines:
    def from_records(folder: Path, rows: int) -> Any:
        for shard in range(4):
            with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
                for row in range(rows // 4):
                    writer.write(np.full(width, row % 20 == 0, "float32").tobytes())

        def parse(records: Any) -> Any:
            x = tf.reshape(tf.io.decode_raw(records, tf.float32), [-1, width])
            return x, x[:, 0]

        files = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord"))))
        return eum.data.stratified_stream(
            files.batch(256).map(parse).unbatch(), batch_size=256, buffer_size=1000
        )

    def from_memory_map(folder: Path, rows: int) -> Any:
        x = np.memmap(folder / f"{rows}.bin", "float32", "w+", shape=(rows, width))
        return eum.data.stratified_batches(x, np.arange(rows) % 20 == 0, batch_size=256)

    lines, width, rows = [], 1000, 1000 if quick else 25_000
    for name, make in (("TFRecords", from_records), ("a memory map", from_memory_map)):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (
                timing.peak_memory(lambda n=n, make=make: drain(make(Path(folder), n)))
                for n in (rows, 10 * rows)
            )
        lines.append(
            [
                f"Peak memory on {name}, {10 * rows * width * 4 / 1e9:g} GB over a tenth of it",
                f"{large / small:.2f}",
            ]
        )
    return lines


def peak_of_a_fit(rows: int) -> int:
    def picture(number: Any) -> Any:
        label = number % 10 == 0
        return tf.random.stateless_normal(
            (64, 64, 3), [0, number], tf.cast(label, "float32")
        ), label

    def network() -> keras.Model:
        layers = keras.layers.Conv2D(4, 4, 4), keras.layers.GlobalAveragePooling2D()
        return keras.Sequential([keras.Input((64, 64, 3)), *layers, keras.layers.Dense(1)])

    pictures = tf.data.Dataset.range(rows).shuffle(rows).map(picture).batch(32)
    options: dict[str, Any] = {"folds": 1, "max_epochs": 2, "seed": 0, "verbose": 0}
    return timing.peak_memory(lambda: eum.fit("f1", network, pictures, **options))


def pipeline_memory(quick: bool) -> Lines:
    rows = 100 if quick else 4000
    small, large = (in_a_new_process(f"peak_of_a_fit({n})") for n in (rows, 10 * rows))
    size = f"{10 * rows * 64 * 64 * 3 * 4 / 1e9:.1f} GB"
    return [
        [f"`fit`'s peak memory on a pipeline, {size} over a tenth of it", f"{large / small:.2f}"]
    ]


TIMED_FIT = """
import time
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score
from keras_eum.sklearn import EUMClassifier

x, y = make_classification(3 * {rows}, 100, n_informative=20, weights=[0.9], random_state=0)
started = time.perf_counter()
fitted = EUMClassifier("f1", random_state={seed}, **{options}).fit(x[:{rows}], y[:{rows}])
print(time.perf_counter() - started, f1_score(y[{rows}:], fitted.predict(x[{rows}:])))
"""
RELEASE = "5600fb7"  # 0.2.0


def fit_in(folder: Path | str, **settings: Any) -> list[float]:
    """Seconds and test F1, in a new process, of the package in that folder."""
    command = [sys.executable, "-c", TIMED_FIT.format(**settings)]
    return list(map(float, subprocess.check_output(command, cwd=folder).split()))


def default_fit(quick: bool) -> Lines:
    rows, options = (300, {"max_epochs": 1, "folds": 2}) if quick else (10_000, {})
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as old:
        if not quick:  # which has to run without the history
            files = subprocess.check_output(["git", "archive", RELEASE, "keras_eum"], cwd=root)
            subprocess.run(["tar", "-x"], input=files, cwd=old, check=True)
        runs = [
            [fit_in(one, rows=rows, seed=seed, options=options) for one in (root, old)[: 2 - quick]]
            for seed in seeds(5, quick)
        ]
    (seconds, f1), (before, f1_before) = np.mean(runs, axis=0)[[0, -1]]
    x, y = make_classification(rows, 100, n_informative=20, weights=[0.9], random_state=0)
    classifier = EUMClassifier("f1", random_state=0, **options).fit(x, y)
    network = classifier.model_.layers[0]
    members = [one for one in layers_in(network) if one.name.startswith("member_")]
    features, whole = tf.constant(x, tf.float32), tf.function(classifier.model_)
    alone = [tf.function(member) for member in members]
    took = timing.seconds(
        {"whole": lambda: whole(features), "members": lambda: [one(features) for one in alone]}, 15
    )
    return [
        [
            f"`EUMClassifier().fit` on {rows:,} rows of 100 columns, over release 0.2.0's",
            f"{seconds / before:.2f} ({seconds:.1f} s; F1 {f1:.3f} against {f1_before:.3f})",
        ],
        ["Its `model_`, over its networks alone", f"{took['whole'] / took['members']:.2f}"],
    ]


PARTS = {
    part.__name__: part
    for part in (
        step,
        sampler,
        sampler_memory,
        classes_memory,
        all_reduce,
        streaming,
        pipeline_memory,
        default_fit,
    )
}


def report(records: list[Record], images: Path) -> str:
    return table(["Measure", "Result"], [line for record in records for line in record["lines"]])


BENCHMARK = Benchmark(
    lambda quick: [{"part": part} for part in PARTS],
    lambda part, quick: {"lines": PARTS[part](quick)},
    report,
    timed=True,
)
