"""Prints the estimator's scores on new rows, on whichever backend Keras is set to."""

import pickle

import keras
import numpy as np

import keras_eum as eum
from keras_eum.sklearn import EUMClassifier
from tests.fit.test_gaps import QUICK, is_refused, pooling
from tests.tables.test_frames import SMALL, orders


def with_sigmoid(_, outputs):
    return keras.Sequential([keras.layers.Dense(outputs, "sigmoid")])


x = np.random.default_rng(0).normal(size=(1200, 2))
for options, train, test in (
    ({}, orders(), orders(seed=1)),
    ({"folds": 1}, *((1.7e9 + part, part[:, 0] > 1) for part in np.split(x, 2))),
    (
        {"folds": 1, "model": with_sigmoid, "learning_rate": 0.1},
        *((part, part[:, 0] > 1) for part in np.split(x, 2)),
    ),
):
    fitted = EUMClassifier("f1", **SMALL | options).fit(*train)
    np.testing.assert_array_equal(
        fitted.model_.predict(test[0], verbose=0)[:, 0], fitted.predict(test[0])
    )
    print(pickle.loads(pickle.dumps(fitted)).score(*test))

goal = eum.utilities.Constrained("precision", at_least={"recall": 0.8})
model = eum.fit(goal, pooling, x[..., None], x[:, 0] > 1, **QUICK).model
assert is_refused(lambda: model.predict(np.array([[[np.nan], [1]]]), verbose=0))
