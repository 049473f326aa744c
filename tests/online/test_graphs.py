"""Traces, shared graphs and threads."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics
from tensorflow.python.autograph.impl import conversion

import keras_eum as eum
from keras_eum._online import tracing
from keras_eum.layers import OMMA
from keras_eum.layers._omma import runner_of
from tests.online.cases import SETTINGS
from tests.support import (
    cells,
    counts_in,
    flags,
    omma_f1_loop,
    own_f1,
    run_python,
    stream,
)


@pytest.mark.slow
def test_eight_threads_lose_no_row():
    p, y = stream("binary", 100_000)
    omma = OMMA("f1")
    decisions = np.zeros_like(p)

    def work(own):
        for rows in np.array_split(own, 125):
            decisions[rows] = omma.decide(p[rows])
            with pytest.raises(ValueError, match="nan"):
                omma.decide(p[rows] * np.nan)
            omma.feedback(y[rows], probabilities=p[rows], decisions=decisions[rows])

    threads = [
        threading.Thread(target=work, args=(own,)) for own in np.split(np.arange(100_000), 8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    labelled, pending = counts_in(omma.get_state(), 1)
    np.testing.assert_array_equal(labelled, cells(flags(y, p), decisions).sum(1))
    assert not pending.any()
    assert omma.running_utility() == pytest.approx(metrics.f1_score(y, decisions))


def test_overlapping_calls_forget_as_calls_in_turn_do():
    """What a call adds where the lock let another one in."""
    p, y = stream("binary", 300)
    omma = OMMA("f1", half_life=50)
    omma.replay(p[:100], y[:100])
    before, results = omma.get_state(), []
    for rows in (slice(100, 200), slice(200, 300)):
        omma.set_state(before)
        omma.replay(p[rows], y[rows])
        results.append(omma.get_state())
    store = runner_of(omma).store
    total = results[0] + store.layout.change(before, results[1], lambda: results[0], store.decays)
    tp, fp, fn, tn = counts_in(total, 1)[0, :, 0]
    weights = 0.5 ** (np.arange(300)[::-1] / 50)
    np.testing.assert_allclose([tp + fn, fp + tn], [weights @ y, weights @ (1 - y)])


def test_batch_sizes_cause_no_new_traces():
    traces = []
    omma = OMMA(lambda c: traces.append(1) or own_f1(c))
    for size in (1, 5):  # one row has a graph of its own
        omma.decide(np.full((size, 1), 0.5))
    before = len(traces)
    for size in (0, 1, 77, 9000):
        assert omma.decide(np.full((size, 1), 0.5)).shape == (size, 1)
    assert len(traces) == before > 0


def test_calls_work_inside_a_users_own_graph():
    p, y = stream("binary")
    omma = OMMA("f1", num_labels=1)
    np.testing.assert_array_equal(tf.function(omma.replay)(p, y), omma_f1_loop(p, flags(y, p))[0])


def test_a_users_graph_converts_every_call(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    monkeypatch.setattr(conversion, "_ALLOWLIST_CACHE", type(conversion._ALLOWLIST_CACHE)())
    p, y = stream("binary", 9)
    omma = OMMA("f1", num_labels=1)

    @tf.function
    def serve(p, y):
        omma.feedback(y, probabilities=p, decisions=omma.decide(p))

    serve(p, y)
    assert counts_in(omma.get_state(), 1).sum((1, 2)).tolist() == [9, 0]


@pytest.mark.slow
def test_layers_share_graphs_only_if_they_compute_the_same():
    p, y = stream("binary", 300)

    def by_rows(omma):
        """The pure call and `feedback` use no shared graph."""
        found = []
        for i in range(60):
            found.append(omma(p[i : i + 1]))
            omma.feedback(y[i : i + 1], probabilities=p[i : i + 1], decisions=found[-1])
        return np.concatenate(found)

    results = set()
    for beta, smoothing in ((1, 0.3), (3, 0.3), (3, 30)):
        first, second = (OMMA(eum.utilities.FBeta(beta), smoothing=smoothing) for _ in range(2))
        decisions = first.replay(p[:60], y[:60]).numpy()
        np.testing.assert_array_equal(decisions, by_rows(second))
        results.add(decisions.tobytes())
    assert len(results) == 3


ON_ONE_THREAD = """
import faulthandler, sys, numpy as np, tensorflow as tf, keras_eum as eum
from keras import ops
faulthandler.dump_traceback_later(400, exit=True)
capped = eum.utilities.Constrained("recall_micro", at_most={"positive_rate_micro": 0.01})
branching = lambda c: ops.cond(ops.sum(c.tp) > 0, lambda: ops.sum(c.tp - c.fp), lambda: -c.fp[0])
p = np.full((9, 3), 0.9, "float32")
for utility in (branching, capped, "f1_macro"):
    omma = eum.layers.OMMA(utility, task="multilabel", num_labels=3)
    for row in p:
        omma.decide(row[None])
omma.decide(p[:1, :2], indices=[[0, 2]])
eum.export_saved_model(omma, sys.argv[1])
served = tf.saved_model.load(sys.argv[1])
for rows in (p[:1], p, p[:0], 2 * p):
    try:
        print(len(served.signatures["decide"](probabilities=tf.constant(rows))["decisions"]))
    except tf.errors.InvalidArgumentError:
        print("refused")
"""


@pytest.mark.slow
def test_no_call_waits_for_a_second_thread(tmp_path):
    printed = run_python("-c", ON_ONE_THREAD, tmp_path, TF_NUM_INTEROP_THREADS="1")
    assert printed.split() == ["1", "9", "0", "refused"]


@pytest.mark.parametrize(("task", "utility", "options"), SETTINGS[:-1])
@pytest.mark.slow
def test_graphs_that_skip_the_scheduler_hold_nothing_that_waits_for_it(task, utility, options):
    p, _ = stream(task, 2)
    tracing._SHARED._graphs.clear()
    OMMA(utility, task=task, **options).decide(p[:1])
    (shared,) = (one for (_, key), one in tracing._SHARED._graphs.items() if key[0] == "_plain")
    graph = shared.traced().graph.as_graph_def()
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    assert not [node.op for node in nodes if node.op.endswith(("If", "Case", "Call"))]
