"""The Keras layers that only the estimator's `model_` has. A saved one needs them registered."""

from keras_eum._tables.layers import bins, columns, standardize  # noqa: F401
