"""Nothing reads on after `fit`. A thread that does so as Python exits hangs the process."""

import gc
import tempfile
import threading
import time
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from keras_eum._fit import pipelines
from keras_eum._fit.feeding import Feeder
from keras_eum._fit.labelling import Labelling
from keras_eum._fit.pipelines import Pipeline, Reading
from tests.fit.test_pipelines import QUICK, Shuffling, X, Y, linear
from tests.support import run_python

READING = Reading(Labelling("binary", None, lambda _: (None, 1)), None, 0, False)


@pytest.fixture(autouse=True)
def _without_the_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def files(monkeypatch):
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(make()) or made[-1])
    return made


def count_open(files):
    return sum(not one.closed for one in files)


def readers():
    return {one for one in threading.enumerate() if one.name.startswith("ThreadPoolExecutor")}


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_changing_pipeline_holds_two_passes_and_is_let_go_at_the_end(is_interrupted, files):
    before, counts = readers(), []

    def after_a_step(step, logs):
        counts.append(count_open(files))
        if is_interrupted and step > 20:
            raise KeyboardInterrupt

    counting = keras.callbacks.LambdaCallback(on_train_batch_end=after_a_step)
    options = {"validation_data": (X[400:], Y[400:]), "callbacks": [counting], **QUICK}
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        eum.fit("f1", linear, Shuffling(X[:400], Y[:400], noise=0.01), **options)
    # A pass has three files. Of the first pass, that of the inputs stays.
    assert len(files) >= 3 * 5 and max(counts) <= 1 + 2 * 3 and count_open(files) <= 1
    assert readers() <= before


def test_the_pass_that_is_read_ahead_is_given_up():
    given_up, read = threading.Event(), []

    class Stopping(Shuffling):
        def __getitem__(self, number):
            read.append(number)
            if len(read) == len(self) + 2:
                given_up.set()
            return super().__getitem__(number)

    pipeline = Pipeline("x", Stopping(X, Y), READING)
    assert [len(one.rows) for one in pipeline._ahead(given_up)] == [600]
    assert read == [*range(10), 0, 1]


def test_an_interruption_ends_the_wait_for_that_pass(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    given_up, before = threading.Event(), readers()
    monkeypatch.setattr(pipelines, "wait", interrupted)
    stretches = Pipeline("x", Shuffling(X, Y), READING)._ahead(given_up)
    next(stretches)
    with pytest.raises(KeyboardInterrupt):
        stretches.close()
    assert given_up.is_set() and readers() <= before


@pytest.mark.parametrize("changes", [False, True])
def test_a_failed_check_in_augment_keeps_its_own_words(changes):
    def augment(x, y):
        tf.debugging.Assert(tf.reduce_max(x) < 0, ["too bright"])
        return x, y

    rows = (Shuffling(X[:400], Y[:400], noise=0.01),) if changes else (X[:400], Y[:400])
    with pytest.raises(ValueError, match=r"^too bright.{0,60}$"):
        eum.fit("f1", linear, *rows, augment=augment, validation_data=(X[400:], Y[400:]), **QUICK)


def test_no_iterator_is_left_open():
    def iterators():
        return {id(one) for one in gc.get_objects() if tf.data.Iterator in type(one).__mro__}

    before = iterators()
    eum.fit("f1", linear, X, Y, folds=1, **QUICK)
    assert iterators() <= before


def test_nothing_of_ours_waits_for_the_tuner():
    sampled = eum.data.stratified_batches(X, Y, batch_size=64)
    fed = Feeder().through(tf.data.Dataset.range(3))
    assert sampled.options().autotune.enabled is fed.options().autotune.enabled is False


@pytest.mark.slow
def test_a_seed_repeats_several_networks_on_a_changing_pipeline():
    class Slow(Shuffling):
        def __getitem__(self, number):
            time.sleep(self.seconds)
            return super().__getitem__(number)

    def probabilities(seconds):
        changing = Slow(X[:400], Y[:400], noise=0.1)
        changing.seconds, changing.rng = seconds, np.random.default_rng(0)
        changing.on_epoch_end()
        options = {"validation_data": (X[400:], Y[400:]), "folds": 2, **QUICK}
        return eum.fit("f1", linear, changing, **options).probabilities

    np.testing.assert_array_equal(probabilities(0), probabilities(0.03))


def calls_after_an_interruption():
    """Of a slow `augment`, on rows that change too."""
    calls = []

    def slowly(x):
        time.sleep(0.1)
        calls.append(len(x))
        return x

    def augment(x, y):
        return tf.ensure_shape(tf.numpy_function(slowly, [x], x.dtype), x.shape), y

    def interrupt(step, logs):
        raise KeyboardInterrupt

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    options = {"validation_data": (X[400:], Y[400:]), "callbacks": callbacks, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        eum.fit("f1", linear, Shuffling(X[:400], Y[:400], noise=0.01), augment=augment, **options)
    assert calls
    calls.clear()
    time.sleep(0.3)
    return len(calls)


@pytest.mark.slow
def test_python_exits_after_an_interrupted_augmentation_even_on_one_thread():
    script = "from tests.fit.test_feeding import *; print(calls_after_an_interruption())"
    assert int(run_python("-c", script, TF_NUM_INTEROP_THREADS="1")) == 0
