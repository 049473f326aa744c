"""An export is whole or not there, and its names are true."""

import itertools
import os
import resource
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_eum as eum
from keras_eum._export import replacing
from keras_eum._export.naming import name_of
from tests.support import Served, run_python

FILES = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00001-of-00002",
)


def writer(version):
    def write(folder):
        for name in FILES[: 4 if version == "old" else 3]:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(version)

    return write


def versions(folder):
    return [(folder / name).read_text() for name in FILES if (folder / name).exists()]


def stopped_at(step, stop, folder):
    """Replaces the export, but calls `stop` before that many lines of it have run."""
    count = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (replacing.__file__, __file__):
            return None
        if event == "line" and next(count) == step:
            stop()
        return trace

    sys.settrace(trace)
    try:
        replacing.write_whole(str(folder), writer("new"))
    finally:
        sys.settrace(None)


def check_every_stop(root, interrupt):
    outcomes = set()
    for step in itertools.count():
        folder = Path(root, str(step))
        writer("old")(folder)
        (folder / "assets").mkdir()
        (folder / "assets" / "mine.txt").write_text("mine")
        is_finished = interrupt(step, folder)
        assert versions(folder) in (["old"] * 4, ["new"] * 3), step
        assert (folder / "assets" / "mine.txt").read_text() == "mine"
        outcomes.add(versions(folder)[0])
        if is_finished:
            assert step > 20 and outcomes == {"old", "new"}
            return


def killed(step, folder):
    if not (child := os.fork()):
        stopped_at(step, lambda: os._exit(9), folder)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_kill_at_any_line_leaves_the_old_export_or_the_new(tmp_path):
    check = f"t.check_every_stop({str(tmp_path)!r}, t.killed); print('whole')"
    assert "whole" in run_python("-c", f"import tests.export.test_replacing as t; {check}")


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_interrupt_at_any_line_does_too(can_swap, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def interrupted(step, folder):
        try:
            stopped_at(step, interrupt, folder)
        except KeyboardInterrupt:
            return False
        return True

    if not can_swap:
        monkeypatch.setattr(replacing, "_swapped", lambda *_: False)
    check_every_stop(tmp_path, interrupted)


def test_a_first_export_deletes_nothing(tmp_path):
    mine = [tmp_path / name / "mine.txt" for name in ("assets", "debug", "variables")]
    for file in mine:
        file.parent.mkdir()
        file.write_text("mine")
    replacing.write_whole(str(tmp_path), writer("new"))
    assert [file.read_text() for file in mine] + versions(tmp_path) == ["mine"] * 3 + ["new"] * 3


def test_a_folder_that_another_export_shares_is_not_written_to(tmp_path):
    writer("old")(tmp_path / "1")
    (tmp_path / "2").mkdir()
    (tmp_path / "2" / "saved_model.pb").write_text("old")
    (tmp_path / "2" / "variables").symlink_to(tmp_path / "1" / "variables")
    replacing.write_whole(str(tmp_path / "2"), writer("new"))
    assert versions(tmp_path / "1") + versions(tmp_path / "2") == ["old"] * 4 + ["new"] * 3


def test_the_working_folder_and_a_link_stay_usable(tmp_path, monkeypatch):
    writer("old")(tmp_path / "export")
    (tmp_path / "latest").symlink_to("export")
    monkeypatch.chdir(tmp_path / "export")
    replacing.write_whole(str(tmp_path / "latest"), writer("new"))
    assert versions(Path()) == ["new"] * 3 and (tmp_path / "latest").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["export", "latest"]


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_export(tmp_path):
    x = np.linspace(-2, 2, 8, dtype="float32").reshape(2, 4)
    old, new = (
        keras.Sequential([keras.Input((4,)), layers.Dense(8, one), layers.Dense(1, "sigmoid")])
        for one in ("relu", "tanh")
    )
    eum.export_saved_model(old, tmp_path / "export")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(tf.errors.OpError):
            eum.export_saved_model(new, tmp_path / "export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    np.testing.assert_allclose(served(inputs=x)["probabilities"], old(x), atol=1e-6)
    assert os.listdir(tmp_path) == ["export"]


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (lambda z: z, "logits"),
        (lambda z: layers.BatchNormalization()(z)[:, :1], "logits"),
        (ops.softmax, "probabilities"),
        (lambda z: layers.Flatten()(1 - ops.sigmoid(z)), "probabilities"),
        (lambda z: layers.Average()([ops.sigmoid(z), ops.softmax(z)]), "probabilities"),
        (lambda z: ops.clip(z, 0, 1), "probabilities"),
        (lambda z: 2 * ops.sigmoid(z), "outputs"),
        (ops.tanh, "outputs"),
        (ops.relu, "outputs"),
        (lambda z: ops.argmax(z, -1), "outputs"),
    ],
)
def test_an_outputs_name_is_true(head, name):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, head(layers.Dense(3)(inputs)))
    graph = tf.function(model).get_concrete_function(tf.TensorSpec((None, 4))).graph
    assert name_of(graph.outputs[0]) == name


def test_an_export_names_logits_and_calibrated_outputs(tmp_path):
    x, calibration = np.eye(4, dtype="float32"), eum.layers.Calibration(from_logits=True)
    network = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    calibration.adapt(network(x), [0, 1, 0, 1])
    for model, name in (
        (network, "logits"),
        (keras.Sequential([network, calibration]), "probabilities"),
    ):
        found = Served(model, tmp_path)("serving_default", inputs=x)
        assert list(found) == [name]
        np.testing.assert_allclose(found[name], model(x), atol=1e-6)
