"""A `tf.data.Dataset` or a `PyDataset` as rows with numbers.

One pass is written to disk, and rows are divided by their place there. So no later pass, however
it shuffles, can move a row from one side to another.
"""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base import keras_private
from keras_eum._base.backend import tf
from keras_eum._base.preprocessing import with_text_tensors
from keras_eum._fit.batches import Batches
from keras_eum._fit.labelling import Labelling
from keras_eum._fit.positions import PADDING
from keras_eum._fit.progress import Line
from keras_eum._fit.spool import Spool
from keras_eum._rows.arrays import as_array, as_numeric_array
from keras_eum._rows.fingerprints import Prints, joined
from keras_eum.data._batching import is_batched
from keras_eum.data._lookup import batch_dtype

# Of the free disk: training rows, validation rows and two passes of augmented ones may all be held.
_DISK_SHARE = 0.25
_READ_TOGETHER = 64

Batch = tuple[Any, np.ndarray, np.ndarray | None]


def is_pipeline(data: Any) -> bool:
    return isinstance(data, keras.utils.PyDataset | tf.data.Dataset)


class Reading(NamedTuple):
    labelling: Labelling
    input_shape: tuple[int | None, ...] | None  # of the network's first input, if it states one
    verbose: int
    is_backed_up: bool


class Pipeline:
    def __init__(self, name: str, data: Any, reading: Reading) -> None:
        self._name, self._labelling, self._reading = name, reading.labelling, reading
        is_dataset = isinstance(data, tf.data.Dataset)
        if data.cardinality() == -1 if is_dataset else data.num_batches is None:
            raise ValueError(
                f"`{name}` never ends, so it has no rows to count. Remove its `repeat`, or give "
                "the PyDataset a length; `max_epochs` says how long to train."
            )
        self._data = self._in_batches(data) if is_dataset else data
        self._room = _DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free

    def to_divide(self, *, keeps_order: bool) -> Batches:
        """Rows of which some are held out. With `keeps_order`, other arrays go by their places."""
        spooled, prints = self._first_pass(must_fit=True)
        again = np.concatenate([*self._second_pass()])
        is_new = ~np.isin(again, prints.examples)
        # A shuffled pass that drops its last, short batch drops other rows each time.
        if is_new.sum() > min(spooled.droppable, len(again) // 2):
            raise ValueError(
                f"`{self._name}` gives other rows at each pass, so those held out would be "
                f"augmented too. Received: {is_new.sum()} new among {len(again)} rows. Move the "
                "augmentation to `augment=` or into the network, or pass plain rows as "
                "`validation_data`."
            )
        if is_new.any() and self._reading.is_backed_up:
            raise ValueError(
                f"`backup_dir` needs the same rows in each run, but `{self._name}` leaves others "
                "out at each pass. Keep its last, short batch: drop `drop_remainder`."
            )
        return self._rows(spooled, prints, again if keeps_order else None)

    def to_hold_out(self, *, keeps_order: bool) -> Batches:
        spooled, prints = self._first_pass(must_fit=True)
        again = np.concatenate([*self._second_pass()])
        if not np.array_equal(np.sort(again), np.sort(prints.examples)):
            raise ValueError(
                f"`{self._name}` gives other rows at each pass, so they are augmented, or also "
                "among the training rows. Split with `take` and `skip` before `shuffle`, not "
                "after, and leave out augmentation and `drop_remainder`."
            )
        return self._rows(spooled, prints, again if keeps_order else None)

    def to_train_on(self) -> Batches:
        """Where the rows change, or outgrow the disk, training reads the pipeline again."""
        spooled, prints = self._first_pass(must_fit=False)
        known = np.sort(prints.examples)
        if len(spooled) == len(known) and all(
            np.array_equal(known.take(known.searchsorted(keys), mode="clip"), keys)
            for keys in self._second_pass()
        ):
            return self._rows(spooled, prints, None)
        first = spooled.batches(self._labelling)
        return replace(first, prints=prints, later=self._ahead)

    def _rows(self, spooled: "_Spooled", prints: Prints, again: np.ndarray | None) -> Batches:
        """With the keys of a second pass, in the order that both must have."""
        found = replace(spooled.batches(self._labelling), prints=prints)
        if again is None:
            # By content, so that a seed gives one split, in any run and on any worker.
            return found.only(found.rows[np.argsort(prints.examples[found.rows], kind="stable")])
        if not np.array_equal(again, prints.examples[: len(again)]):
            raise ValueError(
                f"`groups` follows the order of `{self._name}`, which changes at each pass. "
                "Remove its `shuffle`: `fit` shuffles by itself."
            )
        return found

    def _first_pass(self, *, must_fit: bool) -> tuple["_Spooled", Prints]:
        spooled, prints, count = _Spooled(self._name), list[Prints](), 0
        with Line(self._reading.verbose) as line:
            for batch in self._batches():
                if spooled.size <= self._room:
                    spooled.add(batch)
                if must_fit:
                    self._check_room(spooled, len(prints) + 1)
                prints.append(self._labelling.prints(*batch[:2]))
                count += len(batch[1])
                line.update(f"Reading {self._name}: {count:,} rows")
        if not count:
            raise ValueError(f"`{self._name}` is empty. Pass at least one row.")
        return spooled, joined(prints)

    def _second_pass(self) -> Iterator[np.ndarray]:
        """All of it: augmented rows may come last. A generator that is used up gives none."""
        count = 0
        yield np.zeros(0, "uint64")
        with Line(self._reading.verbose) as line:
            for batch in self._batches():
                yield self._labelling.prints(*batch[:2]).examples
                count += len(batch[1])
                line.update(f"Checking a second pass of {self._name}: {count:,} rows")

    def _check_room(self, spooled: "_Spooled", batches: int) -> None:
        data = self._data
        length = int(data.cardinality() if isinstance(data, tf.data.Dataset) else data.num_batches)
        if (needed := spooled.size * max(1, length / batches)) > self._room:
            remedy = "fewer rows" if self._name != "x" else "`validation_data`, so that `x` streams"
            raise ValueError(
                f"Rows are held out from a copy of `{self._name}` on disk, which may take "
                f"{_DISK_SHARE:.0%} of the free space in {tempfile.gettempdir()}: "
                f"{self._room / 1e9:.3g} GB. Received: {needed / 1e9:.3g} GB or more. Set TMPDIR "
                f"to a larger disk, or pass {remedy}."
            )

    def _ahead(self, given_up: threading.Event) -> Generator[Batches, None, None]:
        """The next stretch is read while this one trains."""
        files = deque[_Spooled]()

        def new_file() -> _Spooled:
            # Graphs keep a file until Python's collector runs, which may be after the disk is full.
            if len(files) == 2:
                files.popleft().close()
            files.append(_Spooled(self._name))
            return files[-1]

        stretches = self._stretches(new_file, given_up)
        reader = ThreadPoolExecutor(1)
        coming = reader.submit(next, stretches, None)
        try:
            while (ready := coming.result()) is not None:
                coming = reader.submit(next, stretches, None)
                yield ready
        finally:
            try:
                wait([coming])
            except KeyboardInterrupt:
                given_up.set()
                raise
            finally:
                reader.shutdown()
                stretches.close()
                for file in files:
                    file.close()

    def _stretches(
        self, new_file: Callable[[], "_Spooled"], given_up: threading.Event
    ) -> Generator[Batches, None, None]:
        """Pass after pass, each in as few parts as the disk allows."""
        while True:
            spooled, is_empty = new_file(), True
            for batch in self._batches():
                if given_up.is_set():
                    return
                if spooled.size > self._room:
                    yield spooled.batches(self._labelling)
                    spooled = new_file()
                spooled.add(batch)
                is_empty = False
            if is_empty:
                raise ValueError(
                    f"`{self._name}` has no rows at a later pass. Make it from a function that "
                    "starts a new generator at each call."
                )
            yield spooled.batches(self._labelling)

    def _batches(self) -> Iterator[Batch]:
        is_dataset = isinstance(self._data, tf.data.Dataset)
        for batch in iter(self._data) if is_dataset else keras_private.one_pass(self._data):
            self._check_labelled(batch)
            x, y, weights = (*batch, None)[:3]
            x = keras.tree.map_structure(_array, keras.tree.lists_to_tuples(with_text_tensors(x)))
            y = _numbers(f"the labels of {self._name}", y)
            if len(y):
                yield x, y, None if weights is None else _numbers("sample_weight", weights)

    def _in_batches(self, dataset: Any) -> Any:
        self._check_labelled(specs := dataset.element_spec)
        flat = tf.nest.flatten(specs)
        if not all(isinstance(spec, tf.TensorSpec) for spec in flat):
            raise ValueError(
                f"`{self._name}` must give dense tensors. Received: {specs}. Convert ragged ones "
                "with `to_tensor`, and sparse ones with `tf.sparse.to_dense`, in a `map`."
            )
        if is_batched(dataset, self._reading.input_shape):
            return dataset
        have_one_shape = all(spec.shape.is_fully_defined() for spec in flat)
        return dataset.batch(_READ_TOGETHER if have_one_shape else 1)

    def _check_labelled(self, batch: Any) -> None:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
            raise ValueError(
                f"`{self._name}` must give (x, y) or (x, y, sample_weight). Received: "
                f"{batch!r:.200}. Zip the labels to the inputs, or `map` each record to that."
            )


class _Spooled:
    def __init__(self, name: str) -> None:
        self._name, self._lengths = name, set[int]()
        self._x, self._y, self._weights = Spool(name), Spool(name, PADDING), Spool(name)

    def __len__(self) -> int:
        return len(self._x)

    @property
    def size(self) -> int:
        return self._x.size + self._y.size + self._weights.size

    @property
    def droppable(self) -> int:
        """How many rows a pass may have left out, to keep all its batches of one size."""
        return max(self._lengths) - 1 if len(self._lengths) == 1 else 0

    def add(self, batch: Batch) -> None:
        x, y, weights = batch
        lengths = {part.shape[:1] for part in tf.nest.flatten(batch) if part is not None}
        if len(lengths) > 1:
            raise ValueError(
                f"A batch of `{self._name}` must have a label for each row. Received: lengths "
                f"{sorted(lengths)}. Batch the inputs and the labels together."
            )
        self._lengths.add(len(y))
        self._x.add(x)
        # A sequence's labels must have room for `PADDING`.
        self._y.add(y.astype("int32") if y.ndim < 4 and y.dtype.kind in "biu" else y)
        if weights is not None:
            self._weights.add(weights)

    def batches(self, labelling: Labelling) -> Batches:
        weights = self._weights if len(self._weights) else None
        return labelling.batches(self._name, self._x, self._y, weights)

    def close(self) -> None:
        for spool in (self._x, self._y, self._weights):
            spool.close()


def _array(part: Any) -> np.ndarray:
    array = part.numpy() if isinstance(part, tf.Tensor) else as_array("x", part)
    if array.dtype.kind == "O" and not isinstance(part, tf.Tensor):
        array = as_numeric_array("x", array)
    return array.astype(batch_dtype(array.dtype), copy=False)


def _numbers(name: str, part: Any) -> np.ndarray:
    array = as_numeric_array(name, part.numpy() if isinstance(part, tf.Tensor) else part)
    return array.astype(batch_dtype(array.dtype), copy=False)
