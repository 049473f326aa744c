"""What the networks are averaged with: boosted trees, or for wide sparse rows a linear model.

Each fold's partner sees the rows as that fold's network does, and is blind to the same ones.
"""

import warnings
from dataclasses import replace
from typing import Any

import keras
import lightgbm
import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from keras_eum._base.backend import to_numpy
from keras_eum._fit.training import Predicted, Trained
from keras_eum._goal.objective import Objective
from keras_eum._tables.encoding import parts_of
from keras_eum._tables.layers.trees import Tree, Trees, trees_layer

_RATE, _LEAVES, _DEEPEST = 0.1, 31, 10
# Large tables earn larger trees.
_ROWS_OF_A_LEAF, _MOST_LEAVES = 2000, 127
# On a small table, most of the time goes into trying each bin's edge.
_ROWS_OF_A_BIN, _FEWEST_BINS, _MOST_BINS = 128, 63, 255
_MOST_ROUNDS, _PATIENCE, _MOST_TREES = 400, 15, 1500
_FEW_ROUNDS = 100  # where many outputs leave fewer, the rate doubles
# Trees for each of more outputs than this would cost more than the networks.
_MOST_OUTPUTS = 30
_WEAKNESS = 1.0  # scikit-learn's C
_NEVER = -20.0  # the logit of a class that a fold lacks

Part = tuple[Any, np.ndarray, np.ndarray]  # rows, labels and weights


def fitted_partner(
    train: Part, held_out: Part, objective: Objective, seed: int, *, is_bag: bool
) -> keras.layers.Layer:
    """From encoded rows to logits."""
    outputs = objective.num_labels
    fit = _line if is_bag or outputs > _MOST_OUTPUTS else _boosted
    if objective.task == "multiclass":
        classes = np.unique(train[1])
        is_known = np.isin(held_out[1], classes)
        parts = train, tuple(one[is_known] for one in held_out)
        own, other = ((x, np.searchsorted(classes, y), weights) for x, y, weights in parts)
        found = dict(zip(classes, fit(own, other, len(classes), outputs, seed), strict=True))
    else:
        found = {}
        for j in range(outputs):
            own, other = (_of_label(part, j) for part in (train, held_out))
            if np.ptp(own[1][own[2] > 0]):
                (found[j],) = fit(own, other, 1, outputs, seed)
    constants = [
        _NEVER if objective.task == "multiclass" else _base_rate(train, j) for j in range(outputs)
    ]
    if fit is _boosted:
        return trees_layer([found.get(j, [{"leaf_value": one}]) for j, one in enumerate(constants)])
    width = train[0].shape[1]
    weights = np.array(
        [found.get(j, np.append(np.zeros(width), one)) for j, one in enumerate(constants)]
    )
    (layer := keras.layers.Dense(outputs, dtype="float32")).build((None, width))
    layer.set_weights([weights[:, :-1].T, weights[:, -1]])
    return layer


def in_place_of(trained: Trained, partner: keras.layers.Layer, x: Any) -> Trained:
    """What the partner gives for the same rows of `x`."""
    width = max(x.shape[1], partner.width if isinstance(partner, Trees) else 0)

    def predicted(rows: Any, places: np.ndarray) -> Predicted:
        logits = np.concatenate([to_numpy(partner(one)) for one in parts_of(x[places], width)])
        return Predicted(replace(rows, outputs=logits.astype("float64"), from_logits=True), places)

    return Trained(predicted(*trained.held_out), trained.apart and predicted(*trained.apart), [])


def _of_label(part: Part, j: int) -> Part:
    x, y, weights = part
    return x, y if y.ndim == 1 else y[:, j], weights


def _base_rate(part: Part, j: int) -> float:
    return float(np.clip(special.logit(_of_label(part, j)[1].mean()), _NEVER, -_NEVER))


def _boosted(
    train: Part, held_out: Part, classes: int, outputs: int, seed: int
) -> list[list[Tree]]:
    """One class stands for a yes or a no."""
    size, rounds = len(train[1]), min(_MOST_ROUNDS, _MOST_TREES // outputs)
    options = {
        "objective": "multiclass" if classes > 1 else "binary",
        "num_class": classes,
        "learning_rate": _RATE if rounds >= _FEW_ROUNDS else 2 * _RATE,
        "num_leaves": int(np.clip(size // _ROWS_OF_A_LEAF, _LEAVES, _MOST_LEAVES)),
        "max_bin": int(np.clip(size // _ROWS_OF_A_BIN, _FEWEST_BINS, _MOST_BINS)),
        "max_depth": _DEEPEST,
        "lambda_l2": 1,
        "feature_fraction": 0.7,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
    }
    rows, others = (
        lightgbm.Dataset(x, y, weight=w / train[2].mean()) for x, y, w in (train, held_out)
    )
    booster = lightgbm.train(
        options,
        rows,
        rounds,
        valid_sets=[others.set_reference(rows)],
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
    )
    trees = [one["tree_structure"] for one in booster.dump_model()["tree_info"]]
    return [trees[k::classes] for k in range(classes)]


def _line(train: Part, held_out: Part, classes: int, outputs: int, seed: int) -> np.ndarray:
    """For each class, its weights and then its intercept."""
    x, y, weights = train
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=_WEAKNESS, max_iter=200).fit(x, y, weights / weights.mean())
    found = np.c_[model.coef_, model.intercept_]
    return np.r_[0 * found, found] if classes == 2 else found
