"""From a table to what the estimator's networks take. A saved `model_` needs it to load."""
