"""Feedback and merges that come twice, or from elsewhere, change nothing."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_eum as eum
from keras_eum.layers import OMMA
from tests.online.cases import TENTH, scores_and_labels
from tests.support import Served, cells, counts_in, parts_of

P, Y = scores_and_labels(4000)


def decided(omma, rows=slice(None)):
    """What `feedback` takes, for any of those rows."""
    decisions, receipt = (one.numpy() for one in omma.decide(P[rows], return_receipt=True))
    whole = {"y_true": Y[rows], "probabilities": P[rows], "decisions": decisions}

    def echo(places=slice(None), *, receipts=True):
        parts = whole | ({"receipt": receipt} if receipts else {})
        return {name: part[places] for name, part in parts.items()}

    return echo


def refused(omma, message, **feedback):
    before = omma.get_state()
    with pytest.raises(ValueError, match=message):
        omma.feedback(**feedback)
    np.testing.assert_array_equal(omma.get_state(), before)


def test_with_receipts_each_row_counts_once_however_a_queue_batches_it():
    omma = OMMA("f1")
    echo, start = decided(omma, slice(200)), omma.get_state()

    @given(st.lists(st.lists(st.integers(0, 199), min_size=2, max_size=80), max_size=6))
    def check(deliveries):
        omma.set_state(start)
        for places in deliveries:
            omma.feedback(**echo(places))
        once = echo(np.array(sorted(set().union(*deliveries)), int))
        expected = cells(once["y_true"][:, None], once["decisions"]).sum(1)
        np.testing.assert_array_equal(counts_in(omma.get_state(), 1)[0], expected)
        assert omma.report()["awaiting_labels"] == 200 - len(once["y_true"])

    check()


def test_a_repeat_is_known_by_its_receipt_alone():
    omma = OMMA("f1")
    echo = decided(omma, slice(200))
    omma.feedback(**echo(slice(100)))
    before = omma.get_state()
    omma.feedback(**echo(slice(100)) | {"probabilities": P[:100].round(3)})
    np.testing.assert_array_equal(omma.get_state(), before)


def test_each_label_of_a_row_counts_once_whichever_come_together():
    omma = OMMA("f1_macro", task="multilabel", ignore_class=-1)
    p, y = P[:90].reshape(30, 3), Y[:90].reshape(30, 3).astype(int)
    decisions, receipt = (one.numpy() for one in omma.decide(p, return_receipt=True))
    start = omma.get_state()
    parts = st.tuples(st.integers(0, 29), st.tuples(*[st.booleans()] * 3))

    @given(st.lists(st.lists(parts, min_size=2, max_size=40), max_size=4))
    def check(deliveries):
        omma.set_state(start)
        came = np.zeros(y.shape, bool)
        for delivery in deliveries:
            at, shown = map(np.array, zip(*delivery, strict=True))
            echoed = {"probabilities": p[at], "decisions": decisions[at], "receipt": receipt[at]}
            omma.feedback(np.where(shown, y[at], -1), **echoed)
            np.logical_or.at(came, at, shown)
        labelled, pending = counts_in(omma.get_state(), 3)
        np.testing.assert_array_equal(labelled, (cells(y, decisions) * came).sum(1))
        np.testing.assert_allclose(pending.sum(0), (~came).sum(0), atol=1e-6)

    check()


def test_rows_that_came_without_a_label_are_no_repeats():
    omma = OMMA("f1", ignore_class=-1)
    echo = decided(omma)
    omma.feedback(**echo() | {"y_true": np.where(np.arange(4000) < 2000, Y, -1)})
    omma.feedback(**echo() | {"y_true": np.where(np.arange(4000) < 2000, -1, Y)})
    assert counts_in(omma.get_state(), 1)[0].sum() == 4000


def test_a_call_longer_than_the_memory():
    omma = OMMA("f1")
    echo = decided(omma)
    omma.feedback(**echo(slice(1500)))
    before, again = omma.get_state(), echo(slice(1500))
    omma.feedback(**again | {"receipt": np.nextafter(again["receipt"], 0), "y_true": ~Y[:1500]})
    np.testing.assert_array_equal(omma.get_state(), before)
    refused(omma, "some had their labels before", **echo(slice(1, 1500)))


def test_without_receipts_a_repeat_is_refused():
    omma = OMMA("f1")
    echo = decided(omma)
    omma.feedback(**echo(slice(50), receipts=False))
    refused(omma, "has come before", **echo(slice(50), receipts=False))
    flagged = 50 + np.flatnonzero(echo(slice(50, None))["decisions"])
    omma.feedback(**echo(flagged, receipts=False))
    refused(omma, "than await labels", **echo(flagged[:1], receipts=False))
    assert omma.report()["rows"] == 4000


def test_rows_that_tie_or_are_decided_again_are_no_repeats():
    omma, ties = OMMA("f1"), np.tile([0.9, 0.01], 10)
    decisions = [omma.decide(ties) for _ in range(3)]
    for own in decisions:
        omma.feedback(ties > 0.5, probabilities=ties, decisions=own)
    for _ in range(3):
        omma.feedback(**decided(omma, slice(20))(receipts=False))
    assert (omma.report()["rows"], omma.report()["awaiting_labels"]) == (120, 0)


def test_foreign_receipts_and_old_feedback_are_refused():
    omma = OMMA("f1")
    old = decided(omma, slice(100))
    for receipt in (101.0, 0.0, np.nan):
        refused(omma, "never issued", **old(slice(2)) | {"receipt": np.full((2, 1), receipt)})
    omma.restart_count()
    new = decided(omma, slice(100, 1000))
    refused(omma, "expect_labels=False", **old(receipts=False))
    omma.feedback(**old())
    assert not counts_in(omma.get_state(), 1)[0].any()
    omma.feedback(**new(slice(10), receipts=False))
    omma.restart_count(expect_labels=False)
    omma.feedback(**decided(omma, slice(7))(receipts=False))
    assert counts_in(omma.get_state(), 1)[0].sum() == 7


@pytest.mark.slow
def test_no_feedback_buys_or_costs_a_flag():
    omma = OMMA(TENTH)
    echo = decided(omma)
    saved = parts_of(omma.get_state()).saved
    assert saved == pytest.approx(400 - echo()["decisions"].sum())
    omma.feedback(**echo(np.flatnonzero(echo()["decisions"]), receipts=False))
    others = echo(np.flatnonzero(echo()["decisions"] == 0))
    omma.feedback(**others)
    omma.feedback(**others)
    assert parts_of(omma.get_state()).saved == saved


def test_a_merge_counts_each_row_once():
    first, second = (OMMA("f1", num_labels=1) for _ in range(2))
    common = first.get_state()
    echoes = decided(first, slice(2000)), decided(second, slice(2000, None))
    refused(second, "than await labels", **echoes[0](receipts=False))
    states = [first.get_state(), second.get_state()]
    merged = eum.merge_states(common, states)
    for again in ([merged, merged], [merged, states[1]], [states[0], np.nextafter(states[0], 0)]):
        with pytest.raises(ValueError, match=r"merge's result|again"):
            eum.merge_states(common, again)
    first.set_state(merged)
    for echo in echoes:  # whose receipts have the same clocks
        first.feedback(**echo())
    assert (first.report()["rows"], first.report()["awaiting_labels"]) == (4000, 0)


def test_feedback_to_a_replica_that_decided_nothing_is_not_merged():
    first, second = (OMMA("f1", num_labels=1) for _ in range(2))
    common = first.get_state()
    second.feedback(**decided(first)(receipts=False))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"`states\[1\]` took feedback before"):
            eum.merge_states(common, [first.get_state(), second.get_state()])
        second.decide(P[:100])


def test_receipts_of_an_earlier_release_may_be_those_of_two_replicas():
    replicas = [OMMA("f1", num_labels=1) for _ in range(2)]
    common, omma = replicas[0].get_state(), replicas[0]
    echoes = [decided(one, slice(300 * i, 300 * i + 300))() for i, one in enumerate(replicas)]
    omma.set_state(eum.merge_states(common, [one.get_state() for one in replicas]))
    for echo in echoes * 2:
        omma.feedback(**echo | {"receipt": np.arange(1.0, 301)[:, None]})
    assert counts_in(omma.get_state(), 1)[0].sum() == 600


@pytest.mark.parametrize("shown", [1, 99])
def test_rows_with_ignored_labels_are_remembered_and_wait_once(shown, rng):
    p = rng.random((200, 100)).astype("float32")
    omma, y = OMMA("f1_macro", task="multilabel", ignore_class=-1), 1 * (rng.random(p.shape) < p)
    decisions, receipt = (one.numpy() for one in omma.decide(p, return_receipt=True))
    first = np.where(np.arange(100) < shown, y, -1)
    for labels, at in [(first, slice(100)), (first, slice(50, 150)), (y, slice(5)), (y, slice(5))]:
        omma.feedback(labels[at], probabilities=p[at], decisions=decisions[at], receipt=receipt[at])
    assert counts_in(omma.get_state(), 100)[0].sum() == 5 * 100 + 145 * shown
    assert omma.report()["awaiting_labels"] == 50


def test_an_export_refuses_a_state_whose_feedback_it_could_not_take(tmp_path):
    omma = OMMA("f1", num_labels=1)
    served = Served(omma, tmp_path)
    decided(omma, slice(100))
    omma.restart_count()
    with pytest.raises(tf.errors.InvalidArgumentError, match="receipts=True"):
        served("set_state", state=omma.get_state())


@pytest.mark.slow
def test_replicas_divide_the_flags_that_were_saved():
    omma, flags, rows = OMMA(TENTH, num_labels=1), 0, 0
    common = eum.merge_states(omma.get_state(), [omma.get_state()] * 8)
    for level in [0.01] * 4 + [0.9] * 4:
        states = []
        for replica in range(8):
            omma.set_state(common)
            p = (
                level
                * (1 - P[replica * 250 :][:250] / 10)
                * (np.arange(250)[:, None] % 20 == 0 if level < 0.5 else 1)
            )
            flags, rows = flags + omma.decide(p).numpy().sum(), rows + 250
            states.append(omma.get_state())
        common = eum.merge_states(common, states)
        assert flags <= 0.1 * rows + 5
    assert flags > 0.09 * rows
