"""Train on a utility."""

from keras_eum._training.loss import UtilityLoss

__all__ = ["UtilityLoss"]
