"""The Keras layers that only the estimator's `model_` has."""
