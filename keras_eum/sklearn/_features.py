"""How the estimator reads `X`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from sklearn.utils.validation import (
    check_array,
    check_is_fitted,
    validate_data,
)

from keras_eum import utilities
from keras_eum._base.frames import is_frame
from keras_eum._base.warn import warn
from keras_eum._goal.objective import views_of
from keras_eum._rows.context import names_in
from keras_eum._rows.held_out import read_context
from keras_eum._rows.pairing import column_names, in_column_order
from keras_eum._tables import encoding, frames, times, unusable
from keras_eum._tables.model import TableModel, check_complete
from keras_eum.utilities._lookup import UtilityLike

_FLOATS = [np.float64, np.float32]


class ReadsFeatures:
    utility: UtilityLike
    model: Callable[[int, int], keras.Model] | None
    model_: TableModel

    def _table(self, X: Any) -> tuple[Any, frames.Kinds]:
        """The rows as `model_` takes them, and what their columns are."""
        kinds = frames.kinds_of(X) if is_frame(X) else {}
        is_named = frames.needs_names(kinds) or weight_names(self.utility)
        self._kinds = kinds if kinds and is_named else None
        if self._kinds:
            validate_data(self, X, skip_check_array=True)
            return frames.read(X, kinds), kinds
        return self._numbers_to_fit(X, reset=True), kinds

    def _read(self, X: Any) -> Any:
        check_is_fitted(self)
        if self._kinds is not None:
            return self.model_.table_of(X, self._kinds)
        X = in_column_order("X", X, self.model_.columns, trusts_numbers=True)
        table = self._numbers(X, self.model_.inputs[0].dtype, reset=False)
        self.model_.check_gaps(table, X)
        return table

    def _numbers(self, X: Any, dtype: Any, *, reset: bool) -> Any:
        options = {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": "allow-nan"}
        if not is_frame(X):
            return validate_data(self, X, reset=reset, **options)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return check_array(frames.as_numeric(X), **options)

    def _unused_and_times(
        self, X: Any, table: Any, kinds: frames.Kinds, y: np.ndarray, *, divides: bool
    ) -> tuple[list[Any], np.ndarray | None]:
        """`divides` says that the order of time would choose the held-out rows."""
        found, names = unusable.row_numbers(unusable.columns_in(table), y), column_names(X)
        named = dict(enumerate(names)) if names and not self._kinds else {}
        order = times.order_of(X, table, kinds, y)
        if order and divides:
            times.check_no_id(order, y, named.get(order.column, order.column))
        # Days may count through the rows too, but then give away a few runs of labels.
        if order and order.form == "day" and not unusable.are_sorted(y):
            found = [key for key in found if key != order.column]
        for key in found:
            name = named.get(key, key)
            problem = f"Column {name!r} of `X` numbers the rows, which tells nothing about new ones"
            remedy = "If it is a time, convert it to dates; if a feature, shuffle; else drop it."
            if self.model is not None and not self._kinds:
                raise ValueError(f"{problem}, and `model` gets numbers as they are. {remedy}")
            warn(f"{problem}. It is not used. {remedy}")
        return found, order.times if order and divides else None

    def _context(self, table: Any, goal: UtilityLike, columns: Any) -> dict[str, np.ndarray]:
        names, numeric = weight_names(goal), columns or []
        if self._kinds:
            numeric = [name for name, one in table.items() if one.dtype != object]
        if lacking := [name for name in names if name not in numeric]:
            raise ValueError(
                f"`Weighted` reads {lacking[0]!r}, so `X` must be a DataFrame with such a column, "
                f"of numbers or booleans. Received: the numeric columns {numeric!r:.200}."
            )
        context = encoding.context_in(table, names, columns)
        rows = len(context[names[0]]) if names else 0
        return read_context(context, "X", np.zeros((rows, 1)), rows)

    def _later_table(self, X: Any) -> Any:
        """That of `validation_data`, before there is a `model_`."""
        return frames.read(X, self._kinds) if self._kinds else self._numbers_to_fit(X, reset=False)

    def _numbers_to_fit(self, X: Any, *, reset: bool) -> Any:
        table = self._numbers(X, _FLOATS, reset=reset)
        if self.model is not None:
            check_complete(table, X, "`model` gets numbers as they are")
        return table


def weight_names(utility: UtilityLike) -> list[str]:
    return names_in(views_of(utilities.get(utility)))
