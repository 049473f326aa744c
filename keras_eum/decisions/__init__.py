"""Decision rules for a utility, fitted offline."""

from keras_eum.decisions._coordinate_ascent import block_coordinate_ascent
from keras_eum.decisions._rules import frank_wolfe, tune_thresholds

__all__ = ["block_coordinate_ascent", "frank_wolfe", "tune_thresholds"]
