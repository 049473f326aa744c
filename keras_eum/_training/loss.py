"""`UtilityLoss`: one minus the utility of a batch's soft counts."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_eum import utilities
from keras_eum._base import arguments, backend
from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, dtype_of
from keras_eum._goal.examples import ExampleObjective, objective_for
from keras_eum._goal.objective import Objective, serialize, without_context
from keras_eum._goal.trade_offs import warn_if_gamed
from keras_eum._rows.confusion import Counts, count
from keras_eum._rows.labelled import read_rows
from keras_eum._rows.rows import Rows
from keras_eum._rows.tasks import Task, check_task
from keras_eum._training import added_loss, surrogates, withheld_weights
from keras_eum._training.example_loss import loss_by_example
from keras_eum._training.surrogates import with_gradient_of
from keras_eum.utilities._lookup import UtilityLike


@keras.saving.register_keras_serializable(package="keras_eum")
class UtilityLoss(keras.losses.Loss):
    """One minus the utility of a batch's soft confusion counts.

    Sample weights and masks enter the counts, and under `tf.distribute` the counts are
    those of the global batch. Each replica returns its equal part of the loss, so a
    custom loop must not divide again. For a `Constrained` utility the value includes a
    quadratic penalty. Bad labels raise; under XLA, which cannot, the loss is NaN and
    the batch gives no gradient.

    >>> loss = eum.losses.UtilityLoss("f1")
    >>> print(f"{loss([1, 0, 0, 0], [0.8, 0.1, 0.1, 0.0]):.2f}")
    0.20

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        task: `"binary"`, `"multiclass"` or `"multilabel"`. Needed only where the labels
            have the shape of the outputs, with several columns.
        from_logits: Whether the outputs are logits.
        ignore_class: A label value to leave out, such as 255 or -1.
        gradient: `"log"` descends cross-entropy with the utility's prices as costs.
            `"exact"` differentiates the utility itself, as the EUM paper does. For a `PerExample`
            goal, `"log"` adds plain cross-entropy to that, and a cost on the logarithm of a false
            alarm's size in an empty example.
        name: The name of the loss.
        extra_loss: A Keras loss to add, such as `"binary_crossentropy"`, or another
            `UtilityLoss`. Weights, masks and `ignore_class` reach both. Give it the same
            `from_logits`. With a weight for each label, it must return a value for each.
        extra_weight: What `extra_loss` is multiplied by.
        label_smoothing: As in Keras's cross-entropies, for `gradient="log"`. It softens each row's
            target and leaves the counts alone, which smoothing the labels yourself would not.
    """

    def __init__(
        self,
        utility: UtilityLike,
        *,
        task: Task | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        gradient: str = "log",
        name: str | None = None,
        extra_loss: Any = None,
        extra_weight: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        self.utility = without_context(utilities.get(utility))
        super().__init__(name=name or f"{self.utility.name}_loss", dtype="float32")
        self.task = check_task(task)
        self.from_logits = bool(from_logits)
        self.ignore_class = arguments.optional_integer("ignore_class", ignore_class)
        self.gradient = arguments.one_of("gradient", gradient, ("log", "exact"))
        self.extra_loss = added_loss.read(
            extra_loss, task=task, from_logits=self.from_logits, ignore_class=ignore_class
        )
        self.extra_weight = arguments.number("extra_weight", extra_weight, least=0)
        self.label_smoothing = arguments.number(
            "label_smoothing", label_smoothing, least=0, below=1
        )
        if self.label_smoothing and self.gradient == "exact":
            raise ValueError(
                f"label_smoothing={label_smoothing} softens the targets of a cross-entropy, and "
                "gradient='exact' has none. Drop one of the two."
            )
        self._judged = self.extra_loss is not None  # which may supply the trade-off

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        # The base class would weight the finished scalar, and cast the labels.
        rows = read_rows(
            y_true,
            y_pred,
            sample_weight,
            task=self.task,
            from_logits=self.from_logits,
            ignore_class=self.ignore_class,
            factors=withheld_weights.for_loss(y_pred),
        )
        return self._of_rows(rows, y_pred, surrogates.price_source.get())

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        return UtilityLoss.__call__(self, y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        names = "task", "from_logits", "ignore_class", "gradient", "label_smoothing", "name"
        config = {name: getattr(self, name) for name in (*names, "extra_weight")}
        extra_loss = added_loss.serialize(self.extra_loss)
        return {"utility": serialize(self.utility), "extra_loss": extra_loss, **config}

    def _of_rows(
        self, rows: Rows, y_pred: Any, price_at: Callable[[Counts], Counts] | None = None
    ) -> Tensor:
        """`price_at` maps the batch's counts to those that set the prices."""
        objective = objective_for(
            self.utility, rows.task, rows.num_labels, has_positions=rows.has_positions
        )
        if not self._judged:
            self._judged = True
            warn_if_gamed(objective)
        invalid = ops.cast(~(rows.valid & self._sums_to_one(rows)), dtype_of(rows.outputs))
        if not isinstance(objective, ExampleObjective):
            found = self._pooled(objective, rows, y_pred, invalid, price_at)
        else:
            if price_at is not None:
                raise ValueError(
                    f"`count_momentum` needs counts that add up over rows, and utility="
                    f"{self.utility.name!r} is a mean over examples. Drop `count_momentum`."
                )
            options = self.gradient == "exact", self.label_smoothing
            found = loss_by_example(objective, rows, y_pred, invalid, *options)
        surrogate, utility, per_weight = found
        loss = with_gradient_of(surrogate, ops.stop_gradient(1 - utility) / backend.replica_count())
        if isinstance(self.extra_loss, UtilityLoss):
            extra = self.extra_loss._of_rows(rows, y_pred)  # noqa: SLF001
        elif self.extra_loss is not None:
            own = per_weight * added_loss.weighted_sum(self.extra_loss, rows)
            (whole,) = backend.sum_over_replicas([ops.stop_gradient(own)])
            extra = with_gradient_of(own, whole / backend.replica_count())
        else:
            return loss
        return loss + self.extra_weight * extra

    def _pooled(
        self,
        objective: Objective,
        rows: Rows,
        y_pred: Any,
        invalid: Tensor,
        price_at: Callable[[Counts], Counts] | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This replica's surrogate, the global batch's utility, and one over its weight."""
        probabilities = rows.probabilities
        local = count(rows.labels, probabilities, rows.weights, full_matrix=objective.full_matrix)
        *parts, invalid = backend.sum_over_replicas([*map(ops.stop_gradient, local), invalid])
        counts = Counts(ops.where(invalid > 0, 0.0, part) for part in parts)

        shares = counts.shares
        priced = counts
        if self.label_smoothing:
            sharp = surrogates.unsmoothed(probabilities, rows.task, self.label_smoothing)
            own = count(rows.labels, sharp, rows.weights, full_matrix=objective.full_matrix)
            summed = backend.sum_over_replicas(own)
            priced = Counts(ops.where(invalid > 0, 0.0, part) for part in summed)
        priced = priced if price_at is None else price_at(priced)
        priced = shares if priced is counts else priced.shares
        is_log = self.gradient == "log"
        prices = surrogates.log_prices(objective, priced) if is_log else objective.prices(priced)
        total = ops.reshape(counts.total, ())
        per_weight = ops.where(total > 0, 1 / total, 0.0)
        prices = prices.map(lambda price: ops.stop_gradient(price * per_weight))
        if is_log:
            logs = surrogates.log_probabilities(rows, y_pred)
            surrogate = surrogates.log(rows, prices, *logs, self.label_smoothing)
        else:
            surrogate = surrogates.exact(local, prices)
        utility = objective.smooth_value(shares) if objective.limits else objective.value(counts)
        return surrogate, ops.where(invalid > 0, float("nan"), utility), per_weight

    def _sums_to_one(self, rows: Rows) -> Any:
        if rows.task != "multiclass" or self.from_logits:
            return True
        sums = ops.sum(rows.outputs, axis=-1, keepdims=True)
        problem = "Each row of a multi-class `y_pred` must sum to 1"
        remedy = "End the model with a softmax, or pass from_logits=True for logits."
        return require((ops.abs(sums - 1) < 0.05) | (rows.weights == 0), sums, problem, remedy)
