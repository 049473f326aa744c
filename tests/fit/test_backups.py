import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from keras_eum._fit import backups
from keras_eum._fit.batches import Batches
from keras_eum._fit.feeding import Feeder
from tests.fit.test_recipes import around, backbone
from tests.support import environment, table

X, Y = table("binary", 400)
OPTIONS = {"folds": 2, "max_epochs": 3, "batch_size": 32, "learning_rate": 0.01, "verbose": 0}


class Killed(Exception):
    pass


class Count(keras.callbacks.Callback):
    """Counts the calls of the training step over all networks, and ends the run at one."""

    def __init__(self, last=None, kill=None):
        super().__init__()
        self.calls, self.last, self.kill = 0, last, kill

    def on_train_batch_end(self, batch, logs=None):
        self.calls += 1
        if self.calls == self.last:
            raise Killed if self.kill is None else self.kill()


def network():
    layers = keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return keras.Sequential([keras.Input((5,)), *layers, keras.layers.Dense(1)])


def reshuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(400)


def kill_at(call, *arguments, **options):
    with pytest.raises(Killed):
        eum.fit("f1", *arguments, callbacks=[Count(call)], **{**OPTIONS, **options})


def test_a_run_that_learned_nothing_does_not_block_the_mended_call(tmp_path):
    with pytest.raises(ValueError, match="no better than a constant"):
        eum.fit("f1", network, 0 * X, Y, backup_dir=tmp_path, find_copies=False, **OPTIONS)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_rows_that_a_pass_drops_late_are_seen_before_training(tmp_path):
    x, y = table("binary", 3010)
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    dropping = rows.take(2000).concatenate(rows.skip(2000).shuffle(1010))
    dropping = dropping.batch(100, drop_remainder=True)
    with pytest.raises(ValueError, match="drop_remainder"):
        eum.fit("f1", network, dropping, backup_dir=tmp_path, **OPTIONS)
    options = {"validation_data": (X + 0.01, Y), "backup_dir": tmp_path}
    kill_at(14, network, dropping, **options)
    assert len(eum.fit("f1", network, dropping, **options, **OPTIONS).scores) == 2


@pytest.mark.parametrize("start", [0, 30, 38, 100])
def test_batches_go_on_from_a_step_however_often_they_are_looked_at(start):
    def first(count, start):
        batches = Batches.of("x", X, Y, None, 32).sampled("binary", 3, start, Feeder())
        return [[x.numpy() for x, *_ in batches.take(count)] for _ in range(2)]

    whole = first(start + 50, 0)[0]
    assert len({x.tobytes() for x in whole}) == len(whole)
    np.testing.assert_equal(first(50, start), [whole[start:]] * 2)


@pytest.mark.sweep
@pytest.mark.parametrize(("call", "redone"), [(17, 3), (5, 15), (10, 9), (1, 18)])
def test_a_killed_run_ends_as_if_it_had_not_been(call, redone, tmp_path):
    kill_at(call, network, reshuffled(), backup_dir=tmp_path)
    seed, count = backups.Backup(tmp_path).seed, Count()
    resumed = eum.fit(
        "f1", network, reshuffled(), callbacks=[count], backup_dir=tmp_path, **OPTIONS
    )
    whole = eum.fit("f1", network, reshuffled(), seed=seed, **OPTIONS)
    assert count.calls == redone and list(tmp_path.iterdir()) == []
    assert resumed.scores == whole.scores
    np.testing.assert_allclose(resumed.model.layers[0](X), whole.model.layers[0](X), atol=1e-6)


@pytest.mark.slow
def test_a_long_epoch_is_taken_up_at_its_step(tmp_path, monkeypatch):
    class Last(Count):
        def on_train_batch_end(self, batch, logs=None):
            self.calls, self.weights = self.calls + 1, self.model.get_weights()

    def build():
        return around(backbone())

    monkeypatch.setattr(backups, "_SECONDS_APART", 0)
    options, resumed, whole = {"folds": 1, "learning_rate": None, "seed": 0}, Last(), Last()
    kill_at(14, build, X, Y, backup_dir=tmp_path, **options)
    stock = keras.callbacks.BackupAndRestore(tmp_path)
    fitted = eum.fit("f1", build, X, Y, callbacks=[resumed, stock], **{**OPTIONS, **options})
    eum.fit("f1", build, X, Y, callbacks=[whole], **{**OPTIONS, **options})
    assert (resumed.calls, whole.calls, len(fitted.scores[0])) == (16, 30, 3)
    np.testing.assert_equal(resumed.weights, whole.weights)


def test_another_runs_backup_is_refused_and_kept(tmp_path):
    def with_tanh():
        model = network()
        model.layers[0].activation = keras.activations.tanh
        return model

    kill_at(1, network, X, Y, backup_dir=tmp_path, seed=1)  # which leaves nothing to take up
    own = {"learning_rate": None, "optimizer": lambda: keras.optimizers.Adam(0.01)}
    kill_at(5, network, X, Y, backup_dir=tmp_path, seed=0, **own)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    usual = {"utility": "f1", "build_network": network, "x": X, "y": Y, **OPTIONS, **own}
    for change, name in [
        ({"seed": 1}, "seed"),
        ({"x": X[::-1], "y": Y[::-1]}, "rows"),
        ({"folds": 3}, "rows"),
        ({"utility": "f2"}, "goal"),
        ({"max_epochs": 4}, "options"),
        ({"optimizer": lambda: keras.optimizers.Adam(0.001)}, "options"),
        ({"build_network": with_tanh}, "untrained network"),
    ]:
        with pytest.raises(ValueError, match=f"differs in its {name}"):
            eum.fit(**{**usual, **change}, backup_dir=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(ValueError, match="drop `drop_remainder`"):
        eum.fit("f1", network, reshuffled().batch(64, drop_remainder=True), backup_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_a_process_that_is_killed(backend, tmp_path):
    script = (
        "import os, sys\n"
        "from tests.fit.test_backups import *\n"
        "def fitted(folder, last=None):\n"
        "    count = Count(last, lambda: os.kill(os.getpid(), signal.SIGKILL))\n"
        "    options = {**OPTIONS, 'callbacks': [count], 'backup_dir': folder, 'seed': 0}\n"
        "    model = eum.fit('f1', network, reshuffled(), **options).model\n"
        "    return model.layers[0](X), count.calls\n"
        "resumed = fitted(sys.argv[1], int(sys.argv[2]))\n"
        "whole = fitted(None)\n"
        "assert 3 * resumed[1] == whole[1] and np.allclose(resumed[0], whole[0], atol=1e-6)\n"
    )
    for last, code in ((14 if backend == "tensorflow" else 140, -signal.SIGKILL), (0, 0)):
        command = [sys.executable, "-c", script, tmp_path, str(last)]
        done = subprocess.run(command, env=environment(KERAS_BACKEND=backend), capture_output=True)
        assert done.returncode == code, done.stderr.decode()[-2000:]
