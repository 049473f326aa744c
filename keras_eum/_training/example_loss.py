"""The loss of a `PerExample` goal.

The "log" prices of pooled goals would hardly charge an image that scores near 0 for its false
positives. An empty example with a summed probability s scores `empty` / (1 + s), whose gradient
fades as s grows, so that of a logarithm takes its place.
"""

from typing import Any

from keras import ops

from keras_eum._base import backend
from keras_eum._base.backend import Tensor, dtype_of
from keras_eum._goal.examples import ExampleObjective, nearly_blank
from keras_eum._rows.confusion import Counts
from keras_eum._rows.rows import Rows
from keras_eum._training import surrogates

# Of the mean cross-entropy, beside the utility. A row of a table has too few entries to steer by.
_CROSS_ENTROPY, _CROSS_ENTROPY_OF_TABLES = 1.0, 10.0
# What a false alarm in an empty example costs, for each factor of e in its size.
_FALSE_ALARM = 0.1


def loss_by_example(
    objective: ExampleObjective,
    rows: Rows,
    y_pred: Any,
    invalid: Tensor,
    is_exact: bool,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """This replica's surrogate, the global batch's utility, and one over its weight."""
    found = objective.count(rows, rows.probabilities)
    tallies = objective.tallies(found, nearly_blank if is_exact else _blank_with_log_gradient)
    local = [part for tally in tallies for part in tally]
    counts = found.summed
    sent = [*map(ops.stop_gradient, [*local, *counts]), invalid]
    *sums, invalid = backend.sum_over_replicas(sent)
    sums = [ops.where(invalid > 0, 0.0, part) for part in sums]
    whole, counts = tuple(sums[: len(local)]), Counts(sums[len(local) :])
    unit = objective.unit(counts)

    def utility(parts: tuple[Tensor, ...]) -> Tensor:
        each = iter(parts)
        return objective.penalized([Counts(next(each) for _ in one) for one in tallies], unit)

    total = ops.reshape(counts.total, ())
    per_weight = ops.where(total > 0, 1 / total, 0.0)
    prices = Counts(backend.gradient(utility, whole))
    prices = prices.map(lambda price: ops.stop_gradient(ops.where(total > 0, price, 0.0)))
    surrogate = surrogates.exact(Counts(local), prices)
    if not is_exact:
        weight = _CROSS_ENTROPY if rows.has_positions else _CROSS_ENTROPY_OF_TABLES
        entropy = surrogates.cross_entropy(rows, y_pred, smoothing)
        surrogate += weight * ops.cast(unit, dtype_of(entropy)) * per_weight * entropy
    return surrogate, ops.where(invalid > 0, float("nan"), utility(whole)), per_weight


def _blank_with_log_gradient(flagged: Tensor) -> Tensor:
    """The value's own gradient fades with the square of a false alarm's size."""
    cost = -_FALSE_ALARM * ops.log1p(flagged)
    return surrogates.with_gradient_of(cost, ops.stop_gradient(nearly_blank(flagged)))
