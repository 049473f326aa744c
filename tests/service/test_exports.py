"""Every kind of export is served."""

import re
import time
from datetime import UTC

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import keras_eum as eum
from keras_eum._service.periods import Period
from keras_eum.layers import OMMA
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import Constrained, Weighted
from tests.service.cases import Client, P, Y, loaded, select
from tests.support import ROOT, assert_same_course, money, network, own_f1, parts_of, stream, table

IDS = np.arange(200)


@pytest.fixture
def serve(tmp_path, sqlite):
    def served(model, export=None, **settings):
        eum.export_saved_model(model, tmp_path / "export", **export or {})
        return Client(tmp_path / "export", sqlite, **settings)

    return served


def tags(marks):
    return [np.flatnonzero(row) for row in marks]


def test_a_network_alone(serve, sqlite):
    (x, y), client = table("multiclass", 3), serve(model := network("multiclass"))
    answer = client.post("/predict", inputs={"features": x})
    np.testing.assert_allclose(answer["probabilities"], model(x), atol=1e-6)
    assert client.decide(IDS[:3], features=x) == answer
    client.feedback([0, 1], y[:2])
    client.feedback([0], [9])
    assert client.get("/report") == {"rows": 3, "awaiting_labels": 1, "notes": []}
    assert str(x[0, 0].item()) not in str(select(sqlite, "SELECT * FROM eum_decisions"))


def test_a_fixed_rule_is_reported_on(serve):
    rule = eum.decisions.tune_thresholds("f1", Y, P)
    client, flags = serve(rule), rule(P[IDS]).numpy()
    assert client.decide(IDS)["decisions"] == flags.tolist()
    client.feedback(IDS[:150])
    report = client.get("/report")
    assert report["recall"]["value"] == pytest.approx(metrics.recall_score(Y[:150], flags[:150]))
    assert report["positive_rate"]["value"] == pytest.approx(flags.mean())
    assert report["awaiting_labels"] == 50
    assert "from 0 to 1" in client.refused("/feedback", 400, ids=[199], labels=[-1])
    assert client.get("/decisions/0")["threshold"] == pytest.approx(rule.thresholds())


@pytest.mark.slow
def test_a_raw_table_with_gaps_and_its_stored_inputs(serve):
    x, y = table("binary", 300)
    frame = pd.DataFrame({"air temp": x[:, 0], "shop": np.where(x[:, 1] > 0, "web", None)})
    frame["placed"] = pd.date_range("2024-01-01", periods=300, freq="h").astype(str)
    frame.loc[::7, "air temp"] = np.nan
    estimator = EUMClassifier("f1", folds=1, max_epochs=1, random_state=0).fit(frame, y)
    client = serve(estimator.model_, store_inputs=True)
    columns = frame[:20].astype(object).where(frame.notna(), None).to_dict("list")
    answer = client.decide(IDS[:20], **columns)
    expected = estimator.predict_proba(frame[:20])[:, 1:]
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert client.get("/decisions/7")["inputs"] == {name: one[7] for name, one in columns.items()}
    client.refused("/predict", 400, inputs=columns | {"placed": [{"b64": "/w=="}] * 20})
    wrong = columns | {"placed": ["May"] * 20}
    assert re.search("`placed` must hold dates.*May", client.refused("/predict", 400, inputs=wrong))


@pytest.mark.slow
def test_texts_with_a_mask_on_their_steps(serve):
    words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)
    omma = OMMA("f1_macro", task="multiclass", from_logits=True, ignore_class=-1)
    layers = [words, keras.layers.Embedding(4, 3, mask_zero=True), omma]
    client = serve(keras.Sequential([keras.Input((), dtype="string", name="text"), *layers]))
    assert np.shape(client.decide([0, 1], text=["a b c", "b"])["decisions"]) == (2, 3, 3)
    client.feedback([0, 1], [[0, -1, 2], [1, -1, -1]])
    assert [client.get("/report")[key] for key in ("rows", "awaiting_labels")] == [4, 1]
    client.feedback([0], [[1, 1, 2]])
    assert [client.get("/report")[key] for key in ("rows", "awaiting_labels")] == [4, 0]
    tp, _, fn, _ = parts_of(client.state()).labelled
    assert (tp + fn).tolist() == [0, 3, 1]
    assert "not taken back" in client.refused("/feedback", 400, ids=[0], labels=[[1, -1, 2]])


@pytest.mark.slow
def test_an_empty_text_is_settled_like_any_other(serve, monkeypatch):
    layers = [keras.layers.TextVectorization(vocabulary=["a"]), keras.layers.Embedding(3, 1)]
    text, omma = keras.Input((), dtype="string", name="text"), OMMA("f1", from_logits=True)
    client, now = serve(keras.Sequential([text, *layers, omma]), settle_after=1), time.time()
    for row, text in enumerate(["", "a a"]):
        client.decide([row], text=[text])
    monkeypatch.setattr(time, "time", lambda: now + 600)
    client.service.tidy()
    assert [client.get("/report")[key] for key in ("rows", "awaiting_labels")] == [2, 0]
    assert client.feedback([0], [[]])["new"] == 0


@pytest.mark.slow
def test_images_of_any_size(serve, tmp_path, rng):
    image = keras.Input((None, None, 1), dtype="uint8", name="image")
    client = serve(keras.Model(image, OMMA("f1")(keras.ops.cast(image, "float32") / 255)))
    loaded(tmp_path / "export").warm_up()
    images = [rng.integers(256, size=(side, side)) for side in (4, 6)]
    flags = [client.decide([i], image=[one])["decisions"] for i, one in enumerate(images)]
    client.feedback([0, 1], [one > 99 for one in images])
    pairs = (np.concatenate(list(map(np.ravel, each))) for each in (images, flags))
    expected = metrics.f1_score(next(pairs) > 99, next(pairs))
    assert client.get("/report")["f1"]["value"] == pytest.approx(expected)
    assert "shape (4, 4)" in client.refused("/feedback", 400, ids=[0], labels=[images[1] > 99])


@pytest.mark.slow
def test_tags_among_candidates(serve, tmp_path):
    inputs = {"probabilities": keras.Input((2,)), "indices": keras.Input((2,), dtype="int32")}
    omma = OMMA("f1_micro", task="multilabel", num_labels=50)
    client = serve(keras.Model(inputs, omma(inputs)))
    loaded(tmp_path / "export").warm_up()
    answer = client.decide([0, 1], probabilities=[[0.9, 0.1], [0.9, 0]], indices=[[7, 8], [9, -1]])
    assert answer["decisions"] == [[1, 0], [1, 0]] and answer["indices"] == [[7, 8], [9, -1]]
    client.feedback([0, 1], [[40], []])
    client.feedback([0], [[40, 7]])
    assert client.get("/report")["f1_micro"]["value"] == pytest.approx(2 / 4)
    assert client.get("/decisions/1")["threshold"][1] is None
    assert "distinct tags" in client.refused("/feedback", 400, ids=[0], labels=[[0, 1, 0]])


@pytest.mark.slow
def test_amounts_under_a_daily_budget(serve, sqlite, tmp_path, monkeypatch, rng):
    omma, amount = OMMA(Weighted("recall", by="net €"), flags_per_period=5), rng.lognormal(size=200)
    context = {"net €": amount.astype("float32")}
    omma.replay(P[IDS], Y[IDS], context=context, period=20_240_101 + IDS // 20)
    omma.restart_count()
    client, now, flags = serve(omma, period=Period(86_400, UTC)), 1.8e9, []
    for day, ids in enumerate(np.split(IDS, 4)):
        monkeypatch.setattr(time, "time", lambda day=day: now + day // 2 * 86_400)
        flags += client.decide(ids, probabilities=P[ids], **{"net €": amount[ids]})["decisions"]
    assert np.reshape(flags, (2, 100)).sum(1).tolist() == [5, 5]
    client.feedback(IDS)
    found = next(one for name, one in client.get("/report").items() if "_by_" in name)
    caught = metrics.recall_score(Y[IDS], flags, sample_weight=amount)
    assert found["value"] == pytest.approx(caught, rel=1e-5)
    assert len(client.get("/decisions/0")["threshold"]) == 1
    with pytest.raises(ValueError, match="Give all replicas the same"):
        Client(tmp_path / "export", sqlite, period=Period(3600, UTC))
    longer = Client(tmp_path / "export", sqlite, period=Period(10**8, UTC), take_over=True)
    assert not parts_of(longer.state()).pace.any()
    client.get("/health", 503)
    assert longer.decide([200], probabilities=[1], **{"net €": [99]})["decisions"] == [[1]]


@pytest.mark.slow
def test_a_registered_goal_of_ones_own_takes_corrections(serve):
    (p, y), omma = stream("multiclass"), OMMA(money, task="multiclass", num_labels=4, half_life=50)
    client = serve(omma, {"state": "external"})
    client.decide(IDS, probabilities=p)
    client.feedback(IDS, y[::-1])
    client.feedback(IDS, y)
    decisions, receipt = omma.decide(p, return_receipt=True)
    omma.feedback(y, probabilities=p, decisions=decisions, receipt=receipt)
    np.testing.assert_allclose(
        *(parts_of(one).labelled for one in (client.state(), omma.get_state())), atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("state", ["internal", "external"])
def test_a_lambda_runs_in_its_export(serve, state):
    (p, y), omma = stream("multilabel"), OMMA(lambda c: own_f1(c), task="multilabel", num_labels=4)
    client = serve(omma, {"state": state})
    decisions = omma.decide(p)
    assert client.decide(IDS, probabilities=p)["decisions"] == decisions.numpy().tolist()
    client.post("/predict", inputs={"probabilities": p})
    client.feedback(IDS, tags(y))
    omma.feedback(y, probabilities=p, decisions=decisions)
    assert_same_course(client.state(), omma.get_state())
    assert client.get("/report")["recall_micro"] == pytest.approx(omma.report()["recall_micro"])
    for ids in np.arange(200, 260).reshape(6, 10):
        client.decide(ids, probabilities=p[:10])
    for ids in np.arange(200, 260).reshape(6, 10):
        assert client.feedback(ids, tags(y[:10]))["new"] == 10
    assert "--import" in client.refused("/feedback", 409, ids=[0], labels=[[0, 1, 2, 3]])


@pytest.mark.slow
def test_the_example_alerts_name_real_gauges(serve):
    omma = OMMA(Constrained("precision", at_least={"recall": 0.8}), recent_rows=500)
    omma.replay(P[200:], Y[200:])
    client = serve(omma)
    client.decide(IDS)
    client.feedback(IDS, [1] * 200)
    named = set(re.findall(r"keras_eum_\w+", (ROOT / "examples/serving/alerts.yml").read_text()))
    gauges = set(re.findall(r"(?m)^\w+", client.http.get("/metrics").text))
    assert len(named) == 4 and named <= gauges
