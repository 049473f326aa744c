"""Raw columns by name in, one numeric matrix out. Strings need TensorFlow, on any backend."""

import json
import re
import unicodedata
from typing import Any

import keras

from keras_eum._base.backend import Tensor, after, in_graph, tf
from keras_eum._tables.layers import dates as iso
from keras_eum._tables.spellings import GAPS

# Fewer rows may all lack a value by chance.
FEWEST_EMPTY_ROWS = 10
EMPTY = "is empty in all rows, but had no gap in `fit`. Check where it comes from."
_GAP = rf"(?i)\s*({'|'.join(sorted(map(re.escape, GAPS)))})\s*"
# pandas makes a gap of these words, and other readers keep them.
_LOST_WORDS = r"^(#?n/a|na|<na>|nan|none|null)$"


@keras.saving.register_keras_serializable(package="keras_eum")
class Columns(keras.layers.Layer):
    """Gives the numbers, the parts of each date, the categories' flags, and the words' flags.

    Args:
        numbers: The names of float64 columns.
        dates: For each column of ISO text, the first and the last day that were trained on.
        categories: For each column, the values that have a flag, as `folded` gives them.
        words: For each column of free text, the words that have a flag.
        spellings: For each column, values that also have a flag as `trimmed` gives them.
        zones: For each date, a `Zone` or None. Without this, text is read as in release 0.2.0.
        complete: The columns that had no gap.
    """

    def __init__(
        self,
        *,
        numbers: list[str],
        dates: list[tuple[str, float, float]],
        categories: list[tuple[str, list[str]]],
        words: list[tuple[str, list[str]]],
        spellings: list[tuple[str, list[str]]] | None = None,
        zones: dict[str, iso.Zone | None] | None = None,
        complete: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float64"})
        settings = {"numbers": numbers, "dates": dates, "categories": categories, "words": words}
        later = {"spellings": spellings or [], "zones": zones, "complete": complete or []}
        self._settings, flagged = json.dumps(settings | later), [*categories, *(spellings or [])]
        # One lookup serves all columns, whose numbers keep their values apart.
        known = [f"{j}:{value}" for j, (_, values) in enumerate(flagged) for value in values]
        if known:
            self._lookup = keras.layers.StringLookup(vocabulary=known, output_mode="multi_hot")
        self._vectorizers = [
            keras.layers.TextVectorization(
                vocabulary=listed, standardize=None, output_mode="multi_hot"
            )
            for _, listed in words
        ]
        flags = len(known) + sum(len(listed) for _, listed in words)
        self.width = len(numbers) + iso.PARTS * len(dates) + flags
        self.supports_jit, self.built = False, True

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((None, self.width), "float64")

    def call(self, inputs: dict[str, Tensor]) -> Tensor:
        settings = json.loads(self._settings)
        flat = {name: tf.reshape(column, [-1]) for name, column in inputs.items()}
        if (zones := settings["zones"]) is not None:
            flat = _checked(flat, settings)
        parts = [flat[name][:, None] for name in settings["numbers"]]
        for name, first, last in settings["dates"]:
            form = iso.LENIENT if zones is None else iso.ZONED if zones[name] else iso.NAIVE
            minutes = iso.minutes_of(name, flat[name], form, zones and zones[name])
            has_seasons = zones is None or last - first >= iso.FEWEST_DAYS_FOR_SEASONS
            parts.append(iso.parts_of(minutes, first, last, has_seasons=has_seasons))
        fold = plain if zones is None else folded
        flags, values = [], [fold(flat[name]) for name, _ in settings["categories"]]
        if values := values + [flat[name] for name, _ in settings["spellings"]]:
            prefixes = tf.constant([f"{j}:" for j in range(len(values))])
            flags.append(self._lookup(prefixes + tf.stack(values, axis=1)))
        for (name, _), vectorize in zip(settings["words"], self._vectorizers, strict=True):
            flags.append(vectorize(spaced(fold(flat[name]))))
        # The first flag is that of unknown values, which then set none.
        return tf.concat(parts + [tf.cast(one[:, 1:], tf.float64) for one in flags], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **json.loads(self._settings)}


def trimmed(text: Tensor) -> Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, r"[\s\pZ]+", " "))


def plain(text: Tensor) -> Tensor:
    """Without what reading a file may change: case, padding and a code's leading zeros."""
    text = tf.strings.lower(tf.strings.strip(text), encoding="utf-8")
    return tf.strings.regex_replace(text, r"^0+(\d+)$", r"\1")


def folded(text: Tensor) -> Tensor:
    return tf.strings.regex_replace(plain(text), _LOST_WORDS, "")


def spaced(text: Tensor) -> Tensor:
    """The words of plain text, with nothing but spaces between them."""
    return tf.strings.regex_replace(text, r"[^\pL\pN\pM]+", " ")


def _checked(flat: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    checks, flat = [], dict(flat)
    for name, known in settings["categories"] + settings["words"]:
        flat[name] = trimmed(flat[name])
        # No plain operation joins a letter and its accent, so the value would pass for a new one.
        letters = {unicodedata.normalize("NFD", one) for one in set("".join(known))}
        if apart := sorted(re.escape(one) for one in letters if len(one) > 1):
            is_apart = tf.strings.regex_full_match(plain(flat[name]), f".*({'|'.join(apart)}).*")
            words = f"Input `{name}` must have each accent joined to its letter, as in NFC."
            checks.append(iso.refuse(is_apart, flat[name], words))
    for name in settings["complete"] if in_graph() else ():  # the estimator checks whole tables
        values = flat[name]
        is_text = values.dtype == tf.string
        gaps = tf.strings.regex_full_match(values, _GAP) if is_text else tf.math.is_nan(values)
        is_empty = tf.reduce_all(gaps) & (tf.size(gaps) >= FEWEST_EMPTY_ROWS)
        checks.append(tf.raw_ops.Assert(condition=~is_empty, data=[f"Input `{name}` {EMPTY}"]))
    return after(checks, flat)
