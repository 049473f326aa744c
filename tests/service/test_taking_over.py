"""Another export goes on from a ledger, or from the snapshot of an earlier release's server."""

import os
import shutil

import keras
import numpy as np
import pytest
from sklearn import metrics

import keras_eum as eum
from keras_eum.layers import OMMA
from tests.releases.make import GOAL, OPTIONS
from tests.service.cases import Client, P, Y
from tests.support import ROOT, network, parts_of, stream, table

IDS, RELEASES = np.arange(200), ROOT / "tests" / "releases"


def exported(model, path):
    eum.export_saved_model(model, path)
    return path


def test_a_retrained_model_takes_over_and_old_labels_count(plain, sqlite, tmp_path):
    old = Client(plain, sqlite)
    flags = old.decide(IDS)["decisions"]
    layers = [keras.Input((1,), name="logit"), OMMA("f1", from_logits=True)]
    retrained = exported(keras.Sequential(layers), tmp_path / "retrained")
    with pytest.raises(ValueError, match="Pass --take-over"):
        Client(retrained, sqlite)
    new = Client(retrained, sqlite, take_over=True)
    old.post("/decide", 503, ids=[999], inputs={"probabilities": [0.5]})
    old.get("/health", 503)
    assert new.decide([0, 200], logit=[9, 9])["decisions"] == [flags[0], [1]]
    new.feedback(np.arange(201))
    expected = metrics.f1_score(Y[:201], [*flags, [1]])
    assert new.get("/report")["f1"]["value"] == pytest.approx(expected)
    assert [new.get(f"/decisions/{i}")["export"] for i in (0, 200)] == [plain.name, "retrained"]
    assert parts_of(new.state()).changed == 200
    with pytest.raises(ValueError, match="--roll-back"):
        Client(plain, sqlite, take_over=True)
    assert Client(plain, sqlite, roll_back=True).get("/report")["rows"] == 201


@pytest.mark.slow
def test_with_more_classes_but_not_fewer(tmp_path, sqlite):
    three, four = (
        exported(OMMA("f1_macro", task="multiclass", num_labels=m), tmp_path / str(m))
        for m in (3, 4)
    )
    p, y = stream("multiclass", columns=3)
    chosen = np.argmax(Client(three, sqlite).decide(IDS, probabilities=p)["decisions"], 1)
    new, y[:9] = Client(four, sqlite, take_over=True), 3
    new.feedback(IDS, y)
    expected = metrics.f1_score(y, chosen, average="macro")
    assert new.get("/report")["f1_macro"]["value"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="cannot go on from the database's state"):
        Client(three, sqlite, roll_back=True)
    assert new.get("/health")


@pytest.mark.slow
def test_another_goal_or_way_of_deciding_counts_afresh(plain, with_cap, tmp_path, sqlite):
    rule = exported(eum.decisions.tune_thresholds("f1", Y, P), tmp_path / "rule")
    Client(rule, sqlite).decide(IDS[:100])
    Client(plain, sqlite, take_over=True).decide(IDS[100:])
    last = Client(with_cap, sqlite, take_over=True)
    assert np.sum(last.decide(IDS + 200, logit=[3] * 200)["decisions"]) <= 25
    last.feedback(np.arange(250))
    assert [last.get("/report")[key] for key in ("rows", "awaiting_labels")] == [200, 150]
    assert last.get("/decisions/0")["label"] == Y[0]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_export_its_snapshot_and_then_a_new_export(release, tmp_path, sqlite):
    export = shutil.copytree(RELEASES / release / "export", tmp_path / "old")
    stored = RELEASES / release / ("snapshot/snapshot.npy" if release > "0.2" else "state.npy")
    snapshot = shutil.copyfile(stored, export / "omma_state.npy")
    old, (x, y) = Client(export, sqlite), table("multilabel", 200)
    np.testing.assert_array_equal(old.state(), np.load(snapshot))
    before, labels = old.get("/report"), [np.flatnonzero(row) for row in y]
    old.decide(IDS, features=x)
    old.feedback(IDS[:50], labels[:50])
    model = keras.Sequential([network("multilabel"), OMMA(GOAL, **OPTIONS)])
    new = Client(exported(model, tmp_path / "new"), sqlite, take_over=True)
    assert new.feedback(IDS, labels)["new"] == 150
    after = new.get("/report")
    assert after["rows"] == before["rows"] + 200
    assert after["awaiting_labels"] == before["awaiting_labels"]


def test_the_snapshot_of_another_export_is_not_passed_over(plain, tmp_path, sqlite):
    omma, path = OMMA("f1"), tmp_path / "state.npy"
    omma.decide(P[IDS])
    np.save(path, omma.get_state())
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match="belongs to another export"):
        Client(plain, sqlite, snapshot=path)
    assert Client(plain, sqlite, snapshot=path, take_over=True).get("/report")["rows"] == 200
