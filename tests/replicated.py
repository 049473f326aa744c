"""One training run under a strategy. As a script, it is a worker that saves its results."""

import functools
import json
import os
import sys

import keras
import numpy as np
import tensorflow as tf

import keras_eum as eum
from tests.support import TOLERANCE, network, table, turn_off_the_tuner

PER_EXAMPLE = eum.utilities.Constrained(
    eum.utilities.PerExample(eum.utilities.get("f1_macro", labels=[1, 2]), empty=1),
    at_least={"recall_macro": 0.9},
)
CASES = {
    "stock": {"task": "binary", "wrapped": False},
    "exact": {"task": "multiclass", "gradient": "exact", "wrapped": False},
    "decay and running counts": {"task": "multilabel", "count_momentum": 0.8, "rows": 41},
    "batch norm and steps": {"task": "multiclass", "normalize": True, "steps": 2, "rows": 49},
    "uneven first batch": {"task": "binary", "batch_size": 13, "rows": 39},
    "extra loss": {"task": "multilabel", "extra_loss": "binary_crossentropy"},
    "masks": {"task": "multiclass", "masked": True},
    "per example": {"task": "multiclass", "masked": True, "utility": PER_EXAMPLE},
    "rows of tags": {"task": "multilabel", "utility": "f1_samples", "steps": 2},
    "sampler": {"task": "binary", "sampled": True, "steps": 2},
}


def in_batches(rows, size):
    return tf.data.Dataset.from_tensor_slices(rows).batch(size)


def train(
    strategy,
    task,
    utility="f1_macro",
    gradient="log",
    wrapped=True,
    normalize=False,
    masked=False,
    sampled=False,
    count_momentum=None,
    extra_loss=None,
    steps=1,
    rows=49,  # the last batch has one row, which leaves replicas empty
    batch_size=16,
):
    """The weights and the logs after two epochs on class-sorted, weighted rows."""
    x, y = table(task, rows)
    order = np.argsort(y if y.ndim == 1 else y[:, 0], kind="stable")
    x, y, w = x[order], y[order], np.linspace(0.2, 2, rows, dtype="float32")
    if masked:
        x, y = np.stack([x, x * (np.arange(rows) % 3 > 0)[:, None]], 1), np.stack([y, y[::-1]], 1)
    with strategy.scope():
        model = network(task, normalize=normalize)
        if masked:
            model = keras.Sequential(
                [keras.Input((2, 5)), keras.layers.Masking(), keras.layers.Dense(4, "softmax")]
            )
        rng = np.random.default_rng(0)
        for weight in model.trainable_weights:
            weight.assign(rng.normal(0, 0.5, weight.shape))
        if wrapped:
            model = eum.EUMModel(model, weight_decay=0.05, count_momentum=count_momentum)
        model.compile(
            keras.optimizers.SGD(0.3, momentum=0.5),
            loss=eum.losses.UtilityLoss(
                utility, task=task, gradient=gradient, extra_loss=extra_loss
            ),
            weighted_metrics=[eum.metrics.UtilityScore(utility, task=task, name="score")],
            steps_per_execution=steps,
        )
    batches = plain = in_batches((x, y, w), batch_size)
    if sampled:
        batches = eum.data.stratified_batches(x, y, batch_size=batch_size, seed=1)
        if strategy.num_replicas_in_sync == 1:
            next(iter(batches))  # under a strategy, Keras spends the first epoch's draw on building
    logs = model.fit(batches, validation_data=plain, epochs=2, shuffle=False, verbose=0).history
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
    return {
        "weights": weights.tolist(),
        **{name: list(map(float, log)) for name, log in logs.items()},
    }


@functools.cache
def on_one_device(case):
    return train(tf.distribute.get_strategy(), **CASES[case])


def assert_same(found, expected):
    assert set(found) == {"weights", "loss", "score", "val_loss", "val_score"}
    for name, values in found.items():
        np.testing.assert_allclose(
            values, expected[name], rtol=1e-6, atol=TOLERANCE, equal_nan=False, err_msg=name
        )


if __name__ == "__main__":
    turn_off_the_tuner()
    strategy = eum.distribute.multi_worker_strategy()
    results = {name: train(strategy, **case) for name, case in CASES.items()}
    # Without a seed, the workers must still share one global batch.
    batches = eum.data.stratified_batches(np.arange(64), np.arange(64) % 2, batch_size=16)
    results["rows"] = [
        strategy.experimental_local_results(rows)[0].numpy().tolist()
        for rows, _, _ in strategy.experimental_distribute_dataset(batches)
    ]
    worker = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    with open(f"{sys.argv[1]}/{worker}.json", "w") as file:
        json.dump(results, file)
