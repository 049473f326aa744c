"""The whole recipe: split, train, judge each epoch, average, calibrate and tune."""
