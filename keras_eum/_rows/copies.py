"""Finds rows that are copies of others, as over-sampling or a careless join makes them.

Rows also repeat by chance, as in a table of flags, and a few records recur in any sample, as a
default row does. So each row is hashed in 16 parts, and its chance is worked out as if those were
independent. The constants below tell the cases apart.

A new row has a twin in training about as often as a training row has. Validation rows are refused
if twice as many have one, or if most of a class are copies of training rows.
"""

from typing import NamedTuple, Self

import numpy as np

from keras_eum._rows.fingerprints import Prints, joined, prints_of

# With fewer distinct rows, a table is a list of cases that keep recurring.
_FEWEST_DISTINCT_ROWS = 50
# Flags and codes often imply each other, so a part with only this many values counts half.
_FEW_VALUES = 32
# A row that chance would repeat more often than this is by itself no evidence of copying.
_UNLIKELY = 0.01
# Copies all agree. Beyond this share of repeated rows with several labels, repeats are natural.
_MOST_DISAGREEMENT = 0.2
# Where this share of the commonest class's rows stand once, chance repeats no other class whole.
_STANDING_ONCE = 0.8
# The variance of how often a class's rows stand: over their mean, as over-sampling leaves it at
# most; and over its square, beyond which a few popular records dominate, as after no join.
_EVEN_DISPERSION, _HEAVY_TAIL = 3.0, 5.0
_FEWEST_OVER_SAMPLED = 5
# A table whose every row stands equally often, and at most this often, was joined or stacked.
_MOST_STACKED = 5
# Nobody copies just a few records, this many times as often as the rest of their class.
_FEW_RECORDS, _FAR_MORE_OFTEN = 4, 10
# Random copying of under half of a class gives a repeated row at most about this many entries.
_SCATTERED_SIZE = 2.5
# It matters whether other repeats are copies, if that moves a class's share by this factor.
_MATERIAL_SHIFT = 1.2
# Real data has duplicates: twice the training rows' own share, this share, and this many more.
_SHARED_ANYWAY, _SHARED_ROWS = 0.01, 3
# Scores alone show less: ties must agree this often where their neighbours do not, ...
_FEWEST_TIES_AT_BORDERS = 10
# ... and make a class's counts this much less certain.
_LEAST_INFLATION = 1.2


class _Distinct(NamedTuple):
    """The distinct examples of a table, each a row with a label."""

    first: np.ndarray  # its first place
    sizes: np.ndarray
    classes: np.ndarray
    is_mixed: np.ndarray  # whether its row also has other labels
    of_rows: np.ndarray  # which of them each of the table's rows is

    @classmethod
    def of(cls, prints: Prints) -> Self:
        _, first, of_rows, sizes = np.unique(prints.examples, True, True, True)
        classes = np.unique(prints.labels[first], return_inverse=True)[1]
        _, rows, labels = np.unique(prints.rows[first], return_inverse=True, return_counts=True)
        return cls(first, sizes, classes, labels[rows] > 1, of_rows)

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each, the sum over its class."""
        return np.bincount(self.classes, values)[self.classes]

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.total(values) / np.bincount(self.classes)[self.classes]

    def moments(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of how often these stand, in each one's class."""
        count = np.maximum(self.total(among), 1)
        mean = self.total(among * self.sizes) / count
        return mean, self.total(among * (self.sizes - mean) ** 2) / count

    def recurring(self) -> np.ndarray:
        stands_out = self.sizes > _FAR_MORE_OFTEN * np.exp(self.mean(np.log(self.sizes)))
        is_few = (self.total(stands_out) <= _FEW_RECORDS) & (self.mean(self.sizes > 1) < 0.5)
        return stands_out & is_few

    def originals(self, is_copied: np.ndarray) -> np.ndarray:
        own = np.arange(len(self.of_rows))
        return np.where(is_copied[self.of_rows], self.first[self.of_rows], own)


def originals(prints: Prints, *, for_promise: bool = False) -> np.ndarray:
    """For each row, the place of the first that it is a copy of, or else its own."""
    found = _Distinct.of(prints)
    sizes, repeats, agrees = found.sizes, found.sizes > 1, ~found.is_mixed
    if not repeats.any() or len(np.unique(prints.rows)) < _FEWEST_DISTINCT_ROWS:
        return np.arange(len(prints.rows))
    expected, by_entries = len(prints.rows) * _chances(prints.parts[found.first])
    if (sizes == sizes[0]).all() and 2 * expected.mean() < sizes[0] <= _MOST_STACKED:
        return found.originals(repeats)
    is_rare, common = by_entries < _UNLIKELY, found.classes == np.bincount(found.classes).argmax()
    mostly_repeats = found.mean(repeats) >= 0.5
    mean, variance = found.moments(repeats)
    is_over_sampled = (
        (found.mean(~repeats)[common][0] >= _STANDING_ONCE)
        & (found.mean(repeats & agrees) >= 0.5)
        & (found.total(repeats) >= _FEWEST_OVER_SAMPLED)
        & (variance <= _EVEN_DISPERSION * mean)
    )
    # Rows of the commonest label would mostly agree anyway.
    tells = ~common & is_rare & (repeats | ~agrees)
    disagrees = np.sum(tells & ~agrees) > _MOST_DISAGREEMENT * tells.sum()
    mean, variance = found.moments(sizes > 0)
    is_popular = variance > _HEAVY_TAIL * mean**2
    is_popular |= is_popular[common][0] & (mostly_repeats[common][0] | ~mostly_repeats)
    is_unlikely = repeats & agrees & is_rare & ~(disagrees | is_popular | found.recurring())
    if for_promise:
        _check_clear(found, is_unlikely & ~mostly_repeats, "pass find_copies=False")
    return found.originals(is_over_sampled | is_unlikely)


def unseen(known: Prints, new: Prints, *, for_promise: bool = False) -> np.ndarray:
    """Which validation rows count: those that copy no other. Refuses rows that also train."""
    count = len(known.rows)
    first = originals(joined([known, new]), for_promise=for_promise)[count:]
    is_seen, classes = first < count, np.unique(new.labels, return_inverse=True)[1]
    mostly_seen = np.bincount(classes, is_seen) > np.bincount(classes) / 2 + _SHARED_ROWS
    if is_seen.all() or mostly_seen.any() or _shares_too_many(known, new):
        is_shared = np.isin(new.examples, known.examples)
        raise ValueError(
            f"`validation_data` must hold rows that no network trains on. Received: "
            f"{is_shared.sum():,} of its {len(first):,} rows are training rows, such as row "
            f"{is_shared.argmax()}. Drop them from one side, and split before you over-sample. If "
            "new rows will repeat old ones as often, pass find_copies=False."
        )
    return first == np.arange(count, count + len(first))


def scored_once(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows count, where only a model's scores can show that some are copies."""
    found = _Distinct.of(prints := prints_of(scores, labels))
    sizes, everything = found.sizes, np.ones(len(scores), bool)
    order = np.argsort(scores[found.first, 0], kind="stable")
    order = order[~found.is_mixed[order]]
    is_tie, differs = sizes[order] > 1, np.diff(found.classes[order]) != 0
    ties_at_borders = (is_tie[1:] | is_tie[:-1])[differs].sum()
    mixed = len(np.unique(prints.rows[found.first[found.is_mixed]]))
    is_copied = (sizes > 1) & ~found.is_mixed & ~found.recurring()
    inflation = found.total(sizes * np.where(is_copied, sizes, 1)) / found.total(sizes)
    if (
        len(sizes) < _FEWEST_DISTINCT_ROWS
        or ties_at_borders < _FEWEST_TIES_AT_BORDERS
        or mixed > _MOST_DISAGREEMENT * ties_at_borders / 2
        or inflation.max() < _LEAST_INFLATION
    ):
        return everything
    is_scattered = is_copied & (found.mean(sizes > 1) < 0.5)
    _check_clear(found, is_scattered, "pass groups=np.arange(len(y_true))")
    return found.originals(is_copied) == np.arange(len(scores))


def weights_of_originals(first: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Copies that share out their row's weight give it back, which makes weights far more even."""
    summed, kept = np.zeros(weights.shape), np.unique(first)
    np.add.at(summed, first, weights)

    def spread(these: np.ndarray) -> float:
        return float(np.log(these[kept].reshape(len(kept), -1).sum(axis=1)).var())

    return summed if spread(summed) < spread(weights) / 10 - 1e-9 else weights


def _check_clear(found: _Distinct, is_scattered: np.ndarray, remedy: str) -> None:
    """Some of a class's records that repeat often may be copies, or may recur in new rows too."""
    repeated = found.total(is_scattered * found.sizes)
    is_unclear = is_scattered & (repeated > _SCATTERED_SIZE * found.total(is_scattered))
    given, once = (
        found.total(one) / one.sum() for one in (found.sizes, 1 + (found.sizes - 1) * ~is_unclear)
    )
    # A share of a handful of rows moves by chance.
    is_shifted = (given > _MATERIAL_SHIFT * once) | (once > _MATERIAL_SHIFT * given)
    if is_unclear.sum() > _FEW_RECORDS and (is_shifted & (given > 0.01)).any():
        raise ValueError(
            f"Whether a bound holds depends on what the repeated rows are. Received: "
            f"{is_unclear.sum():,} rows that make {found.sizes[is_unclear].sum():,} of the "
            f"{found.sizes.sum():,}, such as row {found.first[is_unclear].min()}, while most rows "
            f"stand once. If they are copies, drop them. If new rows repeat them too, {remedy}."
        )


def _shares_too_many(known: Prints, new: Prints) -> bool:
    """A new row has a twin among the known ones about as often as one of those has."""
    if np.array_equal(np.sort(known.rows), np.sort(new.rows)):
        return True
    trained, later = _Distinct.of(known), _Distinct.of(new)
    has_twin = trained.sizes[trained.of_rows] > 1
    shared = later.first[np.isin(new.examples[later.first], known.examples)]
    by_label = np.unique(np.r_[known.labels, new.labels], return_inverse=True)[1]
    for classes in (by_label, 0 * by_label):
        old, own = np.split(classes, [len(has_twin)])
        twins, rows, new_rows, found = (
            np.bincount(one, minlength=classes.max() + 1)
            for one in (old[has_twin], old, own, own[shared])
        )
        expected = twins / np.maximum(rows, 1) * new_rows
        allowed = 2 * expected + 3 * np.sqrt(expected) + _SHARED_ANYWAY * new_rows + _SHARED_ROWS
        # Among many classes, one would exceed that by chance.
        if (found > allowed + np.log(len(found))).any():
            return True
    return False


def _chances(parts: np.ndarray) -> np.ndarray:
    """Of drawing each of these distinct rows, if its parts were independent.

    The second counts no part that is zero or blank, as rows that are nearly empty recur often.
    """
    logs = np.zeros((2, len(parts)))
    for part in parts.T:
        _, kinds, sizes = np.unique(part, return_inverse=True, return_counts=True)
        own = (0.5 if len(sizes) <= _FEW_VALUES else 1.0) * np.log(sizes[kinds] / len(parts))
        logs += own, np.where(part == 0, 0, own)
    return np.exp(logs)
