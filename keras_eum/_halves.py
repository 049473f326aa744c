"""Divides validation rows into those that choose, and those that are kept for a guarantee."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_eum._predicting import Batches
from keras_eum._rows import copies
from keras_eum._rows.arrays import read_groups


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


def prints_of(x: Any, y: Any) -> tuple[copies.Prints, np.ndarray]:
    """The fingerprints of some examples, and of their labels."""
    count = next(copies.leaves_of(y, -1)).shape[0]
    return copies.fingerprints(x, count), copies.fingerprints(y, count).rows


class Halves:
    """Knows each example by its content, since a dataset may give them in a new order each time."""

    def __init__(
        self, batches: Iterable[Any], groups: Any, training: Any, find_copies: bool
    ) -> None:
        """`training` is the `(x, y)` that the model trains on, if those are known."""
        each, labels = zip(*(prints_of(*batch[:2]) for batch in batches), strict=True)
        prints, labels = copies.joined(each), np.concatenate(labels)
        self._keys, self._keeps_order = prints.rows + labels, isinstance(batches, Batches)
        self._has_groups, own = groups is not None, np.arange(len(labels))
        self.units = own if groups is None else read_groups(groups, len(own))
        counted = np.ones(len(own), bool)
        if find_copies and training is None:
            counted = copies.originals(prints, labels) == own
        elif find_copies:
            counted = copies.unseen(*prints_of(*training), prints, labels)
        self.apart = np.zeros(len(own), bool)
        self.apart[counted] = drawn_apart(self.units[counted], 0.5, np.random.default_rng(0))
        self.choosing = counted & ~self.apart

    def keys_of(self, batch: Any) -> np.ndarray:
        if self._keeps_order:
            return np.zeros(batch[1].shape[0], "uint64")
        prints, labels = prints_of(*batch[:2])
        return prints.rows + labels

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
