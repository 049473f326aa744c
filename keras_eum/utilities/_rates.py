"""The formulas that are a share of some rows. Exact tests and hard caps follow from their cells."""

from typing import NamedTuple

import numpy as np

from keras_eum.utilities import _formulas

TP, FP, FN, TN = range(4)
# A function is taken for a rate if it agrees to float32's rounding on this many random confusions.
_TRIALS, _MOST_TRIED_CELLS, _ROUNDING = 256, 2**18, 1e-6


class RateKind(NamedTuple):
    """`hits / (hits + misses)`, each a sum of cells."""

    hits: tuple[int, ...]
    misses: tuple[int, ...]
    doubles_hits: bool = False  # as F1 does, which makes it a rising function of the rate

    @property
    def among(self) -> set[int]:
        return {*self.hits, *self.misses}

    def of(self, cells: np.ndarray) -> np.ndarray:
        hits, misses = (cells[list(side)].sum(axis=0) for side in (self.hits, self.misses))
        return hits / (hits + misses / (1 + self.doubles_hits))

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


def tried_cells(num_labels: int) -> np.ndarray:
    """Shares `(4, trials, labels)`, down to a millionth, to show a case made for rare cells."""
    trials = max(2, min(_TRIALS, _MOST_TRIED_CELLS // (4 * num_labels)))
    cells = 10 ** np.random.default_rng(0).uniform(-6, 0, (4, trials, num_labels))
    return cells / cells.sum(axis=0)


def matching(cells: np.ndarray, values: np.ndarray) -> RateKind | None:
    """The rate whose macro or micro average has these values."""
    for kind in (F1, *OF_FORMULA.values()):
        averages = kind.of(cells).mean(axis=-1), kind.of(cells.sum(axis=-1))
        if any(np.allclose(values, one, rtol=_ROUNDING, atol=_ROUNDING**2) for one in averages):
            return kind
    return None
