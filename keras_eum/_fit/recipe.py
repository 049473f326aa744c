"""How one network trains: its optimizer, the length of an epoch, and when it slows down."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._base import arguments
from keras_eum._fit.batches import FEWEST_BATCHES
from keras_eum._fit.judge import Judge

# A call of several steps spares a small network most of Keras's overhead.
STEPS_PER_CALL = 10
# Of an epoch, so that a large table is judged before a whole pass.
_MOST_STEPS = 1000
# After this many epochs without a better score, which is three times within the usual patience.
_SLOW_DOWN_AFTER, _SLOW_DOWN_BY = 3, 0.4


@dataclass(frozen=True)
class Recipe:
    loss: Any  # None for the utility's own
    batch_size: int
    learning_rate: float
    weight_decay: float
    max_epochs: int
    patience: int
    jit_compile: bool | str
    verbose: int

    def __post_init__(self) -> None:
        arguments.integer("batch_size", self.batch_size, least=1, most=arguments.MOST_BATCH_ROWS)
        arguments.number("learning_rate", self.learning_rate, above=0)
        arguments.number("weight_decay", self.weight_decay, least=0)
        arguments.integer("max_epochs", self.max_epochs, least=1)
        arguments.integer("patience", self.patience, least=1)
        arguments.one_of("jit_compile", self.jit_compile, ("auto", True, False))
        arguments.one_of("verbose", self.verbose, (0, 1, 2))

    def optimizer(self) -> keras.optimizers.Optimizer:
        rate, decay = float(self.learning_rate), float(self.weight_decay)
        return AveragingAdamW(rate, weight_decay=decay, use_ema=True)

    def fit_options(self, rows: int, judge: Judge) -> dict[str, Any]:
        steps = int(np.clip(math.ceil(rows / self.batch_size), FEWEST_BATCHES, _MOST_STEPS))
        return {
            "steps_per_epoch": steps - steps % STEPS_PER_CALL,
            "epochs": self.max_epochs,
            "callbacks": [judge, _Pace(judge, is_shown=self.verbose == 1)],
            "verbose": 2 if self.verbose == 2 else 0,
        }


class AveragingAdamW(keras.optimizers.AdamW):
    """Averages the weights over about the last tenth of the steps, however many there are."""

    @property
    def ema_momentum(self) -> Any:
        return ops.relu(1 - 10 / ops.cast(self.iterations + 1, "float32"))

    @ema_momentum.setter
    def ema_momentum(self, value: float) -> None:
        pass


class _Pace(keras.callbacks.Callback):
    """Slows down as the judge's score stalls, and shows the best so far."""

    def __init__(self, judge: Judge, *, is_shown: bool) -> None:
        super().__init__()
        self._judge = judge
        self._bar = keras.utils.Progbar(
            None, verbose=is_shown, stateful_metrics=["best"], unit_name="epoch"
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stale, optimizer = self._judge.stale_epochs, self.model.optimizer
        if stale and stale % _SLOW_DOWN_AFTER == 0:
            optimizer.learning_rate = optimizer.learning_rate * _SLOW_DOWN_BY
        last = self.model.stop_training or epoch + 1 == self.params["epochs"]
        self._bar.update(epoch + 1, [("best", np.nanmax(self._judge.scores))], finalize=last)
