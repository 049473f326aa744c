"""A size that is surely a slip is refused before anything of that size is made."""

import resource

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier
from tests.support import money, run_python, table

X, Y = table("binary", 200)
MARKED = np.where(np.arange(200) == 7, 999_999, Y)


def linear():
    return keras.Sequential([keras.layers.Dense(1)])


def stream_of(y, **options):
    return eum.data.stratified_stream(tf.data.Dataset.from_tensor_slices((X, y)), **options)


CALLS = [
    (lambda: eum.report("f1_macro", MARKED, Y, task="multiclass"), "`y_true` has too many.*10,000"),
    (lambda: eum.report("f1_macro", Y, MARKED, task="multiclass"), "`decisions` has too many"),
    (
        lambda: eum.report("f1_macro", *[np.arange(10**5) % 9000] * 2, task="multiclass"),
        "rows times",
    ),
    (lambda: eum.fit("f1", linear, X, Y, folds=10**6), "limited to 100"),
    (lambda: eum.fit("f1", linear, X, Y, folds=10**6, validation_data=(-X, Y)), "limited to 100"),
    (lambda: eum.fit("f1", linear, X, Y, batch_size=10**9), "limited to 1,048,576"),
    (lambda: EUMClassifier("f1", batch_size=10**9).fit(X, Y), "batch_size=1000000000"),
    (lambda: EUMClassifier("f1", folds=10**6).fit(X, Y), "folds=1000000"),
    (lambda: EUMClassifier("f1", hidden_units=10**9).fit(X, Y), "limited to 4,096"),
    (lambda: eum.data.stratified_batches(X, Y, batch_size=10**9), "batch_size=1000000000"),
    (lambda: stream_of(Y, batch_size=10**9), "batch_size=1000000000"),
    (lambda: stream_of(MARKED, batch_size=8), "from 0 to 9999"),
    (lambda: eum.layers.OMMA("f1_macro", task="multilabel", num_labels=10**9), "4,194,304"),
    (lambda: eum.layers.OMMA(money, task="multiclass", num_labels=10**5), "limited to 10,000"),
    (lambda: tagger().for_new_model(num_labels=10**9), "4,194,304"),
    (lambda: eum.plots.reliability_diagram(Y, Y, n_bins=10**9), "limited to 10,000"),
]


def tagger():
    return eum.layers.OMMA("f1_macro", task="multilabel", num_labels=3)


def refuse_all_within_memory():
    stream_of(Y, batch_size=8), tagger(), eum.plots  # which start threads and load libraries
    room = psutil.Process().memory_info().vms + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    for call, message in CALLS:
        with pytest.raises(ValueError, match=message):
            call()
    tags = np.c_[Y, 1 - Y]
    assert len(list(stream_of(tags, task="multilabel", batch_size=8, buffer_size=10**9))) == 25
    print(len(CALLS))


@pytest.mark.slow
def test_sizes_past_a_limit_are_refused_under_a_cap_on_memory():
    script = "import tests.test_limits as t; t.refuse_all_within_memory()"
    assert int(run_python("-c", script, MALLOC_ARENA_MAX="1", LD_PRELOAD="")) == len(CALLS)
