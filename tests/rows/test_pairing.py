"""Labels of pandas, gaps and masks reach every entry point."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import keras_eum as eum
from keras_eum._rows.pairing import check_paired, in_column_order
from keras_eum.sklearn import EUMClassifier, make_scorer
from tests.support import score, stream

TAGS = list("abcd")


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        ([0, 1, 2], [2, 0, 1], True),
        (["a", "b", "c"], ["b", "c", "d"], False),
        ([4, 2, 3], [5, 2, 4], False),
        ([4, 3, 2], [2, 3, 5], True),
        ([(1, "a"), (1, "b")], [(1, "b"), (1, "a")], True),
        ([5, 5, 7], [5, 7, 5], True),
        ([7, 1, 4], [0, 1, 2], False),
        ([7, 1, 4], [7, 1, 4], False),
        (["a", "b"], [8, 9], False),
    ],
)
def test_indexes_that_pair_rows_otherwise_are_refused(first, second, is_refused):
    given = {"x": {"rows": pd.Series(0, pd.Index(first))}, "y": pd.Series(0, pd.Index(second))}
    if is_refused:
        with pytest.raises(ValueError, match=r"`x\['rows'\]` and `y` disagree"):
            check_paired(**given)
    else:
        assert check_paired(**given) is None


def test_tags_in_another_order_are_aligned():
    p, y = (pd.DataFrame(part, columns=TAGS) for part in stream("multilabel"))
    options, decided = {"task": "multilabel"}, p > 0.3

    def figures(y):
        calibration = eum.layers.Calibration(**options)
        calibration.adapt(p, y)
        return [
            eum.report("f1_macro", y, decided, **options)["f1_macro"]["value"],
            score("f1_macro", y, p, 1 + y * 1.0, **options),
            eum.decisions.tune_thresholds("f1_macro", y, p, **options).thresholds(),
            eum.layers.OMMA("f1_macro", **options).replay(p, y).numpy(),
            calibration.get_weights(),
        ]

    found = figures(y[TAGS[::-1]])
    np.testing.assert_equal(found, figures(y))
    assert found[0] == pytest.approx(metrics.f1_score(y, decided, average="macro"))


@pytest.mark.parametrize(
    ("columns", "wanted", "order"),
    [
        (["b", "id", "a"], ["a", "b"], ["a", "b"]),
        (["p_b", "p_a"], ["a", "b"], ["p_b", "p_a"]),
        (["a", "other"], ["a", "b"], ["a", "other"]),
        (["other", "a"], ["a", "b"], None),
        (["a"], ["a", "b"], None),
        ([1, 0], ["0", "1"], None),
        ([1, 2], ["0", "1"], [1, 2]),
    ],
)
def test_columns_are_matched_by_name_or_refused(columns, wanted, order):
    frame = pd.DataFrame(0, [0], columns)
    if order:
        assert list(in_column_order("x", {"k": frame}, {"k": wanted})["k"]) == order
    else:
        with pytest.raises(ValueError, match="The columns of `x` must be"):
            in_column_order("x", frame, wanted)


def test_a_gap_in_a_nullable_column_is_named():
    p, y = stream("binary", 50)
    holed = pd.Series(y, dtype="boolean").mask(np.arange(50) == 7)
    by_group = eum.utilities.Weighted("recall", by="women")
    for call in (
        lambda: eum.report("f1", holed, y),
        lambda: eum.report(by_group, y, y, context={"women": holed}),
        lambda: eum.report("f1", y, y, groups=holed),
        lambda: eum.report("f1", y, y, groups=holed.tolist()),
        lambda: eum.decisions.tune_thresholds("f1", holed, p),
        lambda: eum.layers.OMMA("f1").replay(p, holed),
        lambda: eum.data.stratified_batches(p, holed, batch_size=4),
        lambda: eum.fit("f1", keras.Sequential, p, holed),
        lambda: EUMClassifier("f1").fit(p, holed),
        lambda: make_scorer("f1")(DummyClassifier().fit(p, y), p, holed),
    ):
        with pytest.raises(ValueError, match=r"(gap: a missing value.*|no id) in row 7"):
            call()
    with pytest.raises(ValueError, match="a missing value"):
        eum.report("f1", holed.astype("Int64"), y)


def test_a_keras_mask_holds_from_the_model_to_the_report():
    tokens = np.tile([[1, 2, 2, 0, 0], [2, 1, 0, 0, 0]], (20, 1))
    y = tokens == 1
    model = keras.Sequential(
        [keras.layers.Embedding(3, 1, mask_zero=True), keras.layers.Identity()]
    )
    model(tokens)
    model.set_weights([np.array([[0.95], [0.8], [0.1]])])
    calibration = eum.layers.Calibration()
    calibration.adapt(model(tokens), y)
    p = calibration(model(tokens))
    assert p.numpy()[y].min() > 0.9
    for fit in (eum.decisions.tune_thresholds, eum.decisions.frank_wolfe):
        found = eum.report("f1", y, fit("f1", y, p)(p))
        assert (found["f1"]["value"], found["rows"]) == (1, 100)
    np.testing.assert_array_equal(eum.decisions.block_coordinate_ascent("f1", p)[..., 0], y)


@pytest.mark.parametrize("ignored", [0, 1])
@pytest.mark.parametrize(("task", "columns"), [("binary", 1), ("multilabel", 3), ("multiclass", 2)])
def test_ignoring_one_of_two_classes_is_refused(task, columns, ignored):
    (p, y), options = stream(task, 50, columns), {"task": task, "ignore_class": ignored}
    for call in (
        lambda: eum.decisions.tune_thresholds("f1_macro", y, p, **options),
        lambda: eum.report("f1_macro", y, p > 0.5, **options),
        lambda: eum.losses.UtilityLoss("f1_macro", **options)(y, p),
        lambda: score("f1_macro", y, p, **options),
    ):
        with pytest.raises(ValueError, match=f"ignore_class={ignored} would leave"):
            call()
