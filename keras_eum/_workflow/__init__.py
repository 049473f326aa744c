"""The whole recipe: split, train, average, calibrate and tune."""
