"""`fit`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_eum import utilities
from keras_eum._base import arguments
from keras_eum._base.keras_private import seeded_layers, settings_of
from keras_eum._fit import finishing, gap_probe, networks, plans, sources
from keras_eum._fit.backups import Backup
from keras_eum._fit.batches import Change
from keras_eum._fit.building import Builder
from keras_eum._fit.fitted import Fitted, as_given
from keras_eum._fit.labelling import Labelling
from keras_eum._fit.members import averaged, new_members
from keras_eum._fit.pipelines import Reading
from keras_eum._fit.recipe import FineTuning, Recipe
from keras_eum._fit.training import Run, claim_backup, train_all
from keras_eum._goal.examples import objective_for
from keras_eum._rows.labelled import read_rows
from keras_eum._rows.pairing import column_names
from keras_eum._rows.tasks import Task, check_task
from keras_eum.data._epochs import shared_seed
from keras_eum.utilities._lookup import UtilityLike


def fit(
    utility: UtilityLike,
    build_network: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    task: Task | None = None,
    folds: Any = "auto",
    groups: Any = None,
    validation_data: Any = None,
    confidence: float | str | None = "auto",
    sample_weight: Any = None,
    seed: int | None = None,
    top_k: int | None = None,
    from_logits: bool | None = None,
    loss: Any = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    max_epochs: int | None = None,
    patience: int = 10,
    validation_fraction: float = 0.2,
    jit_compile: bool | str = "auto",
    verbose: int = 1,
    find_copies: bool = True,
    ignore_class: int | None = None,
    optimizer: Callable[[], keras.optimizers.Optimizer] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    augment: Change | None = None,
    backup_dir: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Trains networks for a utility, averages them, and calibrates and tunes on held-out rows.

    Each network is blind to one fold of the rows, which stops its training. The calibration
    and the rule are fitted to all those held-out outputs. A large pretrained network is
    fine-tuned, with other defaults. Call it in a strategy's scope to train on replicas.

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
            A KerasHub task gets raw texts or pixels.
        x: Whatever `data.stratified_batches` takes, such as a list of texts. Or a finite
            `tf.data.Dataset`, batched or not, or a `PyDataset`, of `(x, y)` or
            `(x, y, sample_weight)`. One pass of it is copied to a temporary file.
        y: Class indices, or 0/1 labels `(n, m)` with `task`; or those for each pixel or step.
        task: `"multiclass"` for one-hot `y`, or `"multilabel"`.
        folds: The number of networks, up to 100. One holds out `validation_fraction` of the rows.
            `"auto"` is five, or in general one over that fraction, for up to 50,000 rows, and
            for up to 250,000 if a class has fewer than 2,000. Otherwise it is one,
            and so it is for fine-tuning. Or a scikit-learn splitter, with a network for each split.
        groups: An id for each row, such as its customer's. No group is split between folds.
            Beside `validation_data`: for each of its rows, or for those of `x` and then for those,
            which checks that no group is on both sides.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset to hold out in place of
            any fold, such as the latest rows of a series. Every network then trains on all of `x`,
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
        loss: A Keras loss to train on, in place of `UtilityLoss(utility)`.
        batch_size: Rows in a batch, over all replicas. Unless given, 256; or 32 for fine-tuning,
            masks and tags. A dataset's own has no effect.
        learning_rate: AdamW's highest rate, for all weights. Unless given, 3e-3, which falls as
            the held-out score stalls. Fine-tuning warms up and decays, and unless this is given
            takes a rate that suits the network's size, and a higher one for new layers.
        weight_decay: AdamW's, of kernels alone. Unless given, 0.1; or 0.01 for fine-tuning.
        max_epochs: The most epochs. Unless given, 60, each one pass but 30 to 1,000 steps.
            Fine-tuning takes 3 to 10 whole passes, for about 400 steps.
        patience: Stop after this many epochs without a better held-out score.
        validation_fraction: The share of the rows that a network is blind to. See `folds`.
        jit_compile: As in Keras's `compile`. TensorFlow never frees what XLA has compiled, which
            is tens of MB for each fit.
        verbose: 0 is silent, 1 shows the step and the time left, and 2 also each epoch's figures.
        find_copies: Copies of a row, as over-sampling makes them, count once: all but the first
            are left out. Turn it off if new rows will repeat old ones just as often.
        ignore_class: A label value to leave out, such as 255 or the -1 of padding. Unless given,
            that of `loss`.
        optimizer: Returns a new Keras optimizer at each call, whose rate is then left alone.
        callbacks: For each network's training. Their logs hold `val_<utility>_tuned`, and their
            model takes what a task's preprocessor gives.
        augment: Maps `(x, y)` to `(x, y)` for each training batch, as in a dataset's `map`, before
            any preprocessor. It must keep each row in its place.
        backup_dir: Training is backed up there at each epoch, and every five minutes, until `fit`
            returns. After a kill, the same call goes on from there.

    Returns:
        model: From inputs to decisions. Its `layers` are the averaged networks, a `Calibration`
            and a `DecisionRule`. It saves and exports.
        probabilities: The calibrated outputs for the held-out rows, `(rows, ..., columns)`.
        labels: Their labels. A pixel or step that does not count has `ignore_class`, or else -1.
        rows: Their places in `x`, or in `validation_data`, in ascending order. For a dataset,
            those in the pass that was copied.
        scores: For each network, its held-out utility after each epoch.
        report: As from `report`: on the rows kept apart, or else on the held-out ones.
        online: `online(**options)` gives the model with an `OMMA` in the rule's place. It is warm
            from the held-out rows, and counts from the next row on. It takes OMMA's options,
            but for `flags_per_period`.
    """
    networks.check_builder("build_network", build_network)
    backup, own_callbacks = Backup.of(backup_dir, keras.tree.flatten(callbacks or []))
    rates = batch_size, learning_rate, weight_decay, max_epochs, patience
    recipe = Recipe(loss, *rates, jit_compile, verbose, optimizer, own_callbacks)
    utility, settings = utilities.get(utility), settings_of(loss)
    holding = plans.Holding.of(utility, folds, validation_fraction, confidence, find_copies)
    top_k = arguments.optional_integer("top_k", top_k, least=1)
    seed = shared_seed(backup.seed if seed is None else seed, None)
    task, rng = check_task(task or settings.get("task")), np.random.default_rng(seed)
    ignored = _ignored(ignore_class, settings.get("ignore_class"))
    training = sources.Source.of_training(x, y, sample_weight)
    later = None if validation_data is None else training.beside(validation_data)

    with seeded_layers(seed), Builder(build_network) as builder:
        first, labelling = builder.first, Labelling(task, ignored, builder.output_shape)
        reading = Reading(labelling, builder.input_shape, verbose, backup.folder is not None)
        given, validation = sources.read(training, later, groups, builder, reading)
        recipe = recipe.suited_to(first, has_positions=given.positions is not None)
        given = given.augmented(augment).only(given.rows, recipe.rows_in_batch)

        # The first network's outputs show the task.
        probe, labels, weights = given.spread(networks.probed_rows(given))
        outputs = first(probe, training=False)
        logits = networks.gives_logits(first, outputs) if from_logits is None else from_logits
        _check_loss(loss, logits)
        blank = np.zeros(len(weights))  # so that only the shapes are checked
        rows = read_rows(labels, outputs, blank, task=task, ignore_class=ignored, name="network(x)")
        objective = objective_for(
            utility, rows.task, rows.num_labels, top_k, has_positions=rows.has_positions
        )

        holding = holding._replace(folds=recipe.folds(holding.folds))
        plan = plans.make_plan(given, validation, groups, objective, holding, rng, x=x)
        plans.check_certifiable(objective, plan)
        unfilled = gap_probe.unfilled(first, probe, [*filter(None, [given, validation])])
        if verbose and isinstance(recipe, FineTuning):
            print("Fine-tuning a pretrained network")
        run = Run(objective, logits, recipe, backup)
        claim_backup(run, seed, plan, first)
        members = new_members(first, builder.another, len(plan.splits), probe)
        trained = train_all(members, plan.splits, run, rng)

        inputs = builder.inputs(given, probe)
        mean = averaged(members, [inputs] * len(members), objective.task, logits)
        mean = gap_probe.checked(mean, inputs, probe, unfilled)
        network = builder.from_raw_inputs(keras.Model(inputs, mean, name="network"))

    try:
        finishing.check_learned(plan, trained)
        calibration, blind = finishing.calibrated(plan, trained)
        done = finishing.ruled(objective, blind, plan.confidence)
        finishing.check_not_constant(objective, done)
    except finishing.NothingLearned:
        backup.clear()  # or the mended call would be refused as another run
        raise
    backup.clear()
    held_out, places = blind.held_out
    places = places[held_out.example_starts]
    own_labels = None if given.positions else (validation or given).y[places]
    probabilities, labels, weights = as_given(held_out, own_labels, ignored)
    return Fitted(
        networks.chained(network, calibration, done.rule, columns=column_names(x)),
        probabilities,
        labels,
        places,
        [one.scores for one in trained],
        done.report,
        _goal={"utility": utility, "ignore_class": ignored},
        _weights=weights if np.ptp(weights) else None,
    )


def _ignored(given: Any, of_loss: int | None) -> int | None:
    given = arguments.optional_integer("ignore_class", given)
    if None not in (given, of_loss) and given != of_loss:
        raise ValueError(
            f"`ignore_class` must be that of `loss`, {of_loss}. Received: ignore_class={given}. "
            "Drop one of the two."
        )
    return of_loss if given is None else given


def _check_loss(loss: Any, from_logits: bool) -> None:
    """Keras's cross-entropies would clip logits, and learn next to nothing."""
    if settings_of(loss).get("from_logits", from_logits) != from_logits:
        raise ValueError(
            f"The network gives {'logits' if from_logits else 'probabilities'}, which `loss` does "
            f"not take. Received: loss={loss!r}. Pass a loss object with from_logits={from_logits}."
        )
