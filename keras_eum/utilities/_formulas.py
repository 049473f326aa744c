"""The formulas, on counts `(..., m)`. Each is 0 where scikit-learn has 0/0."""

from collections.abc import Callable

from keras_eum._base.backend import Tensor
from keras_eum._base.ops import ops
from keras_eum._rows.confusion import Confusion, Counts, occurs, ratio

Formula = Callable[[Confusion], Tensor]
# Of class recalls and a 0/1 mark of the classes that occur, along the last axis.
RecallMean = Callable[[Tensor, Tensor], Tensor]

_SOFT_MINIMUM_TEMPERATURE = 0.02
_NO_RECALL = 1e-15


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return ratio(ops.sum(values * weights, axis=-1), ops.sum(weights, axis=-1))


def each_class(c: Confusion) -> Confusion:
    """A binary confusion as two classes; any other as it is."""
    if c.task != "binary":
        return c
    pairs = ((c.tn, c.tp), (c.fn, c.fp), (c.fp, c.fn), (c.tp, c.tn))
    return Counts(ops.concatenate(pair, axis=-1) for pair in pairs).confusion("multiclass")


def _root(value: Tensor) -> Tensor:
    """A square root whose gradient at zero is finite."""
    positive = occurs(value)
    return ops.sqrt(value + (1 - positive)) * positive


# One value for each label.


def precision(c: Confusion) -> Tensor:
    return ratio(c.tp, c.tp + c.fp)


def recall(c: Confusion) -> Tensor:
    return ratio(c.tp, c.tp + c.fn)


def f_beta(c: Confusion, beta: float) -> Tensor:
    hits = (1 + beta**2) * c.tp
    return ratio(hits, hits + beta**2 * c.fn + c.fp)


def jaccard(c: Confusion) -> Tensor:
    return ratio(c.tp, c.tp + c.fp + c.fn)


def specificity(c: Confusion) -> Tensor:
    return ratio(c.tn, c.tn + c.fp)


def false_positive_rate(c: Confusion) -> Tensor:
    return ratio(c.fp, c.tn + c.fp)


def positive_rate(c: Confusion) -> Tensor:
    return ratio(c.tp + c.fp, c.tp + c.fp + c.fn + c.tn)


def label_accuracy(c: Confusion) -> Tensor:
    return ratio(c.tp + c.tn, c.tp + c.fp + c.fn + c.tn)


def of_both_rates(c: Confusion, mean: RecallMean) -> Tensor:
    if mean is geometric_mean:  # in far fewer operations, which a loop over rows feels
        return _root(specificity(c) * recall(c))
    rates = ops.stack([specificity(c), recall(c)], axis=-1)
    return mean(rates, ops.ones_like(rates))


# Means of the recalls of the classes that are marked present.


def _without_zeros(recalls: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Recalls that are safe to divide by, and 1 where no class's recall was zero."""
    missed = 1 - occurs(recalls, _NO_RECALL)
    alive = (1 - ops.max(missed * present, axis=-1)) * ops.max(present, axis=-1)
    return recalls + missed, alive


def geometric_mean(recalls: Tensor, present: Tensor) -> Tensor:
    safe, alive = _without_zeros(recalls, present)
    return ops.exp(weighted_mean(ops.log(safe), present)) * alive


def harmonic_mean(recalls: Tensor, present: Tensor) -> Tensor:
    safe, alive = _without_zeros(recalls, present)
    return ratio(alive, weighted_mean(1 / safe, present))


def quadratic_mean(recalls: Tensor, present: Tensor) -> Tensor:
    misses = 1 - recalls
    return (1 - _root(weighted_mean(misses * misses, present))) * ops.max(present, axis=-1)


def minimum(recalls: Tensor, present: Tensor) -> Tensor:
    return ops.min(recalls + (1 - present), axis=-1) * ops.max(present, axis=-1)


def soft_minimum(recalls: Tensor, present: Tensor) -> Tensor:
    scaled = (recalls + 2 * (1 - present)) / _SOFT_MINIMUM_TEMPERATURE
    least = ops.stop_gradient(ops.min(scaled, axis=-1))
    spread = ops.sum(ops.exp(least[..., None] - scaled), axis=-1)
    return _SOFT_MINIMUM_TEMPERATURE * (least - ops.log(spread))


# One value for a single-label task.


def of_class_recalls(c: Confusion, mean: RecallMean) -> Tensor:
    """As in scikit-learn's balanced accuracy, an absent class is left out.

    The other means keep both sides of a binary task: without positives, predicting
    nothing would score 1.
    """
    if c.task == "binary" and mean is not weighted_mean:
        return of_both_rates(c, mean)[..., 0]
    c = each_class(c)
    return mean(recall(c), occurs(c.tp + c.fn))


def accuracy(c: Confusion) -> Tensor:
    c = each_class(c)
    return ratio(ops.sum(c.tp, axis=-1), ops.sum(c.tp + c.fn, axis=-1))


def _covariance(c: Confusion) -> Tensor:
    # Unlike the textbook form, this does not cancel to noise when a class is rare.
    return ops.sum(c.tp * c.tn - c.fp * c.fn, axis=-1)


def mcc(c: Confusion) -> Tensor:
    true = ops.sum((c.tp + c.fn) * (c.fp + c.tn), axis=-1)
    predicted = ops.sum((c.tp + c.fp) * (c.fn + c.tn), axis=-1)
    return ratio(_covariance(c), _root(true) * _root(predicted))


def kappa(c: Confusion) -> Tensor:
    c = each_class(c)
    return ratio(_covariance(c), ops.sum((c.tp + c.fn) * (c.fn + c.tn), axis=-1))


def quadratic_kappa(c: Confusion) -> Tensor:
    matrix = c.matrix
    true, predicted = ops.sum(matrix, axis=-1), ops.sum(matrix, axis=-2)
    # scikit-learn measures distance in ranks among the classes that occur.
    rank = ops.cumsum(occurs(true + predicted), axis=-1)
    distance = ops.square(rank[..., :, None] - rank[..., None, :])
    chance = ops.sum(distance * true[..., :, None] * predicted[..., None, :], axis=(-2, -1))
    observed = ops.sum(distance * matrix, axis=(-2, -1)) * ops.sum(true, axis=-1)
    return ratio(chance - observed, chance)
