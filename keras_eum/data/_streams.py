"""Stratified batches from datasets that can only be read in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_eum import _arguments
from keras_eum._backend import Tensor, after, require, tf
from keras_eum._tasks import Task, as_numeric_array, check_task, resolve_task
from keras_eum.data._epochs import epochs, shared_seed
from keras_eum.data._plans import Quotas, label_rates, step_chunks, uniform

_READ_AHEAD = 256
_RECOUNT = "Fix the labels, or leave out `class_counts` to have them counted."


def stratified_stream(
    dataset: Any,
    *,
    batch_size: int,
    task: Task | None = None,
    balance: float = 0.5,
    class_counts: Sequence[int] | None = None,
    buffer_size: int = 4096,
    seed: int | None = None,
    input_context: Any = None,
) -> Any:
    """`stratified_batches` for data larger than memory.

    At most `buffer_size` rows of each class are held. A mixed dataset is read once for
    each class in an epoch, and again each time a class larger than the buffer runs out,
    so one dataset for each class is faster. Decode images after sampling, with `map`.

    Args:
        dataset: A finite, unbatched `tf.data.Dataset` of `(x, y)` with fixed shapes, or a
            list of them, one for each class. Among several workers it must give the same
            rows in the same order on each.
        batch_size: Rows in a batch, over all replicas.
        task: `"multiclass"` for one-hot labels, or `"multilabel"`.
        balance: As in `stratified_batches`.
        class_counts: The number of rows of each class; counted in one pass unless given.
            For multi-label data: each label's rows, then the rows without a label, then
            all rows.
        buffer_size: Rows to shuffle among, for each class. Multi-label rows share one
            buffer, so their files should be in random order.
        seed: Makes the whole sequence of epochs repeatable.
        input_context: As in `stratified_batches`.
    """
    batch_size = _arguments.integer("batch_size", batch_size, least=1)
    balance = _arguments.number("balance", balance, least=0, most=1)
    buffer_size = _arguments.integer("buffer_size", buffer_size, least=1)
    seed = shared_seed(seed, input_context)
    per_class = isinstance(dataset, list | tuple)
    sources = list(dataset) if per_class else [dataset]
    multilabel = _is_multilabel(sources, check_task(task), per_class)
    if class_counts is not None:
        counts = _read_counts(class_counts, sources, multilabel, per_class)
    elif per_class:
        counts = np.array([_row_count(source) for source in sources])
    else:
        counts = _count(dataset, task)
    num_rows = counts[-1] if multilabel else counts.sum()
    if num_rows == 0:
        raise ValueError("`dataset` is empty. Pass at least one row.")
    steps = math.ceil(num_rows / batch_size)

    def by_label(key: Tensor) -> Any:
        rates = label_rates(counts[:-1], num_rows, balance)

        def rate_of(labels: Tensor) -> Tensor:
            flags = _checked_flags(labels)
            unlabelled = 1 - tf.reduce_max(flags, axis=-1)
            return (1 - balance) + tf.reduce_sum(flags * rates[:-1], -1) + unlabelled * rates[-1]

        rows = _resample(dataset, rate_of, key).shuffle(buffer_size, seed=seed % 2**31)
        batches = rows.batch(batch_size, drop_remainder=True).take(steps)
        return batches.map(lambda x, y: (x, y, tf.cast(1 / rate_of(y), tf.float32)))

    def by_class(key: Tensor) -> Any:
        quotas = Quotas(counts, batch_size, balance)
        streams = []
        for index in np.flatnonzero(counts).tolist():
            rows = sources[index] if per_class else _of_class(dataset, index, counts, task)
            if counts[index] <= buffer_size:
                rows = rows.cache()
            # Thinning a common class makes its epoch span all files, not just the first.
            rate = min(1.0, quotas.shares[index] / quotas.priors[index])
            rows = _resample(rows, _constant_rate(rate), key + index)
            streams.append(rows.shuffle(min(buffer_size, counts[index]), seed=seed % 2**31))
        plan = step_chunks(steps, batch_size).map(lambda chunk: quotas.draw(chunk, key)[::2])
        position = np.cumsum(counts > 0) - 1
        choices = plan.map(lambda classes, _: tf.reshape(tf.gather(position, classes), [-1]))
        rows = tf.data.Dataset.choose_from_datasets(streams, choices.unbatch())
        weights = plan.map(lambda _, weights: tf.cast(weights, tf.float32)).unbatch()
        batches = tf.data.Dataset.zip(rows.batch(batch_size, drop_remainder=True), weights)
        return batches.map(lambda xy, w: (*xy, tf.ensure_shape(w, [batch_size])))

    return epochs(
        by_label if multilabel else by_class,
        lambda *batch: batch,
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        input_context=input_context,
    )


def _is_multilabel(sources: list[Any], task: Task | None, per_class: bool) -> bool:
    specs = [getattr(source, "element_spec", source) for source in sources] or [None]
    for spec in specs:
        labels = spec[1] if isinstance(spec, tuple) and len(spec) == 2 else None
        if not (
            isinstance(labels, tf.TensorSpec)
            and labels.dtype != tf.string
            and labels.shape.is_fully_defined()
            and labels.shape.rank <= 1
        ):
            raise ValueError(
                "`dataset` must be an unbatched tf.data.Dataset of (x, y) with numeric labels "
                f"of a fixed shape, or a list of them. Received: {spec}. Use `unbatch`, or "
                "`map` with `tf.ensure_shape`."
            )
    if any(source.cardinality() == tf.data.INFINITE_CARDINALITY for source in sources):
        raise ValueError("`dataset` is infinite, so it has no epoch. Remove its `repeat`.")
    columns = specs[0][1].shape.num_elements()
    multilabel = columns > 1 and resolve_task(task, columns) == "multilabel"
    if multilabel and per_class:
        raise ValueError("task='multilabel' takes one `dataset`, not one for each class.")
    return multilabel


def _read_counts(given: Any, sources: list[Any], multilabel: bool, per_class: bool) -> np.ndarray:
    counts = as_numeric_array("class_counts", given)
    columns = sources[0].element_spec[1].shape.num_elements()
    length = len(sources) if per_class else columns + 2 * multilabel if columns > 1 else counts.size
    if counts.shape != (length,) or not np.all((counts >= 0) & (counts == np.floor(counts))):
        raise ValueError(
            f"`class_counts` must be {length} whole numbers of rows. Received: {given}. For "
            "priors, multiply them by the number of rows; or leave it out to have it counted."
        )
    return counts.astype("int64")


def _row_count(dataset: Any) -> int:
    return int(dataset.reduce(np.int64(0), lambda seen, _: seen + 1))


def _count(dataset: Any, task: Task | None) -> np.ndarray:
    counts = np.zeros(1, "int64")
    for labels in dataset.map(lambda _, y: y).batch(16 * _READ_AHEAD):
        if task == "multilabel" and labels.shape[1:].num_elements() > 1:
            flags = _checked_flags(labels).numpy().astype("int64")
            counts = counts + np.append(flags.sum(0), [(~flags.any(1)).sum(), len(flags)])
        else:
            seen = np.bincount(_checked_classes(labels, task), minlength=len(counts))
            counts = seen + np.pad(counts, (0, len(seen) - len(counts)))
    return counts


def _checked_flags(labels: Tensor) -> Tensor:
    flags = tf.cast(labels, tf.float64)
    holds = (flags == 0) | (flags == 1)
    return after(
        [require(holds, flags, "`dataset` labels must be 0 or 1", "Encode them so.")], flags
    )


def _checked_classes(labels: Tensor, task: Task | None) -> Tensor:
    if labels.shape[1:].num_elements() > 1:
        flags = _checked_flags(labels)
        ones = tf.reduce_sum(flags, axis=-1)
        problem = "One-hot `dataset` labels must sum to 1"
        return after(
            [require(ones == 1, ones, problem, "Pass task='multilabel'.")], tf.argmax(flags, -1)
        )
    values = tf.reshape(tf.cast(labels, tf.float64), [-1])
    highest = 1 if task == "binary" else 2**24
    holds = (values >= 0) & (values <= highest) & (values == tf.floor(values))
    problem = f"`dataset` labels must be class indices from 0 to {highest}"
    return after([require(holds, values, problem, "Encode them so.")], tf.cast(values, tf.int64))


def _of_class(dataset: Any, index: int, counts: np.ndarray, task: Task | None) -> Any:
    def keep(x: Any, y: Tensor) -> Any:
        classes = _checked_classes(y, task)
        known = tf.gather(np.append(counts, 0), tf.minimum(classes, len(counts))) > 0
        check = require(known, classes, "`dataset` has a class that `class_counts` lacks", _RECOUNT)
        kept = after([check], classes == index)
        return tf.nest.map_structure(lambda part: tf.boolean_mask(part, kept), (x, y))

    return dataset.batch(_READ_AHEAD).map(keep).unbatch()


def _constant_rate(rate: float) -> Callable[[Tensor], Tensor]:
    return lambda labels: tf.fill(tf.shape(labels)[:1], tf.constant(rate, tf.float64))


def _resample(dataset: Any, rate_of: Callable[[Tensor], Tensor], key: Tensor) -> Any:
    """An endless stream that holds each row, on average, its rate times in each pass."""

    def repeat(number: Tensor, batch: tuple[Any, Tensor]) -> Any:
        rates = rate_of(batch[1])
        times = tf.cast(rates + uniform(tf.shape(rates), key, number + 1), tf.int32)
        rows = tf.repeat(tf.range(tf.size(times)), times)
        rows = tf.gather(rows, tf.argsort(uniform(tf.shape(rows), key, -number - 1)))
        return tf.nest.map_structure(lambda part: tf.gather(part, rows), batch)

    return dataset.repeat().batch(_READ_AHEAD).enumerate().map(repeat).unbatch()
