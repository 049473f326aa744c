"""Which rows the estimator holds out."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn import model_selection as selection

from keras_eum._fit import plans
from keras_eum._tables import ensemble
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import Constrained
from tests.support import table

X, Y = table("binary", 2000)
FRAME = pd.DataFrame({"a": X[:, 0], "day": np.datetime64("2024-01-01") + np.arange(2000) // 20})
FLOOR, ROWS = Constrained("precision", at_least={"recall": 0.6}), np.arange(2000)
UNIX, RUNS = 1_700_000_000, ROWS % 400 > 300
DAYS = ["2024-01-01", "2024-02-01", "2024-03-01"]


@pytest.fixture
def splits(monkeypatch):
    """As `fit` plans them, without training."""

    def stop(_, plan, context):
        raise StopIteration([[one and one.rows for one in split] for split in plan.splits])

    def planned(goal, frame=FRAME, y=Y, folds="auto", **given):
        with pytest.raises(StopIteration) as stopped:
            EUMClassifier(goal, folds=folds, random_state=0).fit(frame, y, **given)
        return stopped.value.value

    monkeypatch.setattr(plans, "check_certifiable", stop)
    return planned


def test_a_sorted_table_has_its_latest_rows_held_out(splits):
    ((train, held_out, apart),) = splits(FLOOR)
    assert [one[0] for one in (train, held_out, apart)] == [0, 1280, 1600]
    np.testing.assert_array_equal(np.r_[train, held_out, apart], ROWS)
    np.testing.assert_array_equal(splits("f1", FRAME[::-1], Y[::-1])[0][1], ROWS[:400])
    assert splits("f1", FRAME.sample(frac=1, random_state=0))[0][1].min() < 100


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.set_index("day"),
        FRAME.set_index("day").to_period("D"),
        FRAME.astype({"day": str}).set_index("day"),
        FRAME.assign(day=FRAME.day.dt.date).set_index([ROWS % 7, "day"]),
        FRAME.assign(day=1_700_000_000 + ROWS),
        FRAME.assign(day=np.where(ROWS % 300 == 7, ROWS, 1_700_000_000 + 601 * ROWS)),
        FRAME.assign(day=(1_700_000_000 + ROWS) * 10**9),
        FRAME.assign(day=(UNIX + ROWS // 10 * 601) * 10**9),
        FRAME.assign(day=UNIX + ROWS / 50),
        FRAME.assign(day=pd.date_range("2015", periods=2000).strftime("%Y%m%d").astype(int)),
        FRAME.assign(day=FRAME.day.dt.strftime("%Y%m%d%H%M%S").astype(int)),
        FRAME.assign(day=FRAME.day.dt.strftime("%Y%m%d").astype(int)),
        FRAME.assign(day=FRAME.day.astype("M8[s]").astype(int)),
        FRAME.assign(day=FRAME.day.dt.strftime("%d%b%Y")),
        FRAME.assign(day=FRAME.day.astype(str).mask(ROWS % 10 == 3, "9999-12-31")),
        FRAME.assign(day=[f"2024-0{1 + min(row // 800, 2)}" for row in ROWS]),
    ],
)
def test_the_order_shows_however_the_time_is_written(splits, frame):
    np.testing.assert_array_equal(splits("f1", frame)[0][1], ROWS[1600:])


@pytest.mark.parametrize(
    "prices", [ROWS * 10**6 + 500_000_007, ROWS // 2 * 10**6 + 10**9, ROWS * 600.01 + 650_000]
)
def test_sorted_prices_are_no_times(splits, prices):
    assert splits("f1", FRAME.assign(day=prices))[0][1].min() < 100


@pytest.mark.parametrize("ids", [10**9 + ROWS, 10**9 + 10 * ROWS, 202401130000 + ROWS])
def test_a_long_id_is_no_time_where_rows_are_sorted_by_label(splits, ids):
    frame = FRAME.assign(day=ids)
    with pytest.warns(UserWarning, match="numbers the rows"):
        assert splits("f1", frame, np.sort(Y))[0][1].min() < 100
    assert splits("f1", frame.set_index("day"), np.sort(Y))[0][1].min() < 100


@pytest.mark.parametrize(
    "clock", [UNIX + 600 * ROWS, UNIX + np.cumsum(ROWS**2 % 1193 + 1), 1000 * UNIX + 20 * ROWS]
)
def test_unix_time_is_a_time_though_labels_come_in_a_few_runs(splits, clock):
    frame = FRAME.assign(day=clock)
    with pytest.warns(UserWarning, match="not used"):
        np.testing.assert_array_equal(splits("f1", frame, RUNS)[0][1], ROWS[1600:])
    np.testing.assert_array_equal(splits("f1", frame.set_index("day"), RUNS)[0][1], ROWS[1600:])


@pytest.mark.parametrize("y", [RUNS, np.sort(Y.reshape(2, -1)).ravel()])
def test_seconds_or_ids_are_refused_where_it_matters_which(splits, y):
    frame = FRAME.assign(day=UNIX + ROWS)
    with pytest.raises(ValueError, match=f"Column 'day' .* or an id.*Received: {UNIX}"):
        splits("f1", frame, y)
    with pytest.raises(ValueError, match=r"The index .* or an id"):
        splits("f1", frame.set_index("day"), y)
    assert len(splits("f1", frame.set_index("day"), y, selection.StratifiedKFold(3))) == 3
    dated = frame.assign(day=pd.to_datetime(frame.day, unit="s"))
    assert splits("f1", dated, RUNS)[0][1].min() > 1500


@pytest.mark.parametrize("sizes", [(1700, 150, 150), (20, 20, 1960), (1990, 5, 5)])
def test_a_few_uneven_dates_do_not_starve_a_part(splits, sizes):
    with pytest.warns(UserWarning, match="too many of them have one date"):
        (train, held_out, apart), *_ = splits(FLOOR, FRAME.assign(day=np.repeat(DAYS, sizes)))
    assert len(train) > 1200 and min(len(held_out), len(apart)) > 300


@pytest.mark.parametrize(("kind", "first"), [({}, 0), ({"shop": "web"}, 0), ({}, 10**9)])
def test_a_row_number_hides_no_copy(splits, rng, kind, first):
    rows = rng.permutation(np.r_[ROWS, np.flatnonzero(Y).repeat(3)])
    frame = pd.DataFrame(X[rows]).add_prefix("x").assign(**kind)
    with pytest.warns(UserWarning, match="numbers the rows"):
        train, held_out, _ = splits("f1", frame.assign(id=first + frame.index), Y[rows])[0]
    np.testing.assert_array_equal(np.sort(rows[np.r_[train, held_out]]), ROWS)


@pytest.mark.slow
def test_an_effect_that_turns_round_is_named():
    frame = FRAME.assign(a=(Y + FRAME.a / 10) * np.where(ROWS < 1600, 1, -1) + (ROWS >= 1600))
    with pytest.raises(ValueError, match="reversed on the held-out ones"):
        EUMClassifier("f1", blend=False, max_epochs=2, random_state=0).fit(frame, Y)


@pytest.mark.slow
def test_networks_that_rank_backwards_leave_it_to_the_trees(monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(ensemble, "ranks_backwards", lambda *_: next(verdicts))
    fitted = EUMClassifier("f1", max_epochs=1, learning_rate=1e-9, random_state=0).fit(FRAME, Y)
    expected = metrics.f1_score(Y[1600:], fitted.model_.predict(FRAME[1600:]))
    assert fitted.report_["f1"]["value"] == pytest.approx(expected) and expected > 0.5
    assert len(fitted.validation_scores_) == 1


def test_a_class_of_the_latest_rows_alone_is_refused(splits):
    with pytest.raises(ValueError, match=r"`classes_\[2\]` has all of its 99 rows"):
        splits("f1_macro", y=np.where(ROWS > 1900, 2, Y))


@pytest.mark.parametrize("groups", [ROWS % 20, np.where(ROWS > 1995, 99, ROWS * 7 % 83)])
def test_groups_that_last_through_the_period_are_held_out_whole(splits, groups):
    with pytest.warns(UserWarning, match="`groups` last through"):
        (train, held_out, _), *_ = splits("f1", groups=groups)
    assert 300 < len(held_out) < 500 and not set(groups[train]) & set(groups[held_out])


@pytest.mark.parametrize(("every", "asked", "folds"), [(2, "auto", 3), (10, "auto", 5), (2, 5, 5)])
def test_no_more_folds_train_than_the_rule_needs(splits, every, asked, folds):
    assert len(splits("f1", X, ROWS % every == 0, folds=asked)) == folds


def test_no_group_is_split_in_time(splits, rng):
    groups = (ROWS + rng.integers(200, size=2000)) // 50
    ((train, held_out, _),) = splits("f1", groups=groups)
    assert groups[train].max() < groups[held_out].min() and 300 < len(held_out) < 500


@pytest.mark.parametrize(
    "splitter",
    [
        selection.TimeSeriesSplit(3, gap=50),
        selection.PredefinedSplit((ROWS > 1500) - 1),
        selection.StratifiedKFold(3, shuffle=True, random_state=0),
        [(ROWS[500:], ROWS[:500])],
    ],
)
def test_any_splitter(splits, splitter):
    expected = list(selection.check_cv(splitter).split(FRAME, Y))
    for own, theirs in zip(splits("f1", folds=splitter), expected, strict=True):
        np.testing.assert_equal(own[:2], theirs)
    found = splits(FLOOR, folds=splitter)
    left = [one for one in expected if len(np.setdiff1d(one[1], found[0][2]))]
    for (train, held_out, apart), theirs in zip(found, left, strict=True):
        np.testing.assert_equal([train, held_out], [np.setdiff1d(one, apart) for one in theirs])
        assert apart.min() > held_out.max() or theirs[0].max() > theirs[1].min()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"y": ROWS < 100}, "order of time leaves only one class"),
        ({"folds": selection.KFold(), "groups": ROWS % 9}, "GroupKFold"),
        ({"folds": selection.KFold(), "validation_data": (FRAME, Y)}, "Drop one"),
        ({"validation_data": (FRAME, Y + 1)}, "has the class 2"),
    ],
)
def test_what_cannot_work_is_named(splits, options, words):
    with pytest.raises(ValueError, match=words):
        splits("f1", **options)


@pytest.mark.slow
def test_validation_data_tunes_the_rule():
    y = np.where(Y, "fraud", "ok")
    estimator = EUMClassifier("f1", pos_label="fraud", hidden_units=8, max_epochs=3, random_state=0)
    estimator.fit(FRAME[:1500], y[:1500], validation_data=(FRAME[1500:][["day", "a"]], y[1500:]))
    expected = metrics.f1_score(y[1500:], estimator.predict(FRAME[1500:]), pos_label="fraud")
    assert estimator.report_["rows"] == 500
    assert estimator.report_["f1"]["value"] == pytest.approx(expected) and expected > 0.55


@pytest.mark.slow
def test_a_row_that_is_held_out_twice_counts_once():
    folds = selection.ShuffleSplit(2, test_size=0.6, random_state=0)
    fitted = EUMClassifier("f1", folds=folds, hidden_units=8, max_epochs=1).fit(X, Y)
    assert fitted.report_["rows"] == len(np.union1d(*(own for _, own in folds.split(X))))
