"""`flags_per_period`."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import keras_eum as eum
from keras_eum.layers import OMMA
from keras_eum.utilities import Constrained, Weighted
from tests.online.cases import scores_and_labels
from tests.support import Served

DAYS = np.repeat(np.arange(20_000, 20_040), np.random.default_rng(0).poisson(500, 40))
P, Y = scores_and_labels(len(DAYS))


def share_of_the_best(worth, decisions):
    """From the third day on, when the layer knows how long one is."""
    assert np.bincount(DAYS, decisions[:, 0]).max() == 15
    days = [day == DAYS for day in np.unique(DAYS)[2:]]
    caught = sum(worth[day] @ decisions[day, 0] for day in days)
    return caught / sum(np.sort(worth[day])[-15:].sum() for day in days)


def test_it_is_never_exceeded():
    omma = OMMA("recall", flags_per_period=3, num_labels=1)
    spells = st.tuples(st.sampled_from([0, 0.5, 1]), st.integers(2, 40), st.integers(-1, 2))

    @given(st.lists(spells, min_size=1, max_size=8))
    def check(spells):
        omma.reset_state()
        day, days, flags = 10, [], []
        for level, rows, later in spells:
            day += later
            flags += list(omma.decide(np.full(rows, level), period=[day] * rows).numpy())
            days += [day] * rows
            omma.restart_count()
        assert np.bincount(days, flags).max() <= 3

    check()


def test_it_is_spent_on_the_best_rows_however_they_are_batched():
    omma = OMMA("recall", flags_per_period=15)
    decisions = omma.decide(P, period=DAYS).numpy()
    assert share_of_the_best(P[:, 0], decisions) > 0.95
    budget, today = omma.report()["budget"], decisions[DAYS[-1] == DAYS].sum()
    assert budget == {"allowed": 585, "unspent": 585 - decisions.sum() + today, "left": 15 - today}
    omma.reset_state()
    parts = [omma.decide(P[at], period=DAYS[at]) for at in np.array_split(np.arange(len(P)), 31)]
    np.testing.assert_array_equal(np.concatenate(parts), decisions)


@pytest.mark.slow
def test_with_amounts(rng):
    amount = rng.lognormal(4, 1, len(P))
    omma = OMMA(Weighted("recall", by="amount"), flags_per_period=15)
    decisions = omma.decide(P, context={"amount": amount}, period=DAYS).numpy()
    assert share_of_the_best(P[:, 0] * amount, decisions) > 0.93


@pytest.mark.slow
def test_beside_a_floor():
    goal, (p, y) = Constrained("recall", at_least={"precision": 0.8}), scores_and_labels(80_000)
    days = np.arange(len(y)) // 500
    decisions = OMMA(goal, flags_per_period=15).replay(p[:, 0], y, period=days).numpy()
    assert np.bincount(days, decisions).max() <= 15 and decisions.sum() > 1000
    assert metrics.precision_score(y, decisions) > 0.79


def test_a_mistyped_period_and_stragglers_disturb_no_other_day():
    omma, days = OMMA("recall", flags_per_period=15), DAYS.copy()
    days[5250] += 9000
    days[np.flatnonzero(np.diff(DAYS))[::3] + 5] -= 1
    decisions = omma.decide(P, period=days).numpy()[:, 0]
    assert np.bincount(days, decisions).max() == 15
    omma.reset_state()
    assert P[:, 0] @ decisions > 0.98 * P[:, 0] @ omma.decide(P, period=DAYS).numpy()[:, 0]


def test_many_mistyped_periods_close_no_day():
    omma = OMMA("recall", flags_per_period=15)
    omma.decide(P[DAYS < 20_004], period=DAYS[DAYS < 20_004])
    omma.decide(np.full(20, 0.01), period=1_700_000_000 + np.arange(20))
    assert 10 <= omma.decide(P[:500], period=np.full(500, 20_004)).numpy().sum() <= 15


def test_mistakes_are_named_and_change_nothing():
    omma = OMMA("recall", flags_per_period=15)
    omma.decide(np.ones(9), period=np.arange(3, 12))
    state = omma.get_state()
    for call, message in [
        (lambda: omma.decide(P[:2]), "needs each row's `period`"),
        (lambda: omma.decide(P[:2], period=[3, 4]), "`period` is closed.* Received: 3"),
        (lambda: omma.decide(P[:2], period=[12, 4]), "`period` is closed.* Received: 4"),
        (lambda: omma.decide(P[:2], period=[11, 11.5]), "whole numbers"),
        (lambda: omma.decide(P[:2], period=[4, 5, 6]), "`period` does not fit"),
        (lambda: omma.freeze(), "No fixed rule"),
        (lambda: omma(P[:2]), "counts nothing cannot keep"),
        (lambda: eum.merge_states(state, [state]), "spend in full"),
        (lambda: OMMA("f1").decide(P[:2], period=[1, 1]), "no `flags_per_period`"),
        (
            lambda: OMMA("f1_macro", task="multilabel", num_labels=3, flags_per_period=1),
            "3 columns",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(omma.get_state(), state)


@pytest.mark.slow
def test_in_a_model_and_its_export(tmp_path):
    inputs = {"p": keras.Input((1,), name="p"), "day": keras.Input((), dtype="int64", name="day")}
    omma = OMMA("recall", flags_per_period=15, stateful=True)
    model = keras.Model(inputs, omma({"probabilities": inputs["p"], "period": inputs["day"]}))
    served, rows = Served(model, tmp_path), {"p": P[:2000], "day": DAYS[:2000]}
    expected = OMMA("recall", flags_per_period=15).decide(P[:2000], period=DAYS[:2000])
    answer = served("decide", **rows)
    np.testing.assert_array_equal(answer["decisions"], expected)
    np.testing.assert_array_equal(model.predict(rows, batch_size=500, verbose=0), expected)
    served("feedback", labels=Y[:2000, None].astype("float32"), **answer)
    assert served("report")["awaiting_labels"] == 0
