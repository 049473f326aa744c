"""A service in this process, and one layer that is given its ledger's order."""

import json
from functools import lru_cache
from itertools import groupby

import numpy as np
import sqlalchemy as sa
import tensorflow as tf
from starlette.testclient import TestClient

import keras_eum as eum
from keras_eum._online.runner import Runner
from keras_eum._service.app import application
from keras_eum._service.deciders import decider_for
from keras_eum._service.export import Export
from keras_eum._service.ledger import Ledger
from keras_eum._service.service import Service
from keras_eum._service.settings import Settings
from keras_eum.layers._omma import runner_of
from tests.online.cases import TENTH, scores_and_labels

P, Y = scores_and_labels(4000)
Y = Y.astype(int)


def capped():
    omma = eum.layers.OMMA(TENTH, recent_rows=500)
    omma.replay(*scores_and_labels(1000, seed=1))
    omma.restart_count()
    return omma


@lru_cache(4)
def loaded(export):
    """A decider keeps nothing between calls, so tests can share its graphs."""
    return decider_for(Export(export))


class Client:
    def __init__(self, export, database, *, token="", megabytes=16, **settings):
        self.ledger = Ledger(database)
        self.service = Service(loaded(export), self.ledger, Settings(**settings))
        self.http = TestClient(application(self.service, token, megabytes), "http://127.0.0.1")

    def post(self, path, status=200, **body):
        text = json.dumps(body, default=lambda one: np.asarray(one).tolist())
        answer = self.http.post(path, content=text)
        assert answer.status_code == status, answer.text
        return answer.json()

    def get(self, path, status=200):
        answer = self.http.get(path)
        assert answer.status_code == status, answer.text
        return answer.json()

    def decide(self, ids, **inputs):
        """Without inputs, the ids are places in `P`."""
        return self.post("/decide", ids=ids, inputs=inputs or {"probabilities": P[ids]})

    def feedback(self, ids, labels=None):
        return self.post("/feedback", ids=ids, labels=Y[ids] if labels is None else labels)

    def refused(self, path, status, **body):
        before = self.state()
        message = self.post(path, status, **body)["error"]
        np.testing.assert_array_equal(self.state(), before)
        return message

    def state(self):
        with self.ledger.reading() as reading:
            return reading.state


def select(database, query):
    engine = sa.create_engine(database.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        found = connection.execute(sa.text(query))
        rows = found.all() if found.returns_rows else None
    engine.dispose()
    return rows


def replayed(omma, database):
    """Gives a binary layer the ledger's calls, and checks its decisions. Returns their state."""
    decisions = select(database, "SELECT number, call, record FROM eum_decisions")
    labels = select(database, "SELECT number, call, decision, label FROM eum_labels")
    records, known = {row.number: json.loads(row.record) for row in decisions}, {}

    def request(numbers):
        kinds = {"probabilities": "float32", "decisions": "float32", "receipt": "float64"}
        return {k: np.array([records[n][k] for n in numbers], kind) for k, kind in kinds.items()}

    events = sorted([*decisions, *labels], key=lambda row: row.number)
    assert [row.number for row in events] == list(range(1, len(events) + 1))
    for _, call in groupby(events, lambda row: row.call):
        rows = list(call)
        if rows[0].number in records:
            stored = request([row.number for row in rows])
            np.testing.assert_array_equal(omma.decide(stored["probabilities"]), stored["decisions"])
            continue
        new = {row.decision: json.loads(row.label) for row in rows}
        if again := [number for number in new if number in known]:
            given = request(again) | {"y_true": np.float32([new[n] for n in again])}
            given["y_before"] = np.float32([known[n] for n in again])
            runner_of(omma).run(Runner.relabel, {k: tf.constant(v) for k, v in given.items()})
        if firsts := [number for number in new if number not in known]:
            omma.feedback([new[n] for n in firsts], **request(firsts))
        known |= new
    return np.frombuffer(select(database, "SELECT state FROM eum_stream")[0].state)
