"""What a valid label or weight is. Only operators are used, so arrays and tensors both work."""

from __future__ import annotations

from keras_eum._backend import Check, Tensor

# Smoothing or mixup in half precision leaves a row's sum this far from 1.
_SUM_ROUNDING = 0.02
_ROUNDING = 1e-6


def flags(name: str, labels: Tensor, remedy: str) -> Check:
    holds = (labels >= 0) & (labels <= 1 + _ROUNDING)
    return Check(holds, labels, f"`{name}` must hold 0 or 1, or soft labels in between", remedy)


def distributions(name: str, sums: Tensor, remedy: str) -> Check:
    """Of each row's sum over the classes."""
    problem = f"With one class a row, `{name}` must be one-hot, or soft labels that sum to 1"
    return Check(abs(sums - 1) <= _SUM_ROUNDING, sums, problem, remedy)


def indices(name: str, labels: Tensor, classes: int | None, remedy: str) -> Check:
    holds = (labels >= 0) & (labels < (classes or float("inf"))) & (labels // 1 == labels)
    span = f"to {classes - 1}" if classes else "up"
    return Check(holds, labels, f"`{name}` must hold class indices from 0 {span}", remedy)


def weights(name: str, values: Tensor) -> Check:
    holds = (values >= 0) & (values < float("inf"))
    remedy = "Use a weight of zero to leave a row out."
    return Check(holds, values, f"`{name}` must be finite and not negative", remedy)
