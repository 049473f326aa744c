"""From a dated table with amounts to a served OMMA, and to other goals without training."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import Constrained, Weighted
from tests.service.cases import Client
from tests.support import ROOT, Served, table

pytestmark = pytest.mark.slow
QUICK = {"hidden_units": 8, "max_epochs": 3, "learning_rate": 0.02, "random_state": 0}
MONEY = Weighted("recall", by="net amount")
CAPPED = Constrained(MONEY, at_most={"positive_rate": 0.15})
BY_ROWS = Constrained("recall", at_most={"positive_rate": 0.15})


def payments(seed):
    (x, y), rng = table("binary", 4000, seed), np.random.default_rng(seed + 9)
    frame = pd.DataFrame({"risk": x[:, 0], "net amount": rng.lognormal(3, 1.5, len(y))})
    frame["abroad"], frame["day"] = x[:, 1] > 0, np.datetime64("2024-01-01") + np.arange(4000) // 9
    return frame, np.where(y, "fraud", "ok")


(FRAME, Y), (NEW, Y_NEW) = payments(0), payments(1)


@pytest.fixture(scope="module")
def fitted():
    return EUMClassifier(CAPPED, pos_label="fraud", **QUICK).fit(FRAME, Y)


def money_caught(estimator, frame=NEW):
    options = {"pos_label": "fraud", "sample_weight": NEW["net amount"]}
    return metrics.recall_score(Y_NEW, estimator.predict(frame), **options)


def test_the_rule_weighs_by_a_column(fitted, tmp_path):
    by_rows = fitted.for_new_goal(BY_ROWS)
    assert money_caught(fitted) > money_caught(by_rows) + 0.15
    assert fitted.score(NEW, Y_NEW) == pytest.approx(money_caught(fitted), rel=1e-5)
    assert fitted.report_["positive_rate"]["holds"]
    decisions = fitted.predict(NEW) == "fraud"
    np.testing.assert_array_equal(fitted.decision_function(NEW) < 0, decisions)
    fitted.model_.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(NEW)[:, 0], decisions)


def test_online_and_served_with_the_tables_own_labels(fitted, tmp_path):
    online = pickle.loads(pickle.dumps(fitted)).online(recent_rows=500)
    eum.export_saved_model(online, tmp_path / "export")
    client, ids = Client(tmp_path / "export", f"sqlite:///{tmp_path}/ledger"), np.arange(4000)
    flags = client.decide(ids, **NEW.astype({"day": str}).to_dict("list"))["decisions"]
    client.feedback(ids, Y_NEW)
    caught = metrics.recall_score(Y_NEW == "fraud", flags, sample_weight=NEW["net amount"])
    assert client.get("/report")["recall_by_net_amount"]["value"] == pytest.approx(caught, rel=1e-5)
    assert caught > money_caught(fitted) - 0.01 and np.sum(flags) <= 605
    assert client.get("/decisions/0")["label"] == Y_NEW[0]
    assert "['ok', 'fraud']" in client.refused("/feedback", 400, ids=[0], labels=[1])


def test_another_goal_on_a_table_of_numbers(tmp_path):
    frame, new = (one.drop(columns="day") for one in (FRAME, NEW))
    first = EUMClassifier("f1", pos_label="fraud", folds=2, **QUICK).fit(frame, Y)
    before = first.predict(new)
    np.testing.assert_array_equal(first.for_new_goal("f1").predict(new), before)
    for arguments, options, words in [
        ([CAPPED, frame], {}, "kept none"),
        ([CAPPED], {"confidence": None}, r"for_new_goal\(utility, X\)"),
        ([CAPPED, new], {"confidence": None}, "must be the table of `fit`"),
    ]:
        with pytest.raises(ValueError, match=words):
            first.for_new_goal(*arguments, **options)
    second = first.for_new_goal(CAPPED, frame, confidence=None)
    decisions = second.predict(new) == "fraud"
    assert 0.145 < second.report_["positive_rate"]["value"] <= 0.15
    by_rows = first.for_new_goal(BY_ROWS, confidence=None)
    assert money_caught(second, new) > money_caught(by_rows, new) + 0.15
    served = Served(second.model_, tmp_path)("serving_default", features=new.to_numpy("float32"))
    np.testing.assert_array_equal(served["decisions"][:, 0], decisions)
    np.testing.assert_array_equal(first.predict(new), before)


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (FRAME.drop(columns="net amount"), "reads 'net amount'"),
        (FRAME.drop(columns="day").to_numpy("float64"), "must be a DataFrame"),
        (FRAME.assign(**{"net amount": -1.0}), "`net amount`.* -1"),
    ],
)
def test_a_column_that_cannot_weigh_is_named(frame, words):
    with pytest.raises(ValueError, match=words):
        EUMClassifier(CAPPED, pos_label="fraud").fit(frame, Y)


def test_too_few_rows_for_a_groups_floor_cost_no_training():
    def never_built(*sizes):
        pytest.fail("A network was built.")

    goal = Constrained("precision", at_least={Weighted("recall", by="abroad"): 0.95})
    with pytest.raises(ValueError, match="No rule can be shown"):
        EUMClassifier(goal, pos_label="fraud", model=never_built).fit(FRAME[:600], Y[:600])


def test_an_old_pickle_asks_for_a_new_fit():
    old = pickle.loads((ROOT / "tests/releases/0.2.0/estimator.pickle").read_bytes())
    with pytest.raises(ValueError, match="Fit again"):
        old.online()
