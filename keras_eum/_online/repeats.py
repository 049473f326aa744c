"""Receipts, and which feedback has come before or is not this layer's.

The state has no room for every row. It knows how many entries await labels, and the fingerprints
of the latest feedback: of each row that has a receipt, and otherwise of each call.
"""

import numpy as np

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, after, tf
from keras_eum._online.requests import Batch
from keras_eum._online.state import REMEMBERED, State

# A receipt is the clock, plus a tag below a quarter that tells replicas' rows apart. Together they
# have this many bits, which survive a change in a double's last digits.
_BITS = 47
# Fewer distinct rows than this could make the same call again by chance.
_FEWEST_DISTINCT = 8
# Five bytes, which survive a change in a double's last digits.
_PLACE_VALUES = np.append(256.0 ** np.arange(5), np.zeros(3))
_KEYS, _STRIDE = 2.0**40 + 1, 1_000_003.0
_ONCE = "Send each row's label once, to the layer that decided it."


def receipts(state: State, p: Tensor) -> Tensor:
    """For rows about to be decided."""
    so_far = tf.stack([tf.reduce_sum(state.scores), tf.reduce_sum(tf.cast(p, tf.float64))])
    at = state.clock + tf.cast(tf.range(tf.shape(p)[0])[:, None] + 1, tf.float64)
    tag, grain = _fingerprints(so_far[None])[0] / (4 * _KEYS), _grain(at)
    return at + tf.floor(tag / grain) * grain


def decided_at(receipt: Tensor) -> Tensor:
    return tf.round(receipt - 0.125)


def unrepeated(state: State, rows: Batch) -> tuple[Batch, Tensor, Tensor]:
    """The labels that are new by their receipts, 1 for a row's first, and what to remember."""
    at = decided_at(rows.receipt)
    problem = "`receipt` was never issued by this layer"
    issued = require((at >= 1) & (at <= state.clock), rows.receipt, problem, _ONCE)
    of_rows = _of_receipts(rows, at)[:, None]
    shown = tf.ones_like(of_rows, tf.bool) if rows.observed is None else rows.observed > 0
    known, width = tf.sort(state.answered), shown.shape[1]
    is_known = has_come = _is_among(known, of_rows)
    of_labels = of_gaps = of_rows
    if width > 1:  # A row's labels may come one by one.
        places = 1 + np.arange(2 * width).reshape(2, width)
        of_labels, of_gaps = (1 + (of_rows + _STRIDE * one % _KEYS) % _KEYS for one in places)
        is_known = _is_among(known, of_labels) | (has_come & ~_is_among(known, of_gaps))
    # A call that is longer than the memory is remembered as a whole, by a key that comes last.
    whole = _fingerprints(tf.boolean_mask(of_labels, shown)[None])
    is_again = tf.reduce_any(state.answered == whole)
    is_new = shown & ~is_known & ~is_again & _comes_first(tf.where(shown, of_labels, -of_labels))
    is_first_here = _comes_first(tf.where(tf.reduce_any(shown, 1, True), of_rows, -of_rows))
    is_first = ~tf.reduce_any(is_known, 1, True) & is_first_here
    # Whichever is shorter is kept: the row and its gaps, or its labels.
    by_gaps = is_first & (2 * tf.reduce_sum(tf.cast(is_new, tf.int32), 1, True) > width)
    is_kept = tf.concat([by_gaps, tf.where(by_gaps, ~is_new, is_new)], 1)
    keys = tf.boolean_mask(tf.concat([of_rows, tf.where(by_gaps, of_gaps, of_labels)], 1), is_kept)
    repeats = tf.reduce_sum(tf.cast(tf.reduce_any(shown & is_known, 1), tf.int32))
    is_long = (tf.size(keys) + repeats >= REMEMBERED) & ~is_again
    problem = "Of more rows than are remembered, some had their labels before, and others may have"
    remedy = f"{_ONCE} The memory holds {REMEMBERED:,} rows, or fewer with ignored labels."
    clear = require(~is_long | (repeats == 0), repeats, problem, remedy)
    keys = tf.concat([keys, whole[: tf.cast(is_long, tf.int32)]], 0)
    if rows.observed is not None:
        rows = rows._replace(observed=tf.where(is_new, rows.observed, tf.zeros_like(rows.observed)))
    new = after([issued, clear], tf.where(tf.reduce_any(is_new, 1))[:, 0])
    is_first = tf.cast(tf.gather(is_first[:, 0], new), tf.float64)
    return rows.take(new), is_first, _with_keys(state.answered, keys)


def check_new_call(state: State, rows: Batch, takes_all: Tensor) -> Tensor:
    """Of feedback without receipts; returns the fingerprints to remember from now on.

    Rows may be decided twice, so a call that `takes_all` that is pending is no repeat.
    """
    keys = _of_rows(rows)
    is_telling = tf.size(tf.unique(keys)[0]) >= _FEWEST_DISTINCT
    key = _fingerprints(tf.concat([keys, state.started[None]], 0)[None])
    is_again = is_telling & tf.reduce_any(state.answered == key) & ~takes_all
    problem = "Feedback for these very rows has come before. Their number"
    remedy = f"{_ONCE} With each row's `receipt`, a repeat is left out."
    new = require(~is_again, tf.size(keys), problem, remedy)
    problem = "Without `receipt`, feedback could be for the rows left unlabelled at `restart_count`"
    remedy = "Pass receipts; or if those get no labels, call `restart_count(expect_labels=False)`."
    current = require(
        (state.forgotten == 0) | (tf.size(keys) == 0), state.forgotten, problem, remedy
    )
    return after([new, current], _with_keys(state.answered, key[: tf.cast(is_telling, tf.int32)]))


def check_needs_no_receipts(state: State) -> Tensor:
    """For an export that has none, and so could take no feedback at all."""
    problem = "`state` awaits labels from before its `restart_count`, which need receipts. Rows"
    remedy = "Export with `receipts=True`, or call `restart_count(expect_labels=False)` first."
    return require(state.forgotten == 0, state.forgotten, problem, remedy)


def check_awaited(state: State, sides: Tensor, is_unannounced: Tensor) -> Tensor:
    """`sides` are the flagged and the other entries that feedback brings."""
    problem = "Feedback has more flagged or unflagged rows than await labels. Too many"
    remedy = f"{_ONCE} Once a layer has used `decide`, it takes none for rows of its pure call."
    surplus = sides - state.awaiting
    return require(is_unannounced | (surplus <= 0), surplus, problem, remedy)


def _of_receipts(rows: Batch, at: Tensor) -> Tensor:
    """Those of earlier releases have no tag, so only their scores tell replicas' rows apart."""
    grains = tf.round((rows.receipt - at) / _grain(at))
    scores = tf.cast(tf.stack([rows.p[:, 0], tf.reduce_max(rows.p, 1)], 1), tf.float64)
    scores *= tf.cast(grains == 0, tf.float64)[:, None]
    return _fingerprints(tf.concat([tf.stack([at, abs(grains)], 1), scores], 1))


def _grain(at: Tensor) -> Tensor:
    """Of the tags at these clocks. The half keeps a power of two clear of rounding."""
    return 2 ** (tf.math.ceil(tf.math.log(at + 0.5) / np.log(2)) - _BITS)


def _is_among(ascending: Tensor, keys: Tensor) -> Tensor:
    places = tf.minimum(tf.searchsorted(ascending, tf.reshape(keys, [-1])), REMEMBERED - 1)
    return tf.gather(ascending, tf.reshape(places, tf.shape(keys))) == keys


def _comes_first(keys: Tensor) -> Tensor:
    distinct, kinds = tf.unique(tf.reshape(keys, [-1]))
    places = tf.range(tf.size(keys))
    firsts = tf.math.unsorted_segment_min(places, kinds, tf.size(distinct))
    return tf.reshape(tf.gather(firsts, kinds) == places, tf.shape(keys))


def _of_rows(rows: Batch) -> Tensor:
    """Labels are left out, so that a row with another label is a repeat too."""
    parts = [rows.decisions, rows.p, rows.observed, rows.views]
    if rows.indices is not None:  # whose later columns are the true labels, at any width
        own = tf.cast(tf.where(rows.allowed, rows.indices + 1, 0), tf.float32)
        parts[:2] = (
            tf.reduce_sum(tf.cast(one, tf.float64), 1, True)
            for one in (rows.decisions, own * rows.p)
        )
    return _fingerprints(
        tf.concat([tf.cast(one, tf.float64) for one in parts if one is not None], 1)
    )


def _fingerprints(rows: Tensor) -> Tensor:
    return 1 + tf.linalg.matvec(tf.cast(tf.fingerprint(rows), tf.float64), _PLACE_VALUES)


def _with_keys(answered: Tensor, keys: Tensor) -> Tensor:
    return tf.ensure_shape(tf.concat([answered, keys], 0)[-REMEMBERED:], [REMEMBERED])
