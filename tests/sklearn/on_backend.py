"""Prints the estimator's scores on new rows, on whichever backend Keras is set to."""

import pickle

import keras
import numpy as np

from keras_eum.sklearn import EUMClassifier
from tests.sklearn.test_frames import SMALL, orders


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
    print(pickle.loads(pickle.dumps(fitted)).score(*test))
