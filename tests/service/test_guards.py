"""Bad requests and options are named, and only those who may call can."""

import json
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_eum._service.command import main
from keras_eum._service.inputs import read_inputs
from keras_eum._service.periods import Period
from keras_eum._service.refusal import Refusal
from tests.service.cases import Client


@pytest.fixture(scope="module")
def client(plain, tmp_path_factory):
    found = Client(plain, f"sqlite:///{tmp_path_factory.mktemp('guards')}/ledger", megabytes=0.5)
    found.decide([1])
    return found


def read(rows, dtype, shape=(None,)):
    return read_inputs({"a b": rows}, {"a_b": tf.TensorSpec(shape, dtype)})["a_b"]


def test_inputs_as_json_has_them():
    np.testing.assert_array_equal(read([None, 1, True, 0.5], "float64"), [np.nan, 1, 1, 0.5])
    assert read([2**62 + 1, 3.0], "int64").tolist() == [2**62 + 1, 3]
    assert read([None, "ü", {"b64": "AP8="}], "string").tolist() == ["", "ü", b"\0\xff"]
    assert read([[[0, 255]]], "uint8", (None, None, None, 1)).shape == (1, 1, 2, 1)
    assert read([[True], [0]], "bool").tolist() == [True, False]


@pytest.mark.parametrize(
    ("rows", "dtype", "words"),
    [
        ([2**40], "int32", "whole numbers, as int32. Received: 1099511627776"),
        ([256], "uint8", "Received: 256"),
        ([1.5], "int64", "Received: 1.5"),
        ([None], "int64", "Received: null"),
        ([1e39], "float32", r"Received: 1e\+39"),
        (["1"], "float32", "Received: '1'"),
        ([2], "bool", "true or false"),
        ([7], "string", "texts"),
        ([{"b64": "?"}], "string", "Base64"),
        ([[1], [1, 2]], "float32", "differ in shape"),
        ([[[1, 2]], [[1, 2, 3]]], "float32", "differ in shape"),
        ([[1, 2]], "float32", "must have shape"),
        (3, "float32", "list of rows"),
    ],
)
def test_nothing_is_bent_to_fit(rows, dtype, words):
    with pytest.raises(Refusal, match=f"`a b`.*{words}"):
        read(rows, dtype)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"inputs": {"probabilities": [0.5]}}, 400, "'ids', 'inputs'"),
        (
            {"ids": [2], "inputs": {"score": [0.5]}},
            400,
            "lacks ['probabilities'] and has ['score']",
        ),
        ({"ids": [2, 3], "inputs": {"probabilities": [0.5]}}, 400, "`probabilities` has 1 rows"),
        ({"ids": [2], "inputs": {"probabilities": [None]}}, 400, "`probabilities` holds NaN"),
        ({"ids": [2], "inputs": {"probabilities": [np.nan]}}, 400, "as null"),
        ({"ids": [2.5], "inputs": {"probabilities": [0.5]}}, 400, "`ids`"),
        ({"ids": [2**70], "inputs": {"probabilities": [0.5]}}, 400, "`ids`"),
        ({"ids": ["a\nb"], "inputs": {"probabilities": [0.5]}}, 400, r"'a\nb'"),
        ({"ids": ["x" * 201], "inputs": {"probabilities": [0.5]}}, 400, "200 characters"),
        ({"ids": [0] * 10_001, "inputs": {}}, 413, "at most 10,000"),
        ({"ids": ["x" * 2**19], "inputs": {}}, 413, "over 0.5 MB"),
    ],
)
def test_a_bad_request_is_named(client, body, status, words):
    assert words in client.refused("/decide", status, **body)


def test_a_body_without_a_length_is_limited_too(client):
    assert client.http.post("/decide", content=iter([b" " * 2**18] * 3)).status_code == 413


def test_no_json_is_a_server_error(client):
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
    values = st.recursive(leaves, lambda part: st.lists(part) | st.dictionaries(st.text(), part))

    @given(values)
    @settings(max_examples=60)
    def check(value):
        for path, body in [
            ("/decide", value),
            ("/decide", {"ids": [value], "inputs": value}),
            ("/predict", {"inputs": {"probabilities": [value]}}),
            ("/feedback", {"ids": [1], "labels": [value]}),
        ]:
            answer = client.http.post(path, content=json.dumps(body))
            assert answer.status_code in (200, 400), answer.text

    check()
    deep = "[" * 500 + "]" * 500
    for path, body in [
        ("/predict", f'{{"inputs": {{"probabilities": {deep}}}}}'),
        ("/feedback", f'{{"ids": [1], "labels": {deep}}}'),
    ]:
        assert client.http.post(path, content=body).status_code == 400


def test_with_a_token_every_call_but_health_needs_it(plain, sqlite):
    http = Client(plain, sqlite, token="sesame").http
    routes = [(one.path, min(one.methods)) for one in http.app.routes]
    assert len(routes) == 7
    for given_token in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic sesame"}):
        found = {
            path: http.request(how, path, headers=given_token).status_code for path, how in routes
        }
        assert found == dict.fromkeys(found, 401) | {"/health": 200}
    headers = {"Authorization": "Bearer sesame", "Host": "decisions.example"}
    assert http.get("/report", headers=headers).json()["rows"] == 0


@pytest.mark.parametrize("header", [{"Origin": "https://page.example"}, {"Host": "page.example"}])
def test_without_one_no_web_page_can_call(client, header):
    assert client.http.get("/report", headers=header).status_code == 403


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--host 0.0.0.0", "needs a token"),
        ("--database mysql://me:secret@127.0.0.1/db", r"SQLite file or PostgreSQL.*me:\*\*\*@"),
        ("--database sqlite://", "SQLite file"),
        ("--database ledger.db", "--database cannot be opened"),
        ("--settle-after 30", "no span of time"),
        ("--settle-after 2d --prune-after 1d", "the longer one"),
        ("--period 1d --timezone Mars", "Mars is unknown"),
        ("--period 1d", "needs an OMMA with `flags_per_period`"),
        ("--take-over", "nothing to take over"),
        ("--import no_such_goals", "Check --import"),
    ],
)
def test_a_bad_option_is_named(plain, options, words, monkeypatch):
    monkeypatch.delenv("KERAS_EUM_TOKEN", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=words):
        main(["serve", str(plain), "--port=0", *options.split()])


def test_periods_begin_at_local_midnight_and_on_monday():
    zone = ZoneInfo("Europe/Paris")
    # The first of these is a Sunday of 25 hours.
    moments = ["2024-10-27T00:00", "2024-10-27T23:59", "2024-10-28T00:00", "2024-11-03T23:59"]
    seconds = [datetime.fromisoformat(one).replace(tzinfo=zone).timestamp() for one in moments]
    for length, expected in [(86_400, [0, 0, 1, 2]), (604_800, [0, 0, 1, 1])]:
        numbers = list(map(Period(length, zone).number, seconds))
        assert np.unique(numbers, return_inverse=True)[1].tolist() == expected
    through_the_change = seconds[0] + 300 * np.arange(60)
    assert set(np.diff(list(map(Period(300, zone).number, through_the_change)))) == {300_000}
