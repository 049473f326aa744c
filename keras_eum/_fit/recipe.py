"""How one network trains: its optimizer, the length of an epoch, and when it slows down."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import on_tensorflow
from keras_eum._fit.batches import FEWEST_BATCHES, USUAL_BATCH
from keras_eum._fit.judge import Judge
from keras_eum._fit.optimizers import AveragingAdamW, TwoRateAdamW
from keras_eum._fit.pretrained import is_kernel, pretrained_part

_SMALL_BATCH = 32
# A call of several steps spares a small network most of Keras's overhead.
_STEPS_PER_CALL = 10
# Of an epoch, so that a large table is judged before a whole pass.
_MOST_STEPS = 1000
# The rate falls this many times within the patience, and at the latest after as many stale epochs.
_SLOW_DOWNS, _SLOW_DOWN_BY = 3, 0.4
# Fine-tuning takes about this many steps, within these numbers of epochs.
_FINE_TUNING_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 400, 3, 10
_WARM_UP = 0.1
# At 10 million weights. Its fall gives BERT's published rates at its two sizes, 5e-5 and 2e-5.
_PRETRAINED_RATE, _FALL_WITH_SIZE, _HIGHEST_RATE = 2e-4, 2 / 3, 1e-3
# Adam's step does not grow with the weights, which in some ResNets are four times this.
_USUAL_SPREAD = 0.065
_NEW_WEIGHTS_FASTER, _HIGHEST_NEW_RATE = 10, 3e-3


class Length(NamedTuple):
    steps_per_epoch: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.epochs


@dataclass(frozen=True)
class Recipe:
    """For a network that starts from scratch. None stands for the recipe's own choice."""

    loss: Any  # None for the utility's own
    batch_size: int | None
    learning_rate: float | None
    weight_decay: float | None
    max_epochs: int | None
    patience: int
    jit_compile: bool | str
    verbose: int
    new_optimizer: Callable[[], Any] | None = None
    callbacks: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        most = arguments.MOST_BATCH_ROWS
        arguments.optional_integer("batch_size", self.batch_size, least=1, most=most)
        if self.learning_rate is not None:
            arguments.number("learning_rate", self.learning_rate, above=0)
        if self.weight_decay is not None:
            arguments.number("weight_decay", self.weight_decay, least=0)
        arguments.optional_integer("max_epochs", self.max_epochs, least=1)
        arguments.integer("patience", self.patience, least=1)
        arguments.one_of("jit_compile", self.jit_compile, ("auto", True, False))
        arguments.one_of("verbose", self.verbose, (0, 1, 2))
        if self.new_optimizer is not None:
            self._check_own_optimizer()
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise TypeError(
                    f"`callbacks` must be a list of Keras callbacks. Received: {callback!r}."
                )

    def suited_to(self, network: keras.Model, *, has_positions: bool) -> "Recipe":
        small = replace(self, batch_size=self.batch_size or _SMALL_BATCH)
        if pretrained_part(network) is not None:
            return FineTuning(**vars(small))
        return small if has_positions else replace(self, batch_size=self.rows_in_batch)

    @property
    def rows_in_batch(self) -> int:
        return self.batch_size or USUAL_BATCH

    @property
    def steps_per_call(self) -> int:
        return _STEPS_PER_CALL if on_tensorflow() else 1

    def folds(self, asked_for: int | None) -> int | None:
        return asked_for

    def prefers_late(self, task: str, networks: int) -> bool:
        """Many labels peak early at one shared threshold, but networks' mean goes on gaining."""
        return networks > 1 and task == "multilabel"

    def length(self, rows: int) -> Length:
        steps = int(np.clip(math.ceil(rows / self.rows_in_batch), FEWEST_BATCHES, _MOST_STEPS))
        return Length(steps - steps % _STEPS_PER_CALL, self.max_epochs or 60)

    def optimizer(self, network: keras.Model, length: Length) -> keras.optimizers.Optimizer:
        if self.new_optimizer is None:
            optimizer = self._own_optimizer(network, length)
            spared = [one for one in network.trainable_variables if not is_kernel(one)]
            optimizer.exclude_from_weight_decay(spared)
            return optimizer
        optimizer = self.new_optimizer()
        if not isinstance(optimizer, keras.optimizers.Optimizer) or optimizer.built:
            raise TypeError(
                f"`optimizer` must return a new Keras optimizer at each call. Received: "
                f"{optimizer!r}. Pass a function such as `lambda: keras.optimizers.Adam(1e-4)`."
            )
        return optimizer

    def pacing(self, judge: Judge) -> list[keras.callbacks.Callback]:
        return [] if self.new_optimizer else [_SlowDown(judge, self.patience)]

    def _own_optimizer(self, network: keras.Model, length: Length) -> keras.optimizers.Optimizer:
        decay = 0.1 if self.weight_decay is None else float(self.weight_decay)
        return AveragingAdamW(float(self.learning_rate or 3e-3), weight_decay=decay, use_ema=True)

    def _check_own_optimizer(self) -> None:
        if not callable(self.new_optimizer):
            raise TypeError(
                "`optimizer` must be a function that returns a new Keras optimizer, so that each "
                f"network starts afresh. Received: optimizer={self.new_optimizer!r}. Pass one such "
                "as `lambda: keras.optimizers.Adam(1e-4)`."
            )
        for name in ("learning_rate", "weight_decay"):
            if (value := getattr(self, name)) is not None:
                raise ValueError(
                    f"Beside `optimizer`, {name}={value} would have no effect. Give it to your "
                    "optimizer instead."
                )


class FineTuning(Recipe):
    """For a large pretrained network: a few passes at a low rate, which rises and then falls."""

    @property
    def steps_per_call(self) -> int:
        return 1

    def folds(self, asked_for: int | None) -> int:
        return asked_for or 1

    def prefers_late(self, task: str, networks: int) -> bool:
        """The rate is lowest at the end, and few held-out rows cannot tell close epochs apart."""
        return True

    def length(self, rows: int) -> Length:
        steps = math.ceil(rows / self.rows_in_batch)
        epochs = np.clip(math.ceil(_FINE_TUNING_STEPS / steps), _FEWEST_EPOCHS, _MOST_EPOCHS)
        return Length(steps, self.max_epochs or int(epochs))

    def pacing(self, judge: Judge) -> list[keras.callbacks.Callback]:
        return []

    def _own_optimizer(self, network: keras.Model, length: Length) -> keras.optimizers.Optimizer:
        part, rate = pretrained_part(network), float(self.learning_rate or _HIGHEST_RATE)
        if part and part.tuned_size and not self.learning_rate:
            by_size = _PRETRAINED_RATE * (1e7 / part.tuned_size) ** _FALL_WITH_SIZE
            rate = min(rate, by_size * max(1, part.spread / _USUAL_SPREAD))
        decay = 0.01 if self.weight_decay is None else float(self.weight_decay)
        optimizer = TwoRateAdamW(warm_cosine(rate, length.steps), weight_decay=decay)
        if part and not self.learning_rate:
            optimizer.speed_up(part.new, min(_NEW_WEIGHTS_FASTER, _HIGHEST_NEW_RATE / rate))
        return optimizer


def warm_cosine(rate: float, steps: int) -> keras.optimizers.schedules.LearningRateSchedule:
    rising = math.ceil(_WARM_UP * steps)
    return keras.optimizers.schedules.CosineDecay(
        rate / rising, max(1, steps - rising), warmup_target=rate, warmup_steps=rising
    )


class _SlowDown(keras.callbacks.Callback):
    """Lowers the rate as the judge's score stalls."""

    def __init__(self, judge: Judge, patience: int) -> None:
        super().__init__()
        self._judge, self._after = judge, int(np.clip(patience // _SLOW_DOWNS, 1, _SLOW_DOWNS))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stale, optimizer = self._judge.stale_epochs, self.model.optimizer
        if stale and stale % self._after == 0:
            optimizer.learning_rate = optimizer.learning_rate * _SLOW_DOWN_BY
