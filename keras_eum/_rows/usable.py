"""Whether labelled scores can teach a rule or a calibration anything."""

import numpy as np

from keras_eum._rows.rows import Rows

# In standard errors: how far scores must rank the wrong way to be refused, and how well the digits
# that float32 drops must rank for their loss to matter.
_BACKWARDS, _INFORMATIVE = 5.0, 3.0
_BEYOND_CHANCE = 2.0
_RANKED_ENTRIES = 2**21
# A label that a model failed to learn may rank a little backwards, but not to this area under ROC.
_REVERSED_AREA = 0.25


def check_both_kinds(name: str, rows: Rows) -> None:
    labels, weights = rows.labels, rows.weights
    positives, negatives = ((weights * side).any(axis=0) for side in (labels, 1 - labels))
    if not (positives & negatives).any():
        lacking = "rows of one class only" if positives.any() else "no positive row"
        raise ValueError(
            f"`{name}` must have positive and negative rows, to learn where they part. Received: "
            f"{lacking} among {len(labels):,}. Pass rows of both kinds, as a split that is "
            "stratified by the label gives."
        )


def check_not_backwards(rows: Rows, *, each_column: bool = False) -> None:
    """By ranks, which a few extreme scores cannot decide."""
    if is_backwards(rows):
        raise ValueError(
            "`probabilities` must rise with the label. Received: scores that are lower for "
            "positive rows than for the others. Pass the positive class's column, or 1 - p; with "
            "several columns, put them in the order of the classes."
        )
    if each_column:
        _check_each_column(*_ranked(rows, rows.outputs))


def is_backwards(rows: Rows) -> bool:
    return _agreement(*_ranked(rows, rows.outputs)) < -_BACKWARDS


def is_at_chance(rows: Rows) -> bool:
    """Whether the outputs tell nothing about the labels, where the rows are enough to show it."""
    ranks, labels, weights = _ranked(rows, rows.probabilities)
    perfect = ranks_of(labels + ranks / 2)
    is_testable = _agreement(perfect, labels, weights) > 3 * _BEYOND_CHANCE
    return is_testable and _agreement(ranks, labels, weights) < _BEYOND_CHANCE


def _ranked(rows: Rows, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    taken = slice(None, None, rows.labels.size // _RANKED_ENTRIES + 1)
    labels = rows.labels[taken]
    return ranks_of(scores[taken]), labels, np.broadcast_to(rows.weights[taken], labels.shape)


def _check_each_column(ranks: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    sides = (weights * labels, weights * (1 - labels))
    high, low = ((ranks * side).sum(axis=0) / np.maximum(side.sum(axis=0), 1e-30) for side in sides)
    for j in np.flatnonzero(0.5 + high - low < _REVERSED_AREA):
        if _agreement(*(part[:, [j]] for part in (ranks, labels, weights))) < -_BACKWARDS:
            raise ValueError(
                f"`probabilities` must rise with the label. Received: column {j}, which is far "
                "lower for its positive rows than for the others. Put the columns in the order of "
                "the labels, or pass 1 - p for that one."
            )


def lost_in_float32(rows: Rows) -> ValueError | None:
    """The error for rows that their float64 scores tell apart, and float32 does not."""
    exact, rounded, labels = rows.unrounded, rows.outputs, rows.labels
    for j in np.flatnonzero((exact != rounded).any(axis=0)):
        order = np.argsort(exact[:, j])
        scores, values, flags = exact[order, j], rounded[order, j], labels[order, j]
        starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
        sizes, positives = np.diff(starts, append=len(values)), np.add.reduceat(flags, starts)
        merged = (scores[starts] != scores[starts + sizes - 1]) & (positives < sizes)
        for tie in np.flatnonzero(merged & (positives > 0.01 * flags.sum())):
            own = slice(starts[tie], starts[tie] + sizes[tie])
            found = _agreement(ranks_of(scores[own, None]), flags[own, None], np.ones(1))
            # A few rows cannot be that far from chance, and may still be most of the table.
            if found > _INFORMATIVE or (found > 0 and sizes[tie] > len(labels) / 4):
                remedy = "Pass logits, such as scipy.special.logit(p), with from_logits=True."
                return ValueError(
                    f"`probabilities` has {sizes[tie]} rows, {positives[tie]:.0f} of them "
                    f"positive, that differ in float64 but are all {values[starts[tie]]:g} in "
                    "float32, which the fitted layer computes in. It could not tell them apart. "
                    + ("Subtract what they have in common first." if rows.from_logits else remedy)
                )
    return None


def ranks_of(scores: np.ndarray) -> np.ndarray:
    """In each column, from 0 to 1, and equal for equal scores."""
    ranks = np.empty_like(scores)
    for j, column in enumerate(scores.T):
        _, kinds, sizes = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, j] = ((sizes.cumsum() - sizes / 2) / len(column))[kinds]
    return ranks


def _agreement(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Their covariance, in standard errors of scores that are unrelated to the labels."""
    weights = np.broadcast_to(weights, labels.shape)

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (weights * values).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-30)

    scores, sides = centred(scores), weights * centred(labels)
    variance = (scores**2).mean(axis=0) @ (sides**2).sum(axis=0)
    return float((scores * sides).sum() / np.sqrt(variance or 1))
