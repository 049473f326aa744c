"""From labels to what rows are sampled by, for both samplers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._base.assertions import Check, assertion, require
from keras_eum._base.backend import Tensor, after, tf
from keras_eum._rows import checks
from keras_eum._rows.tasks import Task, resolve_task

_REMEDY = (
    "Encode the labels that way; soft ones in one column need task='binary'. Drop rows without "
    "a label, or give single labels a `sample_weight` of zero."
)
# A soft label is sampled as the nearest hard one. The weights are right either way.
_POSITIVE = 0.5


def head_of(name: str, labels: Any, key: Any) -> Any:
    """The labels to sample by, among those of a model with several heads."""
    if isinstance(labels, Mapping):
        keys = list(labels)
    elif has_heads(labels, key):
        keys = list(range(len(labels)))
    elif key is None:
        return labels
    else:
        raise ValueError(f"stratify_by={key!r} needs `{name}` to be a dict of heads. Drop it.")
    if key is None and len(keys) == 1:
        return labels[keys[0]]
    if key not in keys:
        raise ValueError(
            f"`{name}` has the heads {keys}, and rows are sampled by one. Received: "
            f"stratify_by={key!r}. Name the head whose classes are rarest."
        )
    return labels[key]


def has_heads(labels: Any, key: Any) -> bool:
    """A list of arrays could also be rows, so it counts as heads only if one is named."""
    if not isinstance(labels, tuple | list):
        return isinstance(labels, Mapping)
    return key is not None or any(
        isinstance(one, tf.TypeSpec) or tf.is_symbolic_tensor(one) for one in labels[:1]
    )


def is_multilabel(columns: int, task: Task | None) -> bool:
    return columns > 1 and resolve_task(task, columns) == "multilabel"


def read_strata(name: str, y: Any, task: Task | None, most_classes: int | None = None) -> Any:
    """Each row's class, or for a multi-label task a CSR matrix of its labels."""
    if y.ndim == 1 or y.shape[1] == 1:
        values = (y.toarray() if sparse.issparse(y) else y).reshape(-1)
        require(*_one_column(name, values, task, most_classes))
        return _classes(values, task)
    multilabel = is_multilabel(y.shape[1], task)
    flags = sparse.csr_matrix(y if sparse.issparse(y) or y.itemsize != 2 else y.astype("float32"))
    flags = flags.astype("float32")
    flags.sum_duplicates()
    require(*checks.flags(name, flags.data, _REMEDY))
    if multilabel:
        return (flags >= _POSITIVE).astype("float32")
    sums = np.asarray(flags.sum(axis=1)).ravel()
    remedy = "Give each row exactly one class, or pass task='multilabel'."
    require(*checks.distributions(name, sums, remedy))
    return np.asarray(flags.argmax(axis=1)).ravel()


def strata_in_graph(name: str, y: Tensor, task: Task | None) -> Tensor:
    """`read_strata` for a batch in a `tf.data` pipeline, with dense flags."""
    values = tf.cast(y, tf.float64)
    if y.shape[1:].num_elements() == 1:
        values = tf.reshape(values, [-1])
        found = [_one_column(name, values, task, None)]
        strata = tf.cast(_classes(values, task), tf.int64)
    elif task == "multilabel":
        found = [checks.flags(name, values, _REMEDY)]
        strata = tf.cast(values >= _POSITIVE, tf.float64)
    else:
        sums, strata = tf.reduce_sum(values, axis=-1), tf.argmax(values, axis=-1)
        found = [checks.flags(name, values, _REMEDY), checks.distributions(name, sums, _REMEDY)]
    return after([assertion(*check) for check in found], strata)


def _classes(values: Tensor, task: Task | None) -> Tensor:
    return values >= _POSITIVE if task in ("binary", "multilabel") else values


def _one_column(name: str, values: Tensor, task: Task | None, most_classes: int | None) -> Check:
    if task in ("binary", "multilabel"):
        return checks.flags(name, values, _REMEDY)
    return checks.indices(name, values, most_classes, _REMEDY)
