"""The estimator's `model_`, which reads a table as the estimator does."""

import json
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from scipy import sparse

from keras_eum._base.backend import to_numpy
from keras_eum._base.frames import is_frame, is_pandas
from keras_eum._fit.networks import chained
from keras_eum._rows.arrays import as_numeric_array
from keras_eum._rows.pairing import column_names, in_column_order
from keras_eum._tables import encoding, frames
from keras_eum._tables.layers.columns import EMPTY, FEWEST_EMPTY_ROWS, Columns
from keras_eum._tables.layers.standardize import Standardize
from keras_eum._tables.unusable import are_gaps, columns_in
from keras_eum.layers._chain import Chain
from keras_eum.layers._rule import context_names


@keras.saving.register_keras_serializable(package="keras_eum")
class TableModel(Chain):
    """Keras's own `predict` rounds float64 to float32, and takes no DataFrame with text."""

    @classmethod
    def of(cls, layers: Any, columns: list[str] | None, kinds: frames.Kinds | None) -> Self:
        model = chained(*layers, columns=None if kinds else columns, kind=cls)
        model.column_kinds = json.dumps(kinds, default=str)  # a time zone by its name
        return model

    def deciding_by(self, layer: Any) -> Self:
        """The same networks and calibration before another rule, or an OMMA."""
        network = encoding.giving(self.layers[0], context_names(layer), self.columns)
        # Keras cannot wire one layer to a tensor in one model, and to a dict in another.
        calibration = type(self.layers[1]).from_config(self.layers[1].get_config())
        calibration.build((None, layer.num_labels))
        calibration.set_weights(self.layers[1].get_weights())
        model = chained(network, calibration, layer, columns=self.columns, kind=type(self))
        model.column_kinds, model.class_names = self.column_kinds, self.class_names
        return model

    def scored(self, table: Any) -> Any:
        """What the decision layer takes, for a table that is read already."""
        context = encoding.context_in(table, context_names(self.layers[2]), self.columns)
        p = self.probabilities(table)
        return {"probabilities": p, **context} if context else p

    @property
    def fills_gaps(self) -> bool:
        return any(isinstance(one, Standardize) and one.fills_gaps for one in self.layers[0].layers)

    def probabilities(self, table: Any) -> np.ndarray:
        """For a table that is read already."""
        return to_numpy(self.layers[1](encoding.outputs_of(self.layers[0], table)))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_read_here(inputs):
            return ops.convert_to_tensor(self._decisions(inputs))
        return super().__call__(inputs, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self._decisions(x) if self._is_read_here(x) else super().predict(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return self._decisions(x) if self._is_read_here(x) else super().predict_on_batch(x)

    def _is_read_here(self, x: Any) -> bool:
        parts = list(x.values()) if isinstance(x, dict) else [x]
        on_host = all(
            isinstance(part, np.ndarray)
            or is_pandas(part)
            or is_frame(part)
            or sparse.issparse(part)
            for part in parts
        )
        is_delicate = any(one.dtype == "float64" for one in self.inputs)
        return on_host and (is_delicate or is_frame(x))

    def table_of(self, x: Any, stored: Any = None) -> Any:
        """As the network takes them. An old pickle's own kinds may have a zone without a name."""
        table: Any
        if kinds := frames.kinds_from(stored or json.loads(self.column_kinds)):
            x = {k: np.asarray(v) for k, v in x.items()} if isinstance(x, dict) else x
            table = frames.read(x, kinds)
            self._check_columns(x, table)
            return table
        x = next(iter(x.values())) if isinstance(x, dict) else x
        x = in_column_order("x", x, self.columns, trusts_numbers=True)
        numbers = frames.as_numeric(x) if is_frame(x) else x
        table = x.tocsr() if sparse.issparse(x) else as_numeric_array("x", numbers)
        self.check_gaps(table, x)
        return table

    def check_gaps(self, table: Any, given: Any) -> None:
        """Of a matrix."""
        if not self.fills_gaps:
            return check_complete(table, given, "`fit` saw no gap")
        scaling = next(one for one in self.layers[0].layers if isinstance(one, Standardize))
        names, columns = column_names(given) or range(table.shape[1]), columns_in(table)
        _check_not_empty({names[j]: columns[j] for j in scaling.complete if j in columns})

    def _check_columns(self, x: Any, table: dict[str, np.ndarray]) -> None:
        settings = next(
            one for one in self.layers[0].layers if isinstance(one, Columns)
        ).get_config()
        _check_not_empty({name: table[name] for name in settings["complete"]})
        for name, known in settings["categories"] if settings["zones"] is not None else ():
            given = set(table[name]) - {""}
            unknown = {one.lower() for one in given} - set(known)
            is_named = 2 * sum(map(str.isdigit, known)) < len(known)
            is_rounded = any(len(one) > 15 for one in known) and len(unknown) == len(given)
            has_zeros = any(map(str.isdigit, dict(settings["spellings"]).get(name, ())))
            is_lost = (unknown and (is_named or is_rounded)) or (given and has_zeros)
            if is_lost and not frames.holds_text(x, name):
                raise ValueError(
                    f"Column {name!r} of `X` must hold text as in `fit`, such as {known[0]!r}. "
                    f"Received: {min(given)}, which is no text. Read that column as text."
                )

    def _decisions(self, x: Any) -> np.ndarray:
        return to_numpy(self.layers[2](self.scored(self.table_of(x))))


def _check_not_empty(columns: dict[Any, np.ndarray]) -> None:
    for name, values in columns.items():
        if len(values) >= FEWEST_EMPTY_ROWS and all(are_gaps(values)):
            raise ValueError(f"Column {name!r} of `X` {EMPTY}")


def check_complete(table: Any, given: Any, cause: str) -> None:
    if len(found := np.flatnonzero(np.isnan(table.sum(axis=0)))):
        name = (column_names(given) or range(table.shape[1]))[found[0]]
        raise ValueError(f"Column {name!r} of `X` holds NaN, but {cause}. Fill it in first.")
