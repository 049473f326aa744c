"""Trains the members of an ensemble, one after another, in one compiled step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import on_tensorflow, tf, to_numpy
from keras_eum._base.keras_private import settings_of
from keras_eum._fit.backups import Backup, Resuming
from keras_eum._fit.batches import Batches
from keras_eum._fit.feeding import Feeder
from keras_eum._fit.judge import Judge
from keras_eum._fit.members import Member
from keras_eum._fit.plans import Plan, Split
from keras_eum._fit.predicting import Predictor
from keras_eum._fit.progress import Progress
from keras_eum._fit.recipe import Length, Recipe
from keras_eum._fit.variables import assign, changing, values_of
from keras_eum._goal.objective import Objective
from keras_eum._rows.rows import Rows
from keras_eum._training.loss import UtilityLoss
from keras_eum._training.model import EUMModel
from keras_eum.decisions._choice import rough_decisions
from keras_eum.decisions._problem import Problem

_NO_PART_OF_A_RUN = ("name", "verbose", "callbacks")


class Predicted(NamedTuple):
    rows: Rows
    places: np.ndarray  # of each in the user's rows, which for a pixel is its image's


class Trained(NamedTuple):
    """What a network gives for the rows of its `Split` that it was blind to."""

    held_out: Predicted
    apart: Predicted | None
    scores: list[float]  # after each epoch


class Run(NamedTuple):
    """What all members' training has in common."""

    objective: Objective
    from_logits: bool
    recipe: Recipe
    backup: Backup = Backup(None)


def claim_backup(run: Run, seed: int, plan: Plan, network: keras.Model) -> None:
    """Weights that trained on other rows, or in another way, must not be taken up."""
    if run.backup.folder is None:
        return
    objective, from_logits, recipe, backup = run
    train, held_out, _ = plan.splits[0]
    each = [one for split in plan.splits for one in split if one and not one.later]
    optimizer = recipe.new_optimizer and recipe.optimizer(network, recipe.length(1))
    settings = [vars(recipe), settings_of(recipe.loss), optimizer.get_config() if optimizer else {}]
    options = [
        {key: one for key, one in own.items() if _is_plain(one) and key not in _NO_PART_OF_A_RUN}
        for own in settings
    ]
    backup.claim(
        seed,
        to_numpy(network(held_out.spread(2)[0], training=False)).astype("float32"),
        rows=[train.rows_of_a_pass, *(part for one in each for part in _contents(one))],
        goal=[objective.identity, objective.task, objective.top_k],
        options=[options, type(recipe.loss), type(optimizer), from_logits, train.augment is None],
        network=[(tuple(one.shape), one.trainable) for one in network.variables],
    )


def train_all(
    members: Sequence[Member], splits: Iterable[Split], run: Run, rng: np.random.Generator
) -> list[Trained]:
    shared, trained = None, []
    for number, (member, split) in enumerate(zip(members, splits, strict=True)):
        member.lend()  # before the optimizer, which looks for the weights that are new
        if shared is None or shared.network is not member.template:
            length = run.recipe.length(split.train.rows_of_a_pass)
            shared = SharedStep(member.template, run, length, len(members))
        with _plain_errors():
            trained.append(shared.train(member, number, split, int(rng.integers(2**62))))
    return trained


class SharedStep:
    """A compiled network that the members of its architecture lend their values to."""

    def __init__(self, network: keras.Model, run: Run, length: Length, networks: int) -> None:
        self.network, self._run, self._length, self._networks = network, run, length, networks
        options: dict[str, Any] = {"task": run.objective.task, "from_logits": run.from_logits}
        self._predictor = Predictor(network, **options, whole_examples=True)
        # A wrapper takes the optimizer, so that the network is saved without it.
        self._trainer = EUMModel(network, weight_decay=0)
        alone = not on_tensorflow() or tf.distribute.get_strategy().num_replicas_in_sync == 1
        self._trainer.compile(
            run.recipe.optimizer(network, length),
            loss=run.recipe.loss or UtilityLoss(run.objective.utility, **options),
            jit_compile=alone and run.recipe.jit_compile,
            steps_per_execution=run.recipe.steps_per_call,
        )
        self._trainer.optimizer.build(network.trainable_variables)
        self._optimizer_variables = self._trainer.optimizer.variables
        self._new_optimizer = values_of(self._optimizer_variables) if networks > 1 else None

    def train(self, member: Member, number: int, split: Split, seed: int) -> Trained:
        backup, held_out = self._run.backup, None
        if (done := backup.finished(number)) is not None:
            member.values, scores = done
            member.lend()
        else:
            held_out, scores = self._fit(number, split, seed)
            member.values = values_of(changing(self.network))
            backup.finish(number, member.values, scores)
        apart = None if split.apart is None else self._predicted(split.apart)
        return Trained(held_out or self._predicted(split.held_out), apart, scores)

    def _fit(self, number: int, split: Split, seed: int) -> tuple[Predicted | None, list[float]]:
        """What the weights that it ends on gave for the held-out rows, if that is still known."""
        objective, _, recipe, backup = self._run
        by_epoch: dict[int | None, Predicted] = {}

        def held_out() -> Problem:
            for epoch in by_epoch.keys() - {judge.kept_epoch}:
                del by_epoch[epoch]
            rows, places = by_epoch[len(judge.scores)] = self._predicted(split.held_out)
            units = places if split.held_out.positions else None
            return Problem.on(objective, replace(rows, units=units))

        prefers_late = recipe.prefers_late(objective.task, self._networks)
        judge = Judge(objective.utility, held_out, rough_decisions, recipe.patience, prefers_late)
        if self._new_optimizer is not None:
            assign(self._optimizer_variables, self._new_optimizer)
        state = changing(self.network) + self._optimizer_variables
        resuming = Resuming(backup, number, state, judge, self._length.steps)
        feeder = Feeder()
        batches = split.train.sampled(objective.task, seed, resuming.step, feeder)
        self._predictor(next(iter(split.held_out)))  # rows that do not fit should not cost an epoch
        shown = Progress(judge, resuming, recipe.verbose, number, self._networks)
        # A pass given up at some batch would leave the next network other rows in each run.
        is_last = number + 1 == self._networks
        ending = keras.callbacks.LambdaCallback(on_train_end=lambda _: feeder.end(gives_up=is_last))
        callbacks = [ending, judge, resuming, *recipe.pacing(judge), *recipe.callbacks, shown]
        with feeder:
            self._trainer.fit(
                batches,
                steps_per_epoch=self._length.steps_per_epoch,
                initial_epoch=resuming.epoch,
                epochs=self._length.epochs,
                callbacks=callbacks,
                shuffle=False,
                verbose=0,
            )
        return by_epoch.get(judge.kept_epoch), judge.scores

    def _predicted(self, batches: Batches) -> Predicted:
        parts = [self._predictor(one) for one in batches]
        pairs = zip(batches.in_batches(), parts, strict=True)
        places = [np.repeat(own, len(part.labels) // len(own)) for own, part in pairs]
        rows = Rows.joined(parts)
        if batches.positions and len(rows.shape) == 2:
            padding = [batches.positions.padding(own) for own in batches.in_batches()]
            rows = replace(rows, seen=rows.seen & ~np.concatenate(padding))
        return Predicted(rows, np.concatenate(places))


def _is_plain(value: Any) -> bool:
    return all(one is None or np.isscalar(one) for one in keras.tree.flatten(value))


def _contents(batches: Batches) -> list[np.ndarray]:
    return [batches.own_prints().examples, batches.weights[batches.rows]]


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A failed check is a `ValueError` under XLA and on other backends, so here too."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(reason_of(error)) from error
