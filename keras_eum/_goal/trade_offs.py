"""Finds utilities that a useless classifier maximizes, by trying such classifiers on them."""

from collections.abc import Iterator

import numpy as np

from keras_eum._base.warn import warn
from keras_eum._goal.objective import Objective
from keras_eum._rows.confusion import Counts

_PRIORS = (0.03, 0.4)
_FEW = 0.01  # the share of the positives that the surest rows hold
_FAIR_RECALL = 0.7


def warn_if_gamed(objective: Objective) -> None:
    if trick := next(_tricks(objective), None):
        warn(
            f"utility={objective.utility.name!r} has no trade-off, and is easily gamed: {trick} "
            "scores as well as a good classifier. Use one that pays for both kinds of error, "
            "such as F1, or add a bound with `Constrained`."
        )


def _tricks(objective: Objective) -> Iterator[str]:
    m = objective.columns

    def flagging(prior: float, recall: float, false_alarms: float) -> Counts:
        tp, fp = prior * recall, (1 - prior) * false_alarms
        return Counts(np.full(m, cell) for cell in (tp, fp, prior - tp, 1 - prior - fp))

    def choosing(recall: float, rest_to: int | None = None) -> Counts:
        """Classes of one size, whose misses go to one class or to all others alike."""
        hits, misses = np.full(m, recall / m), (1 - recall) / m
        if objective.full_matrix:
            spread = (1 - np.eye(m)) / (m - 1) if rest_to is None else np.eye(m)[[rest_to] * m]
            return Counts([np.diag(hits) + misses * spread])
        fp = np.full(m, misses)
        if rest_to is not None:
            fp[:], fp[rest_to], hits[rest_to] = 0, (m - 1) * misses, 1 / m
        return Counts((hits, fp, 1 / m - hits, 1 - 1 / m - fp))

    def matches(trick: tuple[float, float]) -> bool:
        return all(
            _no_worse(objective, flagging(prior, *trick), flagging(prior, 1, 0))
            for prior in _PRIORS
        )

    if objective.budget is None:
        for name, trick in (
            ("predicting every row", (1.0, 1.0)),
            ("predicting no row", (0.0, 0.0)),
            ("predicting only the surest few rows", (_FEW, 0.0)),
        ):
            if matches(trick):
                yield name
    elif objective.budget < m:
        for label in (0, m - 1):
            if _no_worse(objective, choosing(0, label), choosing(1)):
                yield f"predicting label {label} for every row"
        dumping = choosing(_FEW, m - 1), choosing(_FAIR_RECALL)
        if not objective.full_matrix and matches((_FEW, 0.0)) and _no_worse(objective, *dumping):
            yield "giving all doubtful rows to a few labels"


def _no_worse(objective: Objective, trick: Counts, honest: Counts) -> bool:
    """In the objective, and toward every bound."""
    for sign, part in objective.signed_parts:
        found, wanted = (sign * float(part.value(counts)) for counts in (trick, honest))
        if not found >= wanted - 1e-12 * abs(wanted):
            return False
    return True
