"""The goals and options that OMMA's tests share."""

import pytest

import keras_eum as eum
from tests.support import (
    own_f1,
)

FLOOR = eum.utilities.Constrained("precision", at_least={"recall": 0.9})


CAP = eum.utilities.Constrained("recall", at_most={"positive_rate": 0.02})


SETTINGS = [
    ("binary", "f1", {}),
    ("binary", FLOOR, {}),
    ("binary", "g_mean", {"half_life": 20, "correction_rate": 0.05}),
    ("multiclass", "g_mean", {"correction_rate": 0.05}),
    ("multiclass", "quadratic_kappa", {"half_life": 20}),
    ("multilabel", "f1_micro", {}),
    ("multilabel", "f1_macro", {"top_k": 2}),
    ("multilabel", own_f1, {}),
]


settings = pytest.mark.parametrize(("task", "utility", "options"), SETTINGS)
