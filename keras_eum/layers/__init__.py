"""Layers that turn a network's outputs into decisions."""

# These are imported so that saved models load.
from keras_eum.layers import _bins, _columns, _dropout, _gap_check, _standardize  # noqa: F401
from keras_eum.layers._calibration import Calibration
from keras_eum.layers._omma import OMMA
from keras_eum.layers._rule import DecisionRule

__all__ = ["OMMA", "Calibration", "DecisionRule"]
