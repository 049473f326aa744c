"""Each id counts once, with its last label."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from sklearn import metrics

from keras_eum._service.refusal import Refusal
from keras_eum._service.sharing import Call, Shared
from keras_eum.layers import OMMA
from tests.service.cases import Client, P, Y, replayed, select
from tests.support import assert_same_course, cells, counts_in, parts_of

ROWS = np.arange(len(P))


def test_it_decides_and_reports_as_the_layer_does(plain, database):
    client, omma = Client(plain, database), OMMA("f1", num_labels=1)
    for ids in np.split(ROWS[:600], [1, 200, 201]):
        threshold, today = omma.thresholds(), omma(P[ids])
        assert (
            client.post("/predict", inputs={"probabilities": P[ids]})["decisions"]
            == today.numpy().tolist()
        )
        answer, (decisions, receipt) = client.decide(ids), omma.decide(P[ids], return_receipt=True)
        assert answer == {"probabilities": P[ids].tolist(), "decisions": decisions.numpy().tolist()}
        client.feedback(ids)
        omma.feedback(Y[ids], probabilities=P[ids], decisions=decisions, receipt=receipt)
    np.testing.assert_allclose(client.state(), omma.get_state(), atol=1e-9)
    report, expected = client.get("/report"), omma.report().to_dict()
    assert report.keys() == expected.keys() and report["f1"] == pytest.approx(expected["f1"])
    audit = client.get("/decisions/201")
    assert audit["threshold"] == pytest.approx(threshold) and audit["label"] == Y[201]
    assert [audit["probabilities"], audit["decision"]] == [one[0] for one in answer.values()]
    assert abs(datetime.fromisoformat(audit["at"]).timestamp() - time.time()) < 600
    assert audit["model"] == client.service.model and audit["inputs"] is None
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    gauges = {one.name: one.value for family in families for one in family.samples}
    assert (gauges["keras_eum_rows"], gauges["keras_eum_f1_value"]) == (600, report["f1"]["value"])


def test_retries_repeats_and_corrections_in_any_order(plain, database):
    replicas, decided, labelled = [Client(plain, database) for _ in range(2)], {}, {}
    ids = st.lists(st.integers(0, 150), min_size=1, max_size=20)

    @given(
        st.lists(
            st.tuples(ids, st.sampled_from(replicas), st.randoms(use_true_random=True)), max_size=4
        )
    )
    def check(calls):
        for ids, client, random in calls:
            for one, decision in zip(ids, client.decide(ids)["decisions"], strict=True):
                assert decided.setdefault(one, decision[0]) == decision[0]
            ids = random.choices(sorted(decided), k=10)
            labels = [random.randrange(2) for _ in ids]
            client.feedback(ids, labels)
            labelled.update(zip(ids, labels, strict=True))

    check()
    truth = np.array([[label, decided[one]] for one, label in labelled.items()]).T
    np.testing.assert_allclose(counts_in(replicas[0].state(), 1)[0, :, 0], cells(*truth).sum(1))
    report = replicas[1].get("/report")
    assert (report["rows"], report["awaiting_labels"]) == (
        len(decided),
        len(decided) - len(labelled),
    )
    assert_same_course(replayed(omma := OMMA("f1"), database), omma.get_state())


def test_a_known_id_gets_its_first_answer_whatever_its_inputs(plain, sqlite):
    client = Client(plain, sqlite)
    first = client.decide([7], probabilities=[0.75])
    again = client.decide(["8", "7", 8], probabilities=[0.125, 0.25, 1])
    assert again["probabilities"] == [[0.125], [0.75], [0.125]]
    assert again["decisions"][1:2] == first["decisions"] and client.get("/report")["rows"] == 2
    assert client.decide([7], other_column=[None]) == first
    assert client.decide([], probabilities=[]) == {"probabilities": [], "decisions": []}


def test_a_correction_is_as_if_the_right_label_had_come(plain, sqlite):
    client, ids = Client(plain, sqlite), ROWS[:300]
    decisions = client.decide(ids)["decisions"]
    assert client.feedback(ids[:200], 1 - Y[:200]) == {"new": 200, "corrected": 0, "repeated": 0}
    assert client.feedback(ids) == {"new": 100, "corrected": 200, "repeated": 0}
    assert client.feedback(ids, Y[:300] == 1) == {"new": 0, "corrected": 0, "repeated": 300}
    assert client.get("/report")["f1"]["value"] == pytest.approx(
        metrics.f1_score(Y[:300], decisions)
    )
    state = parts_of(client.state())
    np.testing.assert_allclose(state.basis, state.labelled, atol=1e-6)
    assert [one["label"] for one in client.get("/decisions/0")["labels"]] == [1 - Y[0], Y[0]]


def test_nothing_is_half_applied(plain, database):
    client = Client(plain, database)
    client.decide([1, 2])
    answer = client.post("/feedback", 404, ids=[1, "x", 2, 9], labels=[1, 1, 1, 1])
    assert answer["unknown_ids"] == ["x", "9"] and "'x', '9'" in answer["error"]
    assert "that of '2'" in client.refused("/feedback", 400, ids=[1, 2], labels=[1, 2])
    assert "1.5" in client.refused("/decide", 400, ids=[3, 4], inputs={"probabilities": [0.5, 1.5]})
    assert client.get("/decisions/1")["label"] is None and client.get("/decisions/3", 404)
    assert client.get("/report")["awaiting_labels"] == 2


def test_a_bad_call_does_not_harm_those_that_share_its_turn():
    batches, is_released = [], threading.Event()

    def run(calls):
        batches.append(ids := [call.ids[0] for call in calls])
        assert is_released.wait(60)
        if "bad" in ids:
            raise Refusal("bad")
        return ids

    shared, widths = Shared(run), {"first": 1, "a": 1, "bad": 1, "wide": 2, "also": 2}
    with ThreadPoolExecutor(5) as pool:
        calls = {}
        for place, (name, width) in enumerate(widths.items()):
            calls[name] = pool.submit(shared, Call([name], {"p": np.zeros((1, width))}, []))
            while not batches or len(shared._waiting) < place:
                time.sleep(0.001)
        is_released.set()
    assert batches == [["first"], ["a", "bad"], ["a"], ["bad"], ["wide", "also"]]
    assert isinstance(calls.pop("bad").exception(), Refusal)
    assert all(name in call.result() for name, call in calls.items())


def test_ids_stay_data(plain, database):
    client = Client(plain, database)
    ids = [
        "'; DROP TABLE eum_stream; --",
        "a/b?c#d",
        "%s %(x)s :y",
        "ü😀",
        "a",
        "A",
        "a ",
        "07",
        "7",
    ]
    scores = np.linspace(0, 1, len(ids))
    client.decide(ids, probabilities=scores)
    client.feedback(ids, [1] * len(ids))
    for one, score in zip(ids, scores, strict=True):
        audit = client.get(f"/decisions/{quote(one, safe='')}")
        assert (audit["id"], audit["probabilities"]) == (one, [score])
    assert client.get("/decisions/a%00b", 404)


def test_settling_and_pruning_keep_the_counts(plain, database, monkeypatch):
    client, now = Client(plain, database, settle_after=100, prune_after=1000), time.time()

    def tidy_after(seconds):
        monkeypatch.setattr(time, "time", lambda: now + seconds)
        while client.service.tidy():
            pass
        return client.get("/report")

    flags = client.decide(ROWS[:1200])["decisions"]
    late, *chargebacks = np.flatnonzero(Y[:1200])
    client.feedback(chargebacks)
    assert tidy_after(90)["awaiting_labels"] == 1200 - len(chargebacks)
    client.decide(ROWS[1200:1210])
    assert tidy_after(150)["awaiting_labels"] == 10
    assert client.feedback([late])["corrected"] == 1
    assert [one["settled"] for one in client.get(f"/decisions/{late}")["labels"]] == [True, False]
    assert client.get("/report")["f1"]["value"] == pytest.approx(metrics.f1_score(Y[:1200], flags))
    settled = tidy_after(900)
    assert tidy_after(1050) == settled and client.get("/decisions/0", 404)
    for table in ("eum_decisions", "eum_labels"):
        assert select(database, f"SELECT count(*) FROM {table}") == [(10,)]


def test_a_later_schema_is_refused(plain, sqlite):
    Client(plain, sqlite)
    select(sqlite, "UPDATE eum_stream SET version = 2")
    with pytest.raises(ValueError, match="version 2 of the schema"):
        Client(plain, sqlite)
