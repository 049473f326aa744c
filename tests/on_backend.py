"""Prints losses, gradients and scores as JSON, on whichever backend Keras is set to."""

import json

import keras
import numpy as np

import keras_eum as eum
from tests.support import TASK_UTILITIES, money, network, table


def numbers():
    found = []
    cases = [(task, utility, "log") for task, utility in TASK_UTILITIES]
    cases += [("multiclass", money, "log"), ("multiclass", "g_mean", "exact")]
    for task, utility, gradient in cases:
        x, y = table(task)
        x[::5] = 0
        head = keras.layers.Dense.from_config(network(task).layers[-1].get_config())
        layers = [keras.Input((4, 5)), keras.layers.Masking(), head]
        model = eum.EUMModel(keras.Sequential(layers), weight_decay=0.01, count_momentum=0.5)
        for weight in model.trainable_weights:
            weight.assign(np.random.default_rng(0).normal(0, 0.5, weight.shape))
        loss = eum.losses.UtilityLoss(utility, task=task, gradient=gradient)
        model.compile("sgd", loss=loss, metrics=[eum.metrics.UtilityScore(utility, task=task)])
        rows = x.reshape(16, 4, 5), y.reshape(16, 4, -1)
        logs = model.fit(
            *rows, sample_weight=np.linspace(1, 2, 16), batch_size=8, shuffle=False, verbose=0
        )
        found += [float(logs.history[name][0]) for name in sorted(logs.history)]
        found += np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()
    return found


if __name__ == "__main__":
    print(json.dumps(numbers()))
