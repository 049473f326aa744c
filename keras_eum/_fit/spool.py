"""Rows that could only be read in order, in a temporary file where they can be looked up."""

import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_eum._base.backend import Tensor, tf


class Spool:
    """Memory holds twelve bytes for each row. The file has no name, and ends with its process.

    Sequences may differ in length. A batch of them is filled up to its longest with `padding`.
    """

    def __init__(self, name: str, padding: float = 0) -> None:
        self._name, self._padding = name, padding
        # Unlike the pages of a memory map, what is read from it does not stay with the process.
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._ends, self._layout_of = array("q", [0]), array("i")
        self._layouts: dict[np.dtype, int] = {}
        self._first: Any = None

    def __len__(self) -> int:
        return len(self._layout_of)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._ends[-1]

    @property
    def specs(self) -> Any:
        """Those of a batch."""
        specs = []
        for place, part in enumerate(tf.nest.flatten(self._first)):
            shapes = {layout[place].shape for layout in self._layouts}
            shape = part.shape[1:] if len(shapes) == 1 else (None, *part.shape[2:])
            dtype = tf.string if part.dtype == object else part.dtype
            specs.append(tf.TensorSpec((None, *shape), dtype))
        return tf.nest.pack_sequence_as(self._first, specs)

    def add(self, batch: Any) -> None:
        """A row is its numbers, as its layout has them, and then its texts."""
        if self._first is None:
            self._first = tf.nest.map_structure(lambda part: part[:0].copy(), batch)
        parts = self._like_first(batch)
        kinds = [(bool if part.dtype == object else part.dtype, part.shape[1:]) for part in parts]
        layout = np.dtype([(str(place), *kind) for place, kind in enumerate(kinds)])
        numbers, texts = np.zeros(len(parts[0]), layout), []
        for place, part in enumerate(parts):
            if part.dtype == object:
                texts.append(part.tolist())
            else:
                numbers[str(place)] = part
        for row in range(len(numbers)):
            record = numbers[row : row + 1].tobytes()
            record += pickle.dumps([own[row] for own in texts]) if texts else b""
            self._ends.append(self._ends[-1] + self._file.write(record))
        self._layout_of.extend(
            [self._layouts.setdefault(layout, len(self._layouts))] * len(numbers)
        )

    def __getitem__(self, rows: np.ndarray) -> Any:
        numbers, layouts = np.frombuffer(self._layout_of, "int32")[rows], list(self._layouts)
        places = {number: np.flatnonzero(numbers == number) for number in np.unique(numbers)}
        read = [self._read(rows[at], layouts[number]) for number, at in places.items()]
        parts = [self._joined(own, list(places.values())) for own in zip(*read, strict=True)]
        return tf.nest.pack_sequence_as(self._first, parts)

    def find(self, rows: Tensor) -> Any:
        """The same, in a graph."""
        specs = tf.nest.flatten(self.specs)
        dtypes = [spec.dtype for spec in specs]
        found = tf.numpy_function(lambda at: tf.nest.flatten(self[at]), [rows], dtypes, False)
        parts = [
            tf.ensure_shape(part, [rows.shape[0], *spec.shape[1:]])
            for part, spec in zip(tf.nest.flatten(found), specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._first, parts)

    def _read(self, rows: np.ndarray, layout: np.dtype) -> list[np.ndarray]:
        """Straight into one array, since a batch of images is large."""
        block, texts = np.empty((len(rows), layout.itemsize), "uint8"), []
        with self._lock:
            for numbers, row in zip(block, rows.tolist(), strict=True):
                self._file.seek(self._ends[row])
                end = self._ends[row] + self._file.readinto(numbers.data)
                if end < self._ends[row + 1]:
                    texts.append(pickle.loads(self._file.read(self._ends[row + 1] - end)))
        columns, fields = zip(*texts, strict=True), block.view(layout)[:, 0]
        return [
            np.array(next(columns), object) if part.dtype == object else fields[str(place)]
            for place, part in enumerate(tf.nest.flatten(self._first))
        ]

    def _joined(self, parts: Sequence[np.ndarray], places: list[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0])
        shape, dtype = (sum(map(len, parts)), *max(one.shape[1:] for one in parts)), parts[0].dtype
        whole = np.full(shape, b"" if dtype.kind == "O" else self._padding, dtype)
        for part, at in zip(parts, places, strict=True):
            corner: Any = at, *map(slice, part.shape[1:])
            whole[corner] = part
        return whole

    def _like_first(self, batch: Any) -> list[np.ndarray]:
        pairs = list(zip(tf.nest.flatten(batch), tf.nest.flatten(self._first), strict=True))
        for part, first in pairs:
            # Zeros around an image would change its outputs, by what else is in its batch.
            free = 2 if first.ndim < 4 else 1
            if part.ndim != first.ndim or part.shape[free:] != first.shape[free:]:
                raise ValueError(
                    f"The rows of `{self._name}` may differ only in a sequence's length. Received: "
                    f"shapes {first.shape[1:]} and {part.shape[1:]}. Resize them with `map`."
                )
        return [part.astype(first.dtype, casting="same_kind", copy=False) for part, first in pairs]
