"""Judge each epoch of your own `model.fit` at its best rule."""

from keras_eum._fit.best_rule import BestRule

__all__ = ["BestRule"]
