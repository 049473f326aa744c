"""What a valid output, label or weight is, in operators that arrays and tensors share."""

from keras_eum._base.assertions import Check
from keras_eum._base.backend import Tensor

# Smoothing or mixup in half precision leaves a row's sum this far from 1.
_SUM_ROUNDING = 0.02
_ROUNDING = 1e-6
LABEL_REMEDY = "Encode the labels that way, or set `ignore_class` for those to leave out."
_LOGITS_REMEDY = (
    "For logits, pass from_logits=True to the function, layer or loss that reads them, or that "
    "made the rule. For NaN, look at the model's inputs."
)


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


def outputs(name: str, values: Tensor, from_logits: bool) -> Check:
    if from_logits:
        remedy = "Look for NaN in the model's inputs, or lower the learning rate."
        return Check(values < float("inf"), values, f"`{name}` must hold finite logits", remedy)
    holds = (values >= -_ROUNDING) & (values <= 1 + _ROUNDING)
    return Check(holds, values, f"`{name}` must hold probabilities between 0 and 1", _LOGITS_REMEDY)
