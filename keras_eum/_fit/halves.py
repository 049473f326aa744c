"""Divides validation rows into those that choose, and those that are kept for a guarantee."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_eum._fit.batches import Batches
from keras_eum._rows import copies
from keras_eum._rows.arrays import read_groups
from keras_eum._rows.fingerprints import Prints, joined, prints_of


def drawn_apart(units: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Which rows are of that share of the units, drawn without a look at their labels."""
    distinct = np.unique(units)
    if len(distinct) < 2:
        raise ValueError(
            "`confidence` keeps some rows apart, but all rows are of one group. Pass many groups, "
            "or confidence=None."
        )
    count = int(np.clip(round(share * len(distinct)), 1, len(distinct) - 1))
    return np.isin(units, rng.permutation(distinct)[:count])


def prints_of_all(batches: Iterable[Any]) -> Prints:
    return joined([prints_of(*batch[:2]) for batch in batches])


class Halves:
    """Knows each example by its content, since a dataset may give them in a new order each time."""

    def __init__(
        self, batches: Iterable[Any], groups: Any, training: Any, find_copies: bool
    ) -> None:
        """`training` is the `(x, y)` that the model trains on, if those are known."""
        prints = prints_of_all(batches)
        self._keys, self._keeps_order = prints.examples, isinstance(batches, Batches)
        self._has_groups, own = groups is not None, np.arange(len(self._keys))
        self.units = own if groups is None else read_groups(groups, len(own))
        counted = np.ones(len(own), bool)
        if find_copies and training is None:
            counted = copies.originals(prints, for_promise=True) == own
        elif find_copies:
            counted = copies.unseen(prints_of(*training), prints, for_promise=True)
        self.apart = np.zeros(len(own), bool)
        self.apart[counted] = drawn_apart(self.units[counted], 0.5, np.random.default_rng(0))
        self.choosing = counted & ~self.apart

    def keys_of(self, batch: Any) -> np.ndarray:
        if self._keeps_order:
            return np.zeros(batch[1].shape[0], "uint64")
        return prints_of(*batch[:2]).examples

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Where the examples of a whole pass were in the first."""
        if self._keeps_order or np.array_equal(keys, self._keys):
            return np.arange(len(keys))
        now, first = (np.argsort(one, kind="stable") for one in (keys, self._keys))
        if not np.array_equal(keys[now], self._keys[first]):
            raise ValueError(
                "`validation_data` gives other rows at each pass, so none can be kept apart for "
                "`confidence`. Take random augmentation out of it, and split before `shuffle`."
            )
        if self._has_groups:
            raise ValueError(
                "`groups` follows the order of `validation_data`, which changes at each pass. "
                "Remove its `shuffle`."
            )
        return first[np.argsort(now)]
