"""Train for F1, compare with cross-entropy, export, reload, and stream rows through the export."""

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split

import keras_eum as eum

EXPORT = "saved_models/quickstart"

# Find the eights: one handwritten digit in ten.
x, digit = load_digits(return_X_y=True)
x, y = (x / 16).astype("float32"), (digit == 8).astype("int32")
x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
x, x_val, y, y_val = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)


def train(loss, balance):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,), name="pixels"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.AdamW(1e-2), loss=loss, steps_per_execution=50)
    batches = eum.data.stratified_batches(x, y, batch_size=64, balance=balance, seed=0)
    model.fit(batches.repeat(), steps_per_epoch=600, shuffle=False, verbose=0)
    return model


rival = train("binary_crossentropy", balance=0)
tuned = eum.decisions.tune_thresholds("f1", y_val, rival(x_val))
model = train(eum.losses.UtilityLoss("f1"), balance=0.5)
print(f"F1 on {len(y_test)} test rows. On so few, expect a tie; see docs/results.md.")
print(f"  cross-entropy at 0.5:     {f1_score(y_test, rival(x_test) >= 0.5):.3f}")
print(f"  cross-entropy, tuned:     {f1_score(y_test, tuned(rival(x_test))):.3f}")
print(f"  UtilityLoss at 0.5:       {f1_score(y_test, model(x_test) >= 0.5):.3f}")

# OMMA needs calibrated probabilities. The validation rows also give it a warm start.
calibration = eum.layers.Calibration()
calibration.adapt(model(x_val), y_val)
omma = eum.layers.OMMA("f1")
omma.replay(calibration(model(x_val)), y_val)
eum.export_saved_model(keras.Sequential([model, calibration, omma]), EXPORT)

# From here on, only TensorFlow is needed.
served = tf.saved_model.load(EXPORT)
decisions = []
for rows in np.array_split(np.arange(len(y_test)), 20):
    answer = served.signatures["decide"](pixels=tf.constant(x_test[rows]))
    served.signatures["feedback"](labels=tf.constant(y_test[rows, None], tf.float32), **answer)
    decisions.append(answer["decisions"])
print(f"  streamed through OMMA:    {f1_score(y_test, np.concatenate(decisions)):.3f}")
print(f"Exported to {EXPORT}")
