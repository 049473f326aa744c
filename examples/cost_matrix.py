"""A utility of your own: money gained and lost for each true class and action."""

import argparse

import keras
import numpy as np
from sklearn.datasets import make_classification

import keras_eum as eum

# Rows: an honest order, a doubtful one, a fraud. Columns: accept, review, block.
MONEY = np.array([[5.0, 2.0, -10.0], [-15.0, 1.0, -5.0], [-120.0, -4.0, 0.0]])


# Registering lets a model that uses it be saved and loaded.
@keras.saving.register_keras_serializable(package="shop")
def profit(confusion):
    return keras.ops.sum(confusion.matrix * MONEY)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=30_000)
rows = parser.parse_args().rows

keras.utils.set_random_seed(0)
x, y = make_classification(
    rows, 10, n_informative=6, n_classes=3, weights=[0.85, 0.1, 0.05], random_state=0
)
(x, x_test), (y, y_test) = np.split(x, 2), np.split(y, 2)

for name, loss in (
    ("cross-entropy", "sparse_categorical_crossentropy"),
    ("UtilityLoss", eum.losses.UtilityLoss(profit)),
):
    model = keras.Sequential(
        [keras.layers.Dense(32, activation="relu"), keras.layers.Dense(3, activation="softmax")]
    )
    model.compile(
        keras.optimizers.AdamW(3e-3),
        loss=loss,
        weighted_metrics=[eum.metrics.UtilityScore(profit)],
        steps_per_execution=50,
    )
    batches = eum.data.stratified_batches(x, y, batch_size=128, seed=0)
    model.fit(batches.repeat(), steps_per_epoch=1000, shuffle=False, verbose=0)
    earned = model.evaluate(x_test, y_test, return_dict=True, verbose=0)["profit"]
    print(f"Profit for each order, argmax after {name}: {earned:.3f}")
