import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import keras_eum as eum
from tests.support import ROOT, Served, network, table

QUICK = {"folds": 2, "max_epochs": 2, "learning_rate": 0.05, "seed": 0, "verbose": 0}
FLOOR = eum.utilities.Constrained("precision", at_least={"recall": 0.8})
X, Y = table("binary", 2000)
FRAME = pd.DataFrame(X, columns=list("abcde"))


@pytest.fixture(scope="module")
def fitted():
    return eum.fit(FLOOR, lambda: network("binary"), FRAME, Y, confidence=None, **QUICK)


def test_it_is_the_model_with_a_warm_omma_that_counts_afresh(fitted, tmp_path):
    by_hand = eum.layers.OMMA(FLOOR, half_life=5000)
    by_hand.replay(fitted.probabilities, fitted.labels)
    by_hand.restart_count()
    online = fitted.online(half_life=5000)
    np.testing.assert_array_equal(online.layers[2].get_state(), by_hand.get_state())
    assert (
        online.layers[2].report()["rows"] == 0 and fitted.online().layers[2] is not online.layers[2]
    )
    probabilities = fitted.model.layers[1](fitted.model.layers[0](X))
    np.testing.assert_array_equal(
        online.predict(FRAME[list("edcba")], verbose=0), by_hand(probabilities)
    )
    served = Served(online, tmp_path)("decide", features=X)
    np.testing.assert_array_equal(served["decisions"], by_hand.decide(probabilities))


def test_rows_sorted_by_class_or_weighted_warm_it_as_their_stream_would(fitted):
    def threshold(rows, weights=None):
        parts = {name: getattr(fitted, name)[rows] for name in ("probabilities", "labels", "rows")}
        return (
            replace(fitted, **parts, _weights=weights).online(utility="f1").layers[2].thresholds()
        )

    mixed, thinned = (
        threshold(np.arange(2000)),
        np.flatnonzero((Y == 1) | (np.arange(2000) % 4 == 0)),
    )
    assert threshold(np.argsort(Y)) == pytest.approx(mixed, abs=0.01)
    assert threshold(thinned, 4.0 - 3 * Y[thinned, None]) == pytest.approx(mixed, abs=0.02)
    assert abs(threshold(thinned) - mixed) > 0.05


def test_a_budget_in_rows_is_refused_with_a_remedy_that_works(fitted):
    with pytest.raises(ValueError, match=r"for_new_goal\(flags_per_period=3\)"):
        fitted.online(flags_per_period=3)
    omma = fitted.online().layers[-1].for_new_goal(flags_per_period=3)
    assert omma.decide(np.ones(50), period=np.zeros(50)).numpy().sum() in (1, 2, 3)


@pytest.mark.slow
def test_a_budget_and_ignored_labels_carry_over():
    x, y = table("multilabel", 400)
    y[::7, 0] = -1
    options = {"task": "multilabel", "top_k": 2, "ignore_class": -1, **QUICK}
    online = eum.fit("f1_macro", lambda: network("multilabel"), x, y, **options).online()
    omma = online.layers[2]
    assert (np.sum(online(x), axis=1) == 2).all() and omma.ignore_class == -1
    assert omma.report()["rows"] == 0


@pytest.mark.slow
def test_a_pickle_keeps_its_goal_or_asks_for_it(fitted):
    state = pickle.loads(pickle.dumps(fitted)).online().layers[2].get_state()
    np.testing.assert_array_equal(state, fitted.online().layers[2].get_state())
    stored = (ROOT / "tests" / "releases" / "0.2.0" / "results" / "fitted.pickle").read_bytes()
    for pickled in (stored, pickle.dumps(replace(fitted, _goal={"utility": lambda c: c.tp}))):
        with pytest.raises(ValueError, match=r"online\(utility=...\)"):
            pickle.loads(pickled).online()
        assert 0.1 < pickle.loads(pickled).online(utility="f1").layers[2].thresholds()[0] < 0.5
