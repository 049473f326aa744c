"""`fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import keras
import numpy as np

from keras_eum import utilities
from keras_eum._base import arguments
from keras_eum._base.keras_private import seeded_layers, settings_of
from keras_eum._fit import batches, gap_probe, networks, plans
from keras_eum._fit.finishing import finished
from keras_eum._fit.members import train_all
from keras_eum._fit.recipe import Recipe
from keras_eum._goal.objective import Objective
from keras_eum._rows.arrays import as_host_array
from keras_eum._rows.labelled import read_rows
from keras_eum._rows.pairing import check_paired, column_names
from keras_eum._rows.tasks import Task, check_task
from keras_eum._statistics.figures import Report
from keras_eum.data._epochs import shared_seed
from keras_eum.utilities._lookup import UtilityLike


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    model: keras.Sequential
    probabilities: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    scores: list[list[float]]
    report: Report

    def __repr__(self) -> str:
        return f"<Fitted: {len(self.scores)} network(s), {len(self.rows):,} held-out rows>"


def fit(
    utility: UtilityLike,
    build_network: Callable[[], keras.Model],
    x: Any,
    y: Any,
    *,
    task: Task | None = None,
    folds: int | str = "auto",
    groups: Any = None,
    validation_data: Any = None,
    confidence: float | str | None = "auto",
    sample_weight: Any = None,
    seed: int | None = None,
    top_k: int | None = None,
    from_logits: bool | None = None,
    loss: Any = None,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
    weight_decay: float = 0.1,
    max_epochs: int = 60,
    patience: int = 10,
    validation_fraction: float = 0.2,
    jit_compile: bool | str = "auto",
    verbose: int = 1,
    find_copies: bool = True,
) -> Fitted:
    """Trains networks for a utility, averages them, and calibrates and tunes on held-out rows.

    Each network is blind to one fold of the rows, which stops its training. The calibration
    and the rule are fitted to all those held-out outputs. Call it in a strategy's scope to
    train on replicas.

    >>> x = np.repeat([[-1.0], [1.0]], [80, 20], axis=0)
    >>> def build_network():
    ...     return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> fitted = eum.fit("f1", build_network, x, x[:, 0] > 0, learning_rate=0.1, seed=0, verbose=0)
    >>> fitted
    <Fitted: 5 network(s), 100 held-out rows>
    >>> fitted.model.predict(np.array([[-1.0], [1.0]]), verbose=0).tolist()
    [[0.0], [1.0]]

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        build_network: Returns a new Keras model at each call, with logits, or a sigmoid or
            softmax, as its one output. It need not be compiled, and how it is has no effect.
        x: Whatever `data.stratified_batches` takes.
        y: Class indices, or 0/1 labels `(n, m)` with `task`.
        task: `"multiclass"` for one-hot `y`, or `"multilabel"`.
        folds: The number of networks, up to 100. One holds out `validation_fraction` of the rows.
            `"auto"` is five, or in general one over that fraction, for up to 50,000 rows, and
            for up to 250,000 if a class has fewer than 2,000. Otherwise it is one.
        groups: An id for each row, such as its customer's. No group is split between folds.
            Beside `validation_data`: for each of its rows, or for those of `x` and then for those.
        validation_data: `(x, y)` or `(x, y, sample_weight)` to hold out in place of any fold,
            such as the latest rows of a series. Every network then trains on all of `x`,
            and `folds="auto"` is one. Rows that are also in `x` are refused.
        confidence: The bounds of a `Constrained` utility hold on new rows with this probability,
            as in `decisions.tune_thresholds`. `validation_fraction` of the rows or groups, or half
            of `validation_data`, are kept apart from all training for that, and give the `report`.
            `"auto"` is 0.95 for a goal with bounds, and otherwise `None`, which keeps no rows
            apart and asks only that the held-out ones meet any bounds.
        sample_weight: A weight for each row, or for each label.
        seed: Makes the folds, the first weights and the batches repeatable.
        top_k: Predict exactly this many labels for each row.
        from_logits: Whether the outputs are logits. Unless given, they are taken to be if the
            network's last step is no Keras sigmoid or softmax.
        loss: A Keras loss to train on, in place of `UtilityLoss(utility)`. Labels that it
            ignores are left out of the tuning too.
        batch_size: Rows in a batch, over all replicas.
        learning_rate: AdamW's first learning rate; it falls as the held-out score stalls.
        weight_decay: AdamW's weight decay.
        max_epochs: The most epochs. An epoch is one pass, but 30 to 1,000 steps.
        patience: Stop after this many epochs without a better held-out score.
        validation_fraction: The share of the rows that a network is blind to. See `folds`.
        jit_compile: As in Keras's `compile`. TensorFlow never frees what XLA has compiled, which
            is tens of MB for each fit.
        verbose: 0 is silent, 1 shows a line for each network, and 2 for each epoch.
        find_copies: Copies of a row, as over-sampling makes them, count once: all but the first
            are left out. Turn it off if new rows will repeat old ones just as often.

    Returns:
        model: From inputs to decisions. Its `layers` are the averaged networks, a `Calibration`
            and a `DecisionRule`. It saves and exports.
        probabilities: The calibrated outputs for the held-out rows, `(rows, columns)`.
        labels: Their labels. `OMMA.replay(probabilities, labels)` warm-starts a stream.
        rows: Their places in `x`, or in `validation_data`, in ascending order.
        scores: For each network, its held-out utility after each epoch.
        report: As from `report`: on the rows kept apart, or else on the held-out ones.
    """
    networks.check_builder("build_network", build_network)
    recipe = Recipe(
        loss, batch_size, learning_rate, weight_decay, max_epochs, patience, jit_compile, verbose
    )
    utility, settings = utilities.get(utility), settings_of(loss)
    holding = plans.Holding.of(utility, folds, validation_fraction, confidence, find_copies)
    top_k, seed = arguments.optional_integer("top_k", top_k, least=1), shared_seed(seed, None)
    task, rng = check_task(task or settings.get("task")), np.random.default_rng(seed)

    given, validation = batches.given_rows("x", x, y, sample_weight, recipe.batch_size), None
    given = batches.without_class(given, ignored := settings.get("ignore_class"), task)
    if validation_data is None:
        check_paired(x=x, y=y, groups=groups)
    else:
        validation = batches.given_validation(validation_data, x, y, groups, recipe.batch_size)
        validation = batches.without_class(validation, ignored, task)

    with seeded_layers(seed):
        # The first network's outputs show the task.
        probe, labels, weights = given.spread(networks.PROBED_ROWS)
        first = next(new_networks := networks.new_networks(build_network, probe))
        outputs = first(probe, training=False)
        logits = networks.gives_logits(first, outputs) if from_logits is None else from_logits
        _check_loss(loss, logits)
        blank = np.zeros(len(weights))  # so that only the shapes are checked
        rows = read_rows(labels, outputs, blank, task=task, ignore_class=ignored, name="network(x)")
        objective = Objective(utility, rows.task, rows.num_labels, top_k)

        plan = plans.make_plan(given, validation, groups, objective, holding, rng)
        plans.check_certifiable(objective, plan)
        unfilled = gap_probe.unfilled(first, probe, filter(None, [given, validation]))
        members = [first, *islice(new_networks, len(plan.splits) - 1)]
        trained = train_all(members, plan.splits, probe, objective, logits, recipe, rng)

        inputs = networks.like_inputs(first, probe)
        mean = networks.averaged(members, [inputs] * len(members), objective.task, logits)
        mean = gap_probe.checked(mean, inputs, probe, unfilled)
        network = keras.Model(inputs, mean, name="network")

    done, scores = finished(objective, plan, trained), [one.scores for one in trained]
    model = networks.chained(network, done.calibration, done.rule, columns=column_names(x))
    labels = as_host_array("y", (validation or given).y[done.places])
    return Fitted(model, done.probabilities, labels, done.places, scores, done.report)


def _check_loss(loss: Any, from_logits: bool) -> None:
    """Keras's cross-entropies would clip logits, and learn next to nothing."""
    if settings_of(loss).get("from_logits", from_logits) != from_logits:
        raise ValueError(
            f"The network gives {'logits' if from_logits else 'probabilities'}, which `loss` does "
            f"not take. Received: loss={loss!r}. Pass a loss object with from_logits={from_logits}."
        )
