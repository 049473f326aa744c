"""The layers equal the libraries that fitted them."""

import keras
import lightgbm
import numpy as np
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

from keras_eum import utilities
from keras_eum._fit.finishing import steadied
from keras_eum._goal.objective import Objective
from keras_eum._tables import partners
from keras_eum._tables.ensemble import training_beside_partners
from keras_eum._tables.layers.trees import trees_layer
from keras_eum.decisions import tune_thresholds
from keras_eum.sklearn import EUMClassifier
from tests.support import Served, table


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_trees_with_gaps_and_rows_on_their_thresholds(task, rng, tmp_path):
    x, y = table(task, 2000)
    x[:, 1] = x[:, 1].round(1)
    x[(rng.random(len(x)) < 0.1 + 0.3 * (y == 1)), 0] = np.nan
    booster = lightgbm.LGBMClassifier(n_estimators=20, verbose=-1).fit(x, y).booster_
    trees, classes = booster.dump_model()["tree_info"], booster.num_model_per_iteration()
    layer = trees_layer(
        [[one["tree_structure"] for one in trees[k::classes]] for k in range(classes)]
    )
    new, splits = (
        table(task, 500, seed=1)[0],
        booster.trees_to_dataframe().dropna(subset="threshold"),
    )
    for row, split in zip(new, splits.itertuples(), strict=False):
        row[int(split.split_feature[-1])] = min(split.threshold, 1e30)
    new[rng.random(new.shape) < 0.1] = np.nan
    expected = booster.predict(new, raw_score=True).reshape(len(new), -1)
    keras.Sequential([keras.Input((5,), name="x"), layer]).save(tmp_path / "trees.keras")
    loaded = keras.saving.load_model(tmp_path / "trees.keras")
    served = Served(loaded, tmp_path / "export", check_features=False)
    for found in (layer(new), *served("serving_default", x=new).values()):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("is_bag", [True, False])
def test_a_class_or_label_that_a_fold_lacks_is_never_predicted(is_bag):
    for task in ("multiclass", "multilabel"):
        x, y = table(task, 400)
        known = np.where(y == 1, 0, y) if task == "multiclass" else y * [1, 0, 1, 1]
        objective = Objective(utilities.get("f1_macro"), task, 4)
        parts = ((x, labels, np.ones(400)) for labels in (known, y))
        logits = np.asarray(partners.fitted_partner(*parts, objective, 0, is_bag=is_bag)(x))
        assert logits[:, 1].max() < -15 and logits[:, [0, 2, 3]].std(axis=0).min() > 0.3


def test_the_line_is_scikit_learns(rng):
    (x, y), weights = table("multiclass", 400), rng.uniform(1, 2, 400)
    part, objective = (
        (sparse.csr_matrix(x), y, weights),
        Objective(utilities.get("f1_macro"), "multiclass", 4),
    )
    layer = partners.fitted_partner(part, part, objective, 0, is_bag=True)
    oracle = LogisticRegression(C=partners._WEAKNESS).fit(x, y, weights / weights.mean())
    np.testing.assert_allclose(special.softmax(layer(x), 1), oracle.predict_proba(x), atol=2e-3)


@pytest.mark.slow
def test_the_trees_mend_what_short_networks_miss(rng):
    x = rng.normal(size=(4000, 5))
    y = np.sin(6 * x[:, 0]) > 0.5
    options = {"hidden_units": 8, "max_epochs": 2, "folds": 2, "random_state": 0}
    blended, alone = (
        EUMClassifier("f1", blend=blend, **options)
        .fit(x[:3000], y[:3000])
        .score(x[3000:], y[3000:])
        for blend in (True, False)
    )
    assert alone < 0.7 < 0.85 < blended


def test_a_long_tail_trains_on_cross_entropy():
    even, tailed = np.arange(400) % 4, np.repeat(range(4), [300, 85, 10, 5])
    losses = [training_beside_partners("multiclass", y)[0] for y in (even, tailed)]
    assert losses[0] is None and losses[1].name == "sparse_categorical_crossentropy"


def test_steadied_labels_come_nearer_the_best_threshold(rng):
    def threshold(y, p):
        return tune_thresholds("f1", y[:, None], p[:, None], task="binary").thresholds()[0]

    everyone, p = rng.beta(0.3, 4, 100_000), rng.beta(0.3, 4, (30, 500))
    best, y = threshold(everyone, everyone), 1.0 * (rng.random(p.shape) < p)
    plain, steady = (
        abs(np.array([*map(threshold, one, p)]) - best).mean() for one in (y, steadied(y, p))
    )
    assert steady < 0.8 * plain
