"""Raw columns by name in, one numeric matrix out. Strings need TensorFlow, on any backend."""

import json
import math
from typing import Any

import keras

from keras_eum._base.backend import Tensor, after, tf

ISO_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])([T ]([01]\d|2[0-3]):[0-5]\d.*)?"
_DATE_PARTS = 14


@keras.saving.register_keras_serializable(package="keras_eum")
class Columns(keras.layers.Layer):
    """Gives the numbers, the parts of each date, the categories' flags, and the words' flags.

    Args:
        numbers: The names of float64 columns.
        dates: For each column of ISO text, the first and the last day that were trained on.
        categories: For each column, the values that have a flag, as `plain` gives them.
        words: For each column of free text, the words that have a flag.
    """

    def __init__(
        self,
        *,
        numbers: list[str],
        dates: list[tuple[str, float, float]],
        categories: list[tuple[str, list[str]]],
        words: list[tuple[str, list[str]]],
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float64"})
        self._settings = json.dumps(
            {"numbers": numbers, "dates": dates, "categories": categories, "words": words}
        )
        # One lookup serves all columns, whose numbers keep their values apart.
        known = [f"{j}:{value}" for j, (_, values) in enumerate(categories) for value in values]
        if known:
            self._lookup = keras.layers.StringLookup(vocabulary=known, output_mode="multi_hot")
        self._vectorizers = [
            keras.layers.TextVectorization(
                vocabulary=listed, standardize=None, output_mode="multi_hot"
            )
            for _, listed in words
        ]
        flags = len(known) + sum(len(listed) for _, listed in words)
        self.width = len(numbers) + _DATE_PARTS * len(dates) + flags
        self.supports_jit, self.built = False, True

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((None, self.width), "float64")

    def call(self, inputs: dict[str, Tensor]) -> Tensor:
        settings = json.loads(self._settings)
        flat = {name: tf.reshape(column, [-1]) for name, column in inputs.items()}
        parts = [flat[name][:, None] for name in settings["numbers"]]
        parts += [_date_parts(name, flat[name], *ends) for name, *ends in settings["dates"]]
        flags = []
        if names := [name for name, _ in settings["categories"]]:
            values = plain(tf.stack([flat[name] for name in names], axis=1))
            flags.append(self._lookup(tf.constant([f"{j}:" for j in range(len(names))]) + values))
        for (name, _), vectorize in zip(settings["words"], self._vectorizers, strict=True):
            flags.append(vectorize(spaced(flat[name])))
        # The first flag is that of unknown values, which then set none.
        return tf.concat(parts + [tf.cast(one[:, 1:], tf.float64) for one in flags], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **json.loads(self._settings)}


def plain(text: Tensor) -> Tensor:
    """Without what reading a file may change: case, padding and a code's leading zeros."""
    text = tf.strings.lower(tf.strings.strip(text), encoding="utf-8")
    return tf.strings.regex_replace(text, r"^0+(\d+)$", r"\1")


def spaced(text: Tensor) -> Tensor:
    """Words with nothing but spaces between them."""
    return tf.strings.regex_replace(plain(text), r"[^\pL\pN\pM]+", " ")


def day_numbers(name: str, text: Tensor) -> tuple[Tensor, Tensor]:
    """Days since 1970 with their fraction, and the day of the month. NaN for empty text."""
    text = tf.strings.strip(text)
    given = text != ""
    wrong = tf.boolean_mask(text, given & ~tf.strings.regex_full_match(text, ISO_DATE))
    words = f"Input `{name}` must hold dates such as 2024-03-31 or 2024-03-31T14:05. Received:"
    check = tf.raw_ops.Assert(condition=tf.size(wrong) == 0, data=[words, wrong[:1]])
    whole = tf.where(given, after([check], text), "1970-01-01") + "T00:00"
    year, month, day, hour, minute = (
        tf.strings.to_number(tf.strings.substr(whole, start, length), tf.float64)
        for start, length in ((0, 4), (5, 2), (8, 2), (11, 2), (14, 2))
    )
    # In a year that starts in March, the leap day comes last.
    year -= tf.cast(month <= 2, tf.float64)
    leap_days = year // 4 - year // 100 + year // 400
    days = 365 * year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469
    unless_empty = tf.where(given, tf.zeros_like(days), math.nan)
    return days + (hour + minute / 60) / 24 + unless_empty, day + unless_empty


def _date_parts(name: str, text: Tensor, first: float, last: float) -> Tensor:
    """The trend stops at the ends of the training rows, beyond which it is not known."""
    days, day_of_month = day_numbers(name, text)
    turns = [2 * math.pi * days / period for period in (1, 365.2425)]
    waves = [tf.round(1e6 * wave(turn)) / 1e6 for turn in turns for wave in (tf.sin, tf.cos)]
    weekdays = [tf.cast(tf.floor(days) % 7 == day, tf.float64) for day in range(7)]
    trend = tf.where(days < first, tf.cast(first, tf.float64), days)
    trend = tf.where(days > last, tf.cast(last, tf.float64), trend)
    return tf.stack([trend, day_of_month, days % 1, *waves, *weekdays], axis=1)
