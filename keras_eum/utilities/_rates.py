"""The formulas that are a share of some rows. Exact tests and hard caps follow from their cells."""

from typing import NamedTuple

from keras_eum.utilities import _formulas

TP, FP, FN, TN = range(4)


class RateKind(NamedTuple):
    """`hits / (hits + misses)`, each a sum of cells."""

    hits: tuple[int, ...]
    misses: tuple[int, ...]
    doubles_hits: bool = False  # as F1 does, which makes it a rising function of the rate

    @property
    def among(self) -> set[int]:
        return {*self.hits, *self.misses}

    @property
    def rises_with_flags(self) -> bool | None:
        """None where that depends. Precision falls, though not at every step."""
        if self == PRECISION or not {TP, FP} & set(self.hits):
            return False
        return True if not {TP, FP} & set(self.misses) else None


PRECISION = RateKind((TP,), (FP,))
FLAGGED_SHARE = RateKind((TP, FP), (FN, TN))
F1 = RateKind((TP,), (FP, FN), doubles_hits=True)
OF_FORMULA: dict[_formulas.Formula, RateKind] = {
    _formulas.precision: PRECISION,
    _formulas.positive_rate: FLAGGED_SHARE,
    _formulas.recall: RateKind((TP,), (FN,)),
    _formulas.specificity: RateKind((TN,), (FP,)),
    _formulas.false_positive_rate: RateKind((FP,), (TN,)),
    _formulas.accuracy: RateKind((TP, TN), (FP, FN)),
    _formulas.jaccard: RateKind((TP,), (FP, FN)),
}
