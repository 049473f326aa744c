"""Layers that turn a network's outputs into decisions."""

from keras_eum.layers._calibration import Calibration
from keras_eum.layers._omma import OMMA
from keras_eum.layers._rule import DecisionRule

__all__ = ["OMMA", "Calibration", "DecisionRule"]
