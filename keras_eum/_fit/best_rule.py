"""`BestRule`: each epoch's score at its best rule, and the weights that go with it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from keras_eum import utilities
from keras_eum._base import arguments, keras_private
from keras_eum._fit.batches import Batches
from keras_eum._fit.halves import Halves, prints_of_all
from keras_eum._fit.judge import Judge
from keras_eum._fit.predicting import Predictor
from keras_eum._goal.objective import is_per_example
from keras_eum._rows.copies import unseen
from keras_eum._rows.fingerprints import prints_of
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.rows import Rows
from keras_eum._rows.tasks import Task, check_task
from keras_eum._rows.usable import check_both_kinds
from keras_eum.data._batches import sampled_rows
from keras_eum.decisions._certify import check_enough_rows, confidence_for, final_rule
from keras_eum.decisions._choice import best_decisions
from keras_eum.decisions._problem import Problem
from keras_eum.layers import DecisionRule
from keras_eum.utilities._lookup import UtilityLike


class BestRule(Judge):
    """Tunes a rule on validation rows after each epoch, and ends on the best weights.

    The score is logged as `val_<utility>_tuned`. To monitor it with `ModelCheckpoint` or
    `EarlyStopping`, list this callback before them and give them `mode="max"`. It is a little
    optimistic, since these rows choose both the rule and the epoch. If the optimizer keeps an
    average of the weights (`use_ema`), that is what is judged and kept. These weights prevail over
    those that an `EarlyStopping` restores, since the rule fits no others.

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
        self._utility = utilities.get(utility)
        patience = arguments.optional_integer("patience", patience, least=1)
        super().__init__(self._utility, self._choosing, best_decisions, patience)
        self._given = {
            "task": check_task(task),
            "from_logits": from_logits,
            "ignore_class": arguments.optional_integer("ignore_class", ignore_class),
        }
        self._top_k = arguments.optional_integer("top_k", top_k, least=1)
        self._confidence = confidence_for(self._utility, confidence)
        self._groups, self._find_copies = groups, bool(find_copies)
        self._data = validation_data
        self._size = arguments.integer("batch_size", batch_size, least=1)
        self._batches = _batches_of(validation_data, self._size)
        if isinstance(validation_data, tuple | list):
            check_paired(y=validation_data[1], groups=groups)
        self._halves: Halves | None = None
        self.rule: DecisionRule | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        settings, given = keras_private.settings_of(self.model.loss), self._given.items()
        options = {name: settings.get(name) if value is None else value for name, value in given}
        options["whole_examples"] = is_per_example(self._utility)
        self.rule, self._predictor = None, Predictor(self.model, **options)
        training = _training_arrays()
        self._follow_columns_of(training)
        # Rows that do not fit should not cost an epoch.
        if (first := next(iter(self._batches), None)) is None:
            raise ValueError("`validation_data` is empty. Pass at least one row.")
        self._objective = Problem.of(self._utility, self._predictor(first), self._top_k).objective
        if self._confidence is not None:
            self._halves = Halves(self._batches, self._groups, training, self._find_copies)
        elif training and self._find_copies:
            unseen(prints_of(*training), prints_of_all(self._batches))
        problem, apart = self._problems()
        if apart is not None and self._confidence is not None:
            check_enough_rows(apart, self._confidence, _size_of(problem, apart))
        check_both_kinds("validation_data", problem.rows)

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        if self.best_epoch is not None:
            problems = self._problems()
            self.rule = final_rule(*problems, self._confidence, _size_of(*problems))

    def _follow_columns_of(self, training: tuple[Any, Any] | None) -> None:
        names = [column_names(part) for part in training or ()]
        if any(names) and isinstance(self._data, tuple | list):
            pairs = zip(self._data[:2], names, strict=True)
            ordered = [in_column_order("validation_data", *pair) for pair in pairs]
            self._batches = _batches_of((*ordered, *self._data[2:]), self._size)

    def _choosing(self) -> Problem:
        return self._problems()[0]

    def _problems(self) -> tuple[Problem, Problem | None]:
        """The rows that choose the epoch, and any that are kept apart."""
        if (halves := self._halves) is None:
            return Problem.on(self._objective, self._predictor.rows(self._batches)), None
        pairs = [(self._predictor(batch), halves.keys_of(batch)) for batch in self._batches]
        parts, keys = zip(*pairs, strict=True)
        # An image's pixels, or a sequence's steps, go with it.
        sizes = [[len(one.labels) // len(own)] * len(own) for one, own in pairs]
        examples = np.repeat(halves.places(np.concatenate(keys)), np.concatenate(sizes))
        whole = Problem(self._objective, replace(Rows.joined(parts), units=halves.units[examples]))
        return whole.only(halves.choosing[examples]), whole.only(halves.apart[examples])


def _size_of(*problems: Problem | None) -> int:
    return sum(problem.rows.num_examples for problem in problems if problem)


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
