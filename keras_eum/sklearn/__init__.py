"""A scikit-learn estimator that trains and decides for a utility, and utilities as scorers."""

from keras_eum.sklearn._classifier import EUMClassifier
from keras_eum.sklearn._scoring import make_scorer

__all__ = ["EUMClassifier", "make_scorer"]
