"""`BestRule`: each epoch's score at its best rule, and the weights that go with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_eum import utilities
from keras_eum._base import arguments, keras_private
from keras_eum._base.backend import to_numpy
from keras_eum._base.warn import warn
from keras_eum._fit.halves import Halves, prints_of_all
from keras_eum._fit.predicting import Batches, Predictor, for_keras
from keras_eum._goal.objective import Objective
from keras_eum._rows.copies import unseen
from keras_eum._rows.fingerprints import prints_of
from keras_eum._rows.labelled import Rows, read_rows
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task, check_task
from keras_eum._rows.usable import check_both_kinds
from keras_eum.data._batches import sampled_rows
from keras_eum.decisions._certify import certified_rule, check_enough_rows, confidence_for
from keras_eum.decisions._choice import best_rule
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._tuner import SHRINKAGE
from keras_eum.layers import DecisionRule
from keras_eum.utilities._lookup import UtilityLike

# Where the utility is flat, the gain in that of the probabilities which counts as better.
_SOFT_GAIN = 1e-3
_REMEDY = "Fill in any gaps in the inputs, or lower the learning rate."


class BestRule(keras.callbacks.Callback):
    """Tunes a rule on validation rows after each epoch, and ends on the best weights.

    The score is logged as `val_<utility>_tuned`. To monitor it with `ModelCheckpoint` or
    `EarlyStopping`, list this callback before them and give them `mode="max"`. It is a little
    optimistic, since these rows choose both the rule and the epoch. If the optimizer keeps an
    average of the weights (`use_ema`), that is what is judged and kept.

    >>> x, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([0, 0, 1, 1])
    >>> model = keras.Sequential([keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")])
    >>> model.compile("adam", loss=eum.losses.UtilityLoss("f1"))
    >>> best = eum.callbacks.BestRule("f1", (x + 0.1, y))
    >>> _ = model.fit(x, y, epochs=2, callbacks=[best], verbose=0)
    >>> best.rule(model(x)).numpy().ravel().tolist()
    [0.0, 0.0, 1.0, 1.0]

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        validation_data: `(x, y)` or `(x, y, sample_weight)`, or a finite dataset of such batches.
        task: Needed only where the labels have the shape of the outputs, with several columns.
        patience: Stop after this many epochs without a better score.
        from_logits: Whether the outputs are logits. The rule then takes logits.
        ignore_class: A label value to leave out. This, `task` and `from_logits` are the
            compiled loss's unless given.
        top_k: Predict exactly this many labels for each row.
        batch_size: Rows predicted at a time, for arrays.
        confidence: The bounds of a `Constrained` utility hold on new rows with this probability,
            as in `decisions.tune_thresholds`, or training ends with a `ValueError`, on its best
            weights. Half of the rows are kept for that, and do not choose the epoch. `None` asks
            only that the validation rows meet the bounds.
        groups: For `confidence`: an id for each validation row, where rows are not independent.
        find_copies: Refuses validation rows that are among the arrays, or the
            `stratified_batches`, that the model trains on. For `confidence`, copies count once.

    Attributes:
        rule: The `DecisionRule` for the outputs of the best weights, once training has ended.
        scores: The score of each epoch. NaN where the model had diverged.
        best_epoch: The place of the best of them, from 0.
        monitor: The name of the score in the logs.
    """

    def __init__(
        self,
        utility: UtilityLike,
        validation_data: Any,
        *,
        task: Task | None = None,
        patience: int | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        top_k: int | None = None,
        batch_size: int = 256,
        confidence: float | None = arguments.CONFIDENCE,
        groups: Any = None,
        find_copies: bool = True,
    ) -> None:
        super().__init__()
        self._utility = utilities.get(utility)
        self._given = {
            "task": check_task(task),
            "from_logits": from_logits,
            "ignore_class": arguments.optional_integer("ignore_class", ignore_class),
        }
        self._patience = arguments.optional_integer("patience", patience, least=1)
        self._top_k = arguments.optional_integer("top_k", top_k, least=1)
        self._confidence = confidence_for(self._utility, confidence)
        self._groups, self._find_copies = groups, bool(find_copies)
        self._data, self._size = (
            validation_data,
            arguments.integer("batch_size", batch_size, least=1),
        )
        self._batches = _batches_of(validation_data, self._size)
        if isinstance(validation_data, tuple | list):
            check_paired(y=validation_data[1], groups=groups)
        self._halves: Halves | None = None
        self.monitor = f"val_{self._utility.name}_tuned"
        self.rule: DecisionRule | None = None
        self.scores: list[float] = []
        self.best_epoch: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.rule, self.scores, self.best_epoch = None, [], None
        self._predict = self._predictor()
        settings = keras_private.settings_of(self.model.loss)
        self._options: dict[str, Any] = {
            name: settings.get(name) if value is None else value
            for name, value in self._given.items()
        }
        self._averager = self._swapper_of_averages()
        self._follow_training_columns()
        # Rows that do not fit should not cost an epoch.
        for batch in self._batches:
            rows = self._read(batch)
            self._check_rows(Objective(self._utility, rows.task, rows.num_labels, self._top_k))
            return
        raise ValueError("`validation_data` is empty. Pass at least one row.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._averager is not None:
            self._averager.on_epoch_begin(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # The average stays in the model until the next epoch, for a checkpoint to find.
        if self._averager is not None:
            self._averager.on_epoch_end(epoch)
        try:
            problems = self._problems()
        except _Diverged as error:
            if self.best_epoch is None:
                raise
            warn(f"{error} An earlier epoch's weights will be kept.")
            self.scores.append(np.nan)
        else:
            self._judge(*problems)
        if logs is not None:
            logs[self.monitor] = self.scores[-1]
        if self._patience and self._stale_epochs() >= self._patience:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if self.best_epoch is None:
            return
        self.model.set_weights(self._weights)
        # A later `EarlyStopping` may put back other weights, which the rule would not fit.
        _after_all_callbacks(self.model, lambda: self.model.set_weights(self._weights))
        self._finish(*self._best_problems)

    def _judge(self, problem: Problem, apart: Problem | None) -> None:
        rule, score = self._tuned(problem)
        soft = problem.value_at(problem.probabilities)
        if self.best_epoch is None or (score, soft) > self._to_beat:
            self._best_rule, self.best_epoch = rule, len(self.scores)
            self._to_beat: tuple[float, float] = score, soft + _SOFT_GAIN
            self._weights, self._best_problems = self.model.get_weights(), (problem, apart)
        self.scores.append(score)

    def _predictor(self) -> Predictor:
        return Predictor(self.model)

    def _tuned(self, problem: Problem) -> tuple[DecisionRule | None, float]:
        rule = best_rule(problem)
        return rule, problem.value_of(rule)

    def _finish(self, problem: Problem, apart: Problem | None) -> None:
        if apart is None or self._confidence is None:
            assert self._best_rule is not None
            self.rule = problem.checked(self._best_rule)
        else:
            rows = len(problem.labels) + len(apart.labels)
            self.rule = certified_rule(apart, self._confidence, SHRINKAGE, problem, rows)

    def _swapper_of_averages(self) -> keras.callbacks.SwapEMAWeights | None:
        """The user's own, if there is one: a second would swap the weights back."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if not getattr(optimizer, "use_ema", False):
            return None
        for callback in keras_private.running_callbacks():
            if isinstance(callback, keras.callbacks.SwapEMAWeights) and callback.swap_on_epoch:
                return callback
        swapper = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        swapper.set_model(self.model)
        swapper.set_params(self.params)
        return swapper

    def _follow_training_columns(self) -> None:
        names = [column_names(part) for part in _training_arrays() or ()]
        if any(names) and isinstance(self._data, tuple | list):
            pairs = zip(self._data[:2], names, strict=True)
            ordered = [in_column_order("validation_data", *pair) for pair in pairs]
            self._batches = _batches_of((*ordered, *self._data[2:]), self._size)

    def _check_rows(self, objective: Objective) -> None:
        training = _training_arrays()
        if self._confidence is not None:
            self._halves = Halves(self._batches, self._groups, training, self._find_copies)
        elif training and self._find_copies:
            unseen(prints_of(*training), prints_of_all(self._batches))
        problem, apart = self._problems()
        if apart is not None and self._confidence is not None:
            rows = len(problem.labels) + len(apart.labels)
            check_enough_rows(objective, apart.sample, self._confidence, rows)
        check_both_kinds("validation_data", problem.labels, problem.weights)

    def _stale_epochs(self) -> int:
        return len(self.scores) - 1 - (self.best_epoch or 0)

    def _problems(self) -> tuple[Problem, Problem | None]:
        """The rows that choose the epoch, and any that are kept apart."""
        # The outputs need not show it: a ReLU can turn NaN into zero.
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights):
            raise _Diverged(f"Training has made the model's weights NaN or infinite. {_REMEDY}")
        halves, parts, keys = self._halves, [], []
        for batch in self._batches:
            parts.append(self._read(batch))
            keys += [] if halves is None else [halves.keys_of(batch)]
        y, outputs, weights = (
            np.concatenate([getattr(rows, name) for rows in parts])
            for name in ("labels", "outputs", "weights")
        )

        def problem(rows: Any, groups: Any = None) -> Problem:
            given = y[rows], outputs[rows], parts[0].task, weights[rows]
            from_logits = self._options["from_logits"]
            return Problem(self._utility, *given, from_logits, self._top_k, groups=groups)

        if halves is None:
            return problem(slice(None)), None
        # An image's pixels, or a sequence's steps, go with it.
        sizes = [
            [len(one.labels) // len(own)] * len(own) for one, own in zip(parts, keys, strict=True)
        ]
        examples = np.repeat(halves.places(np.concatenate(keys)), np.concatenate(sizes))
        apart = halves.apart[examples]
        return problem(halves.choosing[examples]), problem(apart, halves.units[examples[apart]])

    def _read(self, batch: Any) -> Rows:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
            raise ValueError(
                "`validation_data` must give batches of (x, y) or (x, y, sample_weight). "
                f"Received: a {type(batch).__name__}. Zip the labels to the inputs."
            )
        outputs = self._predict(batch[0])
        y, weights = for_keras((*batch, None)[1:3])
        try:
            return read_rows(
                y, outputs, weights, **self._options, on_host=True, name="outputs", whole_rows=True
            )
        except ValueError as error:
            if np.isfinite(to_numpy(outputs).astype("float32")).all():
                raise
            raise _Diverged(
                f"The model's outputs for the validation rows hold NaN or infinity. {_REMEDY}"
            ) from error


class _Diverged(ValueError):
    pass


def _training_arrays() -> tuple[Any, Any] | None:
    """Of the `fit` that is running, unless it has a dataset that does not know them."""
    fit = keras_private.running_fit()
    return sampled_rows(fit.get("x")) if fit.get("y") is None else (fit["x"], fit["y"])


def _batches_of(data: Any, size: int) -> Iterable[Any]:
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        x, y, weights = (*data, None)[:3]
        return Batches.of("validation_data", x, y, weights, size)
    endless = hasattr(data, "cardinality") and data.cardinality() == -1
    is_table = hasattr(data, "shape") or isinstance(data, dict | str | tuple | list)
    if endless or is_table or isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise ValueError(
            "`validation_data` must be (x, y), (x, y, sample_weight), or a dataset that ends and "
            f"can be read again. Received: {'an endless' if endless else 'a'} "
            f"{type(data).__name__}. Pass one of those, without `repeat`."
        )
    return data


def _after_all_callbacks(model: keras.Model, action: Callable[[], None]) -> None:
    """Keras puts `History` last in the list."""
    history = getattr(model, "history", None)
    if history is not None:

        def once(logs: Any = None) -> None:
            del history.on_train_end
            action()

        history.on_train_end = once
