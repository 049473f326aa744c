"""Where `fit`'s batches come from: labelled rows that are read once, and any subset of them."""

import math
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from keras_eum._base.backend import Tensor, on_host, tf
from keras_eum._fit.feeding import Feed, Feeder
from keras_eum._fit.positions import Positions, times
from keras_eum._fit.predicting import for_keras
from keras_eum._fit.spool import Spool
from keras_eum._rows.arrays import as_numeric_array
from keras_eum._rows.fingerprints import Prints, prints_of
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum._statistics.report import has_weights
from keras_eum.data._batches import counted_rows, read_head, sampled_by
from keras_eum.data._epochs import EndlessEpochs, Epochs
from keras_eum.data._lookup import Lookup, lookup, uncopied

USUAL_BATCH = 256
# Predicting keeps no activations, so this many batches fit where one trains.
PREDICTED_BATCHES = 4
# In an epoch, since starting one costs as much as several steps.
FEWEST_BATCHES = 30

Batch = tuple[Any, Tensor, Tensor]
Change = Callable[[Any, Tensor], tuple[Any, Tensor]]


@dataclass(frozen=True)
class Batches:
    """Some rows of a labelled table. All its subsets share one copy of the inputs.

    With `positions`, a row is an image or a sequence, and `y` says which classes it holds.
    """

    x: Any  # as the user has it
    find: Lookup
    y: Any
    weights: np.ndarray
    has_weights: bool
    rows: np.ndarray
    size: int
    positions: Positions | None = None
    prints: Prints | None = None  # unless `x` and `y` give them
    augment: Change | None = None
    prepare: Change | None = None
    # Training rows without end, of which these are only the first.
    later: Feed | None = None

    @classmethod
    def of(cls, name: str, x: Any, y: Any, sample_weight: Any, size: int = USUAL_BATCH) -> Self:
        check_paired(x=x, y=y, sample_weight=sample_weight)
        sample_weight = in_column_order("sample_weight", sample_weight, column_names(y))
        y = y.tocsr() if sparse.issparse(y) else np.atleast_1d(as_numeric_array("y", y))
        rows = np.arange(y.shape[0])
        weights = np.ones(len(rows)) if sample_weight is None else sample_weight
        weights = as_numeric_array("sample_weight", weights)
        if weights.shape[:1] != rows.shape:
            raise ValueError(
                f"`sample_weight` has shape {weights.shape}, but `{name}` has {len(rows)} labels. "
                "Pass one weight for each row, or for each label."
            )
        return cls(
            x, finder(name, x, len(rows)), y, weights, has_weights(sample_weight), rows, size
        )

    @property
    def rows_of_a_pass(self) -> int:
        return len(self.prints.rows if self.later and self.prints else self.rows)

    def all_prints(self) -> Prints:
        return self.prints or prints_of(self.x, self.y)

    def own_prints(self) -> Prints:
        """Where training reads a pipeline again and again, those of its first pass."""
        return self.all_prints() if self.later else self.all_prints().take(self.rows)

    def in_batches(self) -> Iterator[np.ndarray]:
        return (self.rows[at : at + self.size] for at in range(0, len(self.rows), self.size))

    def __iter__(self) -> Iterator[Batch]:
        for rows in self.in_batches():
            with on_host():
                batch = self._finished(*self._found(tf.constant(rows, tf.int64), *self._own(rows)))
            yield for_keras(batch)

    def only(self, rows: np.ndarray, size: int | None = None) -> Self:
        return replace(self, rows=rows, size=size or self.size)

    def augmented(self, augment: Change | None) -> Self:
        if augment is not None and not callable(augment):
            raise TypeError(f"`augment` must be a function of (x, y). Received: {augment!r}.")
        if augment and self.positions and self.positions.has_weight_maps:
            raise ValueError(
                "`augment` would move the labels, but not their `sample_weight`. Mark what is to "
                "be left out with `ignore_class`, or augment all three in a tf.data.Dataset."
            )
        return replace(self, augment=augment)

    def with_weight(self) -> Self:
        return self.only(np.flatnonzero(counted_rows(self.weights, read_head(self.y).shape)))

    def spread(self, size: int) -> Batch:
        """One batch from all over the rows."""
        return next(iter(self.only(self.rows[:: max(1, math.ceil(len(self.rows) / size))], size)))

    def labels(self) -> tuple[Any, np.ndarray]:
        """Of all these rows, with their weights. A negative one may be hidden by a mask later."""
        if self.positions is None:
            return self._own(self.rows)
        y, weights = self.positions.counted(*self.positions.find(tf.constant(self.rows, tf.int64)))
        return np.maximum(y, 0), weights.numpy()

    def strata_task(self, task: Task) -> Task:
        return "multilabel" if self.positions else task

    def sampled(self, task: Task, seed: int, start: int, feeder: Feeder) -> Any:
        """Stratified batches without end, from that one on."""

        def finished(x: Any, y: Tensor, weights: Tensor) -> Batch:
            pair = self.augment(x, y) if self.augment else (x, y)
            if not (isinstance(pair, tuple) and len(pair) == 2):
                raise ValueError(f"`augment` must return (x, y). Received: {pair!r:.200}.")
            return self._finished(*pair, weights)

        if self.later is None:
            batches = self._drawn(task, EndlessEpochs(self.size, seed, start), FEWEST_BATCHES)
        else:
            batches = self._streamed(self.later, task, seed + start, feeder)
        batches = uncopied(batches.map(finished))
        return (feeder.through(batches) if self.augment else batches).prefetch(2)

    def one_pass(self, task: Task, seed: int) -> Any:
        return self._drawn(task, Epochs(self.size, None, seed, None))

    def _drawn(self, task: Task, epochs: Epochs, fewest: int = 1) -> Any:
        rows = np.tile(self.rows, math.ceil(fewest * self.size / len(self.rows)))
        drawn = sampled_by(epochs, rows, self.y[rows], self.strata_task(task), self.weights[rows])
        return drawn.map(self._found)

    def _streamed(self, later: Feed, task: Task, seed: int, feeder: Feeder) -> Any:
        def batches(given_up: threading.Event) -> Generator[Batch, None, None]:
            with closing(later(given_up)) as parts:
                for number, part in enumerate(parts):
                    yield from part.only(part.rows, self.size).one_pass(task, seed + number)

        return feeder.dataset(batches, self.one_pass(task, seed).element_spec)

    def _own(self, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        return self.y[rows], self.weights[rows]

    def _found(self, rows: Tensor, y: Any, weights: Any) -> Batch:
        if self.positions is not None:
            y, own = self.positions.find(rows)
            weights = times(own, tf.convert_to_tensor(weights))
        return self.find(rows), y, weights

    def _finished(self, x: Any, y: Any, weights: Any) -> Batch:
        if self.prepare is not None:
            x, changed = self.prepare(x, y if self.positions else None)
            y = changed if self.positions else y
        return x, *(self.positions.counted(y, weights) if self.positions else (y, weights))


def finder(name: str, table: Any, num_rows: int) -> Lookup:
    if isinstance(table, Spool):
        return table.find
    with on_host():
        return lookup(name, table, num_rows)


def given_rows(name: str, x: Any, y: Any, sample_weight: Any, size: int) -> Batches:
    """Those that have weight."""
    return Batches.of(name, x, y, sample_weight, size).with_weight()
