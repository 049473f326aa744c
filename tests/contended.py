"""Good calls beside refused and cancelled ones. Prints the rows acknowledged, and those counted.

It is a script because the number of inter-op threads is fixed when TensorFlow starts.
"""

import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from tests.support import counts_in, stream

ROWS, CALLS = 50_000, 10
P = stream("binary", ROWS)[0]
ONES = np.ones((5000, 1), "float32")
GOOD = {"labels": ONES, "probabilities": ONES / 2, "decisions": ONES}
BAD_FEEDBACK = [
    {**GOOD, "labels": 2 * ONES},
    {**GOOD, "labels": ONES[:2]},
    {**GOOD, "probabilities": ONES * np.nan},
    {**GOOD, "decisions": ONES / 2},
    {**GOOD, "decisions": ONES[:2]},
]


def beside(good, disturbances, threads=3, calls=CALLS):
    """Calls `good` from several threads, while two others keep calling the disturbances."""
    done = threading.Event()
    for first in (good, *disturbances):  # is slow, and would overlap with little
        first()

    def disturb(order):
        for call in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(order)):
            call()

    with ThreadPoolExecutor(threads + 2) as pool:
        noise = [pool.submit(disturb, order) for order in (disturbances, disturbances[::-1])]
        try:
            list(pool.map(lambda _: [good() for _ in range(calls)], range(threads)))
        finally:
            done.set()
        for one in noise:
            one.result()
    return threads * calls + 1


def refused(error, function, *arguments, **keywords):
    def call():
        with pytest.raises(error):
            function(*arguments, **keywords)

    return call


def counted(state):
    return round(counts_in(state, 1).sum())


def in_the_layer():
    omma = eum.layers.OMMA("f1", num_labels=1)

    def feedback(labels, **rest):
        omma.feedback(labels, **rest)

    bad = [refused(ValueError, feedback, **request) for request in BAD_FEEDBACK]
    bad += [
        refused(ValueError, omma.decide, ONES + 1),
        refused(ValueError, omma.replay, ONES, -ONES),
    ]
    bad += [refused(ValueError, omma.set_state, -omma.get_state())]
    return beside(lambda: omma.decide(P), bad) * ROWS, counted(omma.get_state())


def in_the_export(folder):
    loaded = tf.saved_model.load(folder)

    def call(name, **inputs):
        return loaded.signatures[name](**{key: tf.constant(v) for key, v in inputs.items()})

    requests = [("feedback", request) for request in BAD_FEEDBACK]
    requests += [("decide", {"features": one}) for one in (ONES * np.nan, np.ones((3, 2), "f4"))]
    requests += [("set_state", {"state": -call("get_state", request=0)["state"].numpy()})]
    bad = [refused(tf.errors.InvalidArgumentError, call, name, **one) for name, one in requests]
    calls = beside(lambda: call("decide", features=P), bad)
    return calls * ROWS, counted(call("get_state", request=0)["state"])


def beside_deadlines(folder):
    """A call that timed out may have been counted, so only the good calls are large."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def
        decide, sent, timeouts = signatures["decide"], [], []

        def run(rows, milliseconds=0):
            options = tf.compat.v1.RunOptions(timeout_in_ms=milliseconds)
            feed = {decide.inputs["features"].name: rows}
            session.run(decide.outputs["decisions"].name, feed, options)

        def hurried():
            sent.append(1)
            try:
                run(P[:1], milliseconds=1)
            except tf.errors.DeadlineExceededError:
                timeouts.append(1)

        acknowledged = beside(lambda: run(P), [hurried]) * ROWS + len(sent) - len(timeouts)
        getter = signatures["get_state"]
        state = session.run(getter.outputs["state"].name, {getter.inputs["request"].name: 0})
    return acknowledged, counted(state), len(timeouts)


def export(folder):
    squash = keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")
    layers = [keras.Input((1,), name="features"), squash, eum.layers.OMMA("f1")]
    eum.export_saved_model(keras.Sequential(layers), folder)


if __name__ == "__main__":
    export(folder := sys.argv[1])
    found = [in_the_layer(), in_the_export(folder), beside_deadlines(folder)]
    print(json.dumps(dict(zip(("layer", "export", "deadlines"), found, strict=True))))
