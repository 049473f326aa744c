"""Trains the networks of an ensemble, one after another, in one compiled step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import on_tensorflow, tf, to_numpy
from keras_eum._base.keras_private import settings_of
from keras_eum._fit.judge import Judge
from keras_eum._fit.networks import layers_in
from keras_eum._fit.plans import Split
from keras_eum._fit.predicting import Predictor
from keras_eum._fit.recipe import STEPS_PER_CALL, Recipe
from keras_eum._goal.objective import Objective
from keras_eum._rows.held_out import counted
from keras_eum._rows.rows import Rows
from keras_eum._training.loss import UtilityLoss
from keras_eum._training.model import EUMModel
from keras_eum.decisions._choice import rough_decisions
from keras_eum.decisions._problem import Problem


class Trained(NamedTuple):
    """What a network gives for the rows of its `Split` that it was blind to."""

    held_out: Rows
    apart: Rows | None
    scores: list[float]  # after each epoch


def train_all(
    members: Sequence[keras.Model],
    splits: Iterable[Split],
    probe: Any,
    objective: Objective,
    from_logits: bool,
    recipe: Recipe,
    rng: np.random.Generator,
) -> list[Trained]:
    # Many labels peak early at one shared threshold, but a mean of networks goes on gaining.
    shared, trained, prefers_late = None, [], len(members) > 1 and objective.task == "multilabel"
    for number, (network, split) in enumerate(zip(members, splits, strict=True), 1):
        if recipe.verbose:
            print(f"Network {number} of {len(members)}")
        if shared is None or not shared.suits(network, probe):
            shared = SharedStep(network, objective, from_logits, recipe)
        trained.append(shared.train(network, split, int(rng.integers(2**62)), prefers_late))
    return trained


class SharedStep:
    """A compiled network that other networks of its architecture lend their variables to."""

    def __init__(
        self, network: keras.Model, objective: Objective, from_logits: bool, recipe: Recipe
    ) -> None:
        self._network, self._objective, self._recipe = network, objective, recipe
        options: dict[str, Any] = {"task": objective.task, "from_logits": from_logits}
        ignored = settings_of(recipe.loss).get("ignore_class")
        self._predictor = Predictor(network, **options, ignore_class=ignored)
        # A wrapper takes the optimizer, so that the network is saved without it.
        self._trainer = EUMModel(network, weight_decay=0)
        self._alone = not on_tensorflow() or tf.distribute.get_strategy().num_replicas_in_sync == 1
        self._trainer.compile(
            recipe.optimizer(),
            loss=recipe.loss or UtilityLoss(objective.utility, **options),
            jit_compile=self._alone and recipe.jit_compile,
            steps_per_execution=STEPS_PER_CALL if on_tensorflow() else 1,
        )
        self._trainer.optimizer.build(network.trainable_variables)
        self._new_optimizer = _values(self._trainer.optimizer.variables)

    def suits(self, network: keras.Model, probe: Any) -> bool:
        """Whether the two compute the same, given the same variables."""
        if _kinds(network) != _kinds(self._network):
            return False
        with self._lent(network):
            own, theirs = (to_numpy(one(probe, training=False)) for one in (self._network, network))
        return np.allclose(own, theirs, rtol=1e-4, atol=1e-6)

    def train(self, network: keras.Model, split: Split, seed: int, prefers_late: bool) -> Trained:
        objective, recipe, predictor = self._objective, self._recipe, self._predictor

        def held_out() -> Problem:
            return Problem(objective, counted(predictor.rows(split.held_out)))

        judge = Judge(objective.utility, held_out, rough_decisions, recipe.patience, prefers_late)
        _assign(self._trainer.optimizer.variables, self._new_optimizer)
        batches = split.train.sampled(objective.task, seed)
        if self._alone:
            next(iter(batches))  # on replicas, Keras spends this draw on building
        with self._lent(network), _plain_errors():
            predictor(next(iter(split.held_out)))  # rows that do not fit should not cost an epoch
            options = recipe.fit_options(len(split.train.rows), judge)
            self._trainer.fit(batches, shuffle=False, **options)
            apart = None if split.apart is None else predictor.rows(split.apart)
            return Trained(predictor.rows(split.held_out), apart, judge.scores)

    @contextmanager
    def _lent(self, network: keras.Model) -> Iterator[None]:
        """The compiled network has this network's variables, which then get its results."""
        pairs = zip(self._network.variables, network.variables, strict=True)
        apart = [(own, theirs) for own, theirs in pairs if own is not theirs]
        own, theirs = [pair[0] for pair in apart], [pair[1] for pair in apart]
        before = _values(own)
        _assign(own, _values(theirs))
        yield
        _assign(theirs, _values(own))
        _assign(own, before)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A failed check is a `ValueError` under XLA and on other backends, so here too."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(reason_of(error)) from error


def _kinds(network: keras.Model) -> list[Any]:
    """The variables, and settings such as a dropout rate, which show in no prediction."""
    settings = [v for one in layers_in(network) for v in vars(one).values() if type(v) is float]
    return [*settings, *((tuple(one.shape), one.dtype, one.trainable) for one in network.variables)]


def _values(variables: list[Any]) -> list[np.ndarray]:
    return [np.array(one.numpy()) for one in variables]


def _assign(variables: list[Any], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
