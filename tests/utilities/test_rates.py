"""Exact tests and hard caps follow from which rate a utility is, and not from its name."""

import numpy as np
import pytest
from keras import ops
from scipy import stats

import keras_eum as eum
from keras_eum.utilities import Confusion, Constrained
from keras_eum.utilities._lookup import NAMED
from tests.support import stream

RATES = [name for name, utility in NAMED.items() if utility._rate() and "_m" not in name]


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


def flagged(c):
    return ops.mean(c.tp + c.fp)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_users_own_flagged_share_gets_the_exact_interval(task):
    p, y = stream("binary", 500)
    decisions = (p[:, 0] > 0.3).astype(int)
    found = eum.report(lambda c: c.tp[-1] + c.fp[-1], y, decisions, task=task)["utility"]
    wanted = stats.binomtest(int(decisions.sum()), 500).proportion_ci()
    assert found["exact"] and (found["low"], found["high"]) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "nearly",
    [
        lambda c: flagged(c) * 1.001,
        lambda c: flagged(c) + 1e-6,
        lambda c: ops.where(flagged(c) > 1e-3, flagged(c), 0),
    ],
)
def test_a_function_that_is_nearly_the_flagged_share_is_not_taken_for_it(nearly):
    p, y = stream("binary", 500)
    assert not eum.report(nearly, y, p > 0.3)["utility"]["exact"]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "columns"), [("binary", 1), ("multilabel", 3)])
def test_a_cap_on_a_users_own_flagged_share_holds_at_every_row(task, columns):
    goal = Constrained("recall" if columns == 1 else "recall_micro", at_most=[(flagged, 0.05)])
    p = np.linspace(0.5, 1, 400 * columns).reshape(400, columns)
    flags = eum.layers.OMMA(goal, task=task).decide(p).numpy().mean(axis=1)
    assert flags.sum() > 10 and (np.cumsum(flags) <= 0.05 * np.arange(1, 401) + 5).all()
