"""Exact tests and hard caps follow from what a utility declares, and not from its name."""

import numpy as np
import pytest

import keras_eum as eum
from keras_eum.utilities import Confusion, Constrained
from keras_eum.utilities._lookup import NAMED
from tests.support import stream

RATES = [name for name, utility in NAMED.items() if utility._rate()]


def renamed(name, to):
    utility = eum.utilities.get(name)
    utility.name = to
    return utility


@pytest.mark.parametrize("name", RATES)
def test_a_declared_rate_is_the_utilitys_value_and_moves_as_declared(name, rng):
    kind, cells = NAMED[name]._rate(), rng.dirichlet(np.ones(4), 200)

    def value(cells):
        named = dict(zip(("tp", "fp", "fn", "tn"), cells.T[..., None], strict=True))
        return np.asarray(NAMED[name](Confusion(**named, task="binary")))

    hits, misses = (cells[:, side].sum(axis=1) for side in (kind.hits, kind.misses))
    hits *= 1 + kind.doubles_hits
    np.testing.assert_allclose(value(cells), hits / (hits + misses), atol=1e-4)
    moved = cells[:, 2:] * rng.random((200, 2))
    rises = set(value(cells + np.c_[moved, -moved]) > value(cells))
    either = kind.rises_with_flags is None or name == "precision"
    assert rises == ({True, False} if either else {kind.rises_with_flags})


def test_a_name_changes_no_guarantee_and_no_interval():
    p, y = stream("binary", 1000)
    plain, other = (
        eum.decisions.tune_thresholds(Constrained("precision", at_least=[(one, 0.8)]), y, p)
        for one in ("recall", renamed("recall", "caught"))
    )
    assert other.thresholds() == plain.thresholds()
    assert eum.report(renamed("recall", "caught"), y, p > 0.3)["caught"]["exact"]
    assert not eum.report(renamed("g_mean", "jaccard"), y, p > 0.3)["jaccard"]["exact"]


@pytest.mark.slow
def test_a_cap_of_another_name_holds_at_every_row():
    goal = Constrained("recall", at_most=[(renamed("positive_rate", "workload"), 0.05)])
    decisions = eum.layers.OMMA(goal).decide(np.linspace(0.5, 1, 400)).numpy()
    assert (np.cumsum(decisions) <= 0.05 * np.arange(1, 401) + 5).all()
