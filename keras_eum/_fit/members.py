"""Trains the networks of an ensemble, one after another, in one compiled step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_eum._base import arguments
from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import on_tensorflow, tf, to_numpy
from keras_eum._fit.best_rule import BestRule
from keras_eum._fit.networks import layers_in
from keras_eum._fit.predicting import Batches, Predictor
from keras_eum._goal.objective import Objective
from keras_eum._training.loss import UtilityLoss
from keras_eum._training.model import EUMModel
from keras_eum.decisions._choice import rough_decisions
from keras_eum.decisions._problem import Problem

_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_CALL = 30, 1000, 10
_SLOW_DOWN_AFTER, _SLOW_DOWN_BY = 3, 0.4
_CHANCE = 3  # standard errors of a held-out score


@dataclass(frozen=True)
class Recipe:
    loss: Any
    batch_size: int
    learning_rate: float
    weight_decay: float
    max_epochs: int
    patience: int
    jit_compile: bool | str
    verbose: int
    is_averaged: bool = False

    def __post_init__(self) -> None:
        arguments.integer("batch_size", self.batch_size, least=1, most=arguments.MOST_BATCH_ROWS)
        arguments.number("learning_rate", self.learning_rate, above=0)
        arguments.number("weight_decay", self.weight_decay, least=0)
        arguments.integer("max_epochs", self.max_epochs, least=1)
        arguments.integer("patience", self.patience, least=1)
        arguments.one_of("jit_compile", self.jit_compile, ("auto", True, False))
        arguments.one_of("verbose", self.verbose, (0, 1, 2))


class Trained(NamedTuple):
    outputs: np.ndarray  # for the held-out rows
    scores: list[float]


def train_all(
    members: Sequence[keras.Model],
    folds: Iterable[tuple[Batches, Batches]],
    probe: Any,
    objective: Objective,
    from_logits: bool,
    recipe: Recipe,
    rng: np.random.Generator,
) -> list[Trained]:
    shared, recipe, trained = None, replace(recipe, is_averaged=len(members) > 1), []
    for number, (network, (train, held_out)) in enumerate(zip(members, folds, strict=True), 1):
        if recipe.verbose:
            print(f"Network {number} of {len(members)}")
        if shared is None or not shared.suits(network, probe):
            shared = SharedStep(network, objective, from_logits, recipe)
        trained.append(shared.train(network, train, held_out, int(rng.integers(2**62))))
    return trained


class SharedStep:
    """A compiled network that other networks of its architecture lend their variables to."""

    def __init__(
        self, network: keras.Model, objective: Objective, from_logits: bool, recipe: Recipe
    ) -> None:
        self._network, self._recipe = network, recipe
        self._objective, self._from_logits = objective, from_logits
        self._predict = Predictor(network)
        # A wrapper takes the optimizer, so that the network is saved without it.
        self._trainer = EUMModel(network, weight_decay=0)
        self._alone = not on_tensorflow() or tf.distribute.get_strategy().num_replicas_in_sync == 1
        self._trainer.compile(
            AveragingAdamW(
                float(recipe.learning_rate), weight_decay=float(recipe.weight_decay), use_ema=True
            ),
            loss=recipe.loss
            or UtilityLoss(objective.utility, task=objective.task, from_logits=from_logits),
            jit_compile=self._alone and recipe.jit_compile,
            steps_per_execution=_STEPS_PER_CALL if on_tensorflow() else 1,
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

    def train(self, network: keras.Model, train: Batches, held_out: Batches, seed: int) -> Trained:
        recipe = self._recipe
        steps = np.clip(math.ceil(len(train.rows) / recipe.batch_size), _FEWEST_STEPS, _MOST_STEPS)
        judge = _Judge(self._objective, held_out, self._predict, self._from_logits, recipe)
        _assign(self._trainer.optimizer.variables, self._new_optimizer)
        batches = train.sampled(self._objective.task, seed)
        if self._alone:
            next(iter(batches))  # on replicas, Keras spends this draw on building
        with self._lent(network), _plain_errors():
            self._trainer.fit(
                batches,
                steps_per_epoch=int(steps - steps % _STEPS_PER_CALL),
                epochs=recipe.max_epochs,
                callbacks=[judge],
                shuffle=False,
                verbose=2 if recipe.verbose == 2 else 0,
            )
            outputs = np.concatenate([to_numpy(self._predict(x)) for x, _, _ in held_out])
        return Trained(outputs.astype("float32"), judge.scores)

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


class AveragingAdamW(keras.optimizers.AdamW):
    """Averages the weights over about the last tenth of the steps, however many there are."""

    @property
    def ema_momentum(self) -> Any:
        return ops.relu(1 - 10 / ops.cast(self.iterations + 1, "float32"))

    @ema_momentum.setter
    def ema_momentum(self, value: float) -> None:
        pass


class _Judge(BestRule):
    """Also slows down as the score stalls. Its rules would be thrown away, so it makes none."""

    def __init__(
        self,
        objective: Objective,
        held_out: Batches,
        predict: Predictor,
        from_logits: bool,
        recipe: Recipe,
    ) -> None:
        super().__init__(
            objective.utility,
            held_out,
            task=objective.task,
            patience=recipe.patience,
            from_logits=from_logits,
            top_k=objective.top_k,
            confidence=None,
        )
        self._shared_predictor = predict
        # Many labels peak early at one shared threshold, but a mean of networks goes on gaining.
        self._prefers_late = recipe.is_averaged and objective.task == "multilabel"
        self._bar = keras.utils.Progbar(
            None, verbose=recipe.verbose == 1, stateful_metrics=["best"], unit_name="epoch"
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        stale, optimizer = self._stale_epochs(), self.model.optimizer
        if stale and stale % _SLOW_DOWN_AFTER == 0:
            optimizer.learning_rate = optimizer.learning_rate * _SLOW_DOWN_BY
        last = self.model.stop_training or epoch + 1 == self.params["epochs"]
        self._bar.update(epoch + 1, [("best", np.nanmax(self.scores))], finalize=last)

    def _predictor(self) -> Predictor:
        return self._shared_predictor

    def _check_rows(self, objective: Objective) -> None:
        """The plan has. One fold may well lack a class."""

    def _tuned(self, problem: Problem) -> tuple[None, float]:
        self._decisions = rough_decisions(problem)
        return None, problem.value_at(self._decisions)

    def _judge(self, problem: Problem, apart: Problem | None) -> None:
        super()._judge(problem, apart)
        if self._prefers_late and self._stale_epochs():
            noise = problem.sample.standard_error(problem.objective.parts[0], self._decisions)
            if self.scores[-1] >= np.nanmax(self.scores) - _CHANCE * noise:
                self._weights = self.model.get_weights()

    def _finish(self, problem: Problem, apart: Problem | None) -> None:
        pass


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
