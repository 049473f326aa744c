"""Online Frank-Wolfe: solves again on all rows so far, at growing gaps."""

import math
import threading
from collections import defaultdict
from typing import Any

import keras
import numpy as np

from keras_eum._base.backend import Tensor, tf
from keras_eum._goal.objective import SMOOTHING, Objective
from keras_eum._goal.trade_offs import warn_if_gamed
from keras_eum._online import requests
from keras_eum._rows.arrays import as_numeric_array, as_tensor
from keras_eum._rows.confusion import Counts, count
from keras_eum._rows.tasks import Task, column_count
from keras_eum.decisions._frank_wolfe import mixed_rule, plain_line, solve
from keras_eum.layers import DecisionRule
from keras_eum.layers._streaming import StreamingLayer
from keras_eum.utilities._lookup import UtilityLike

_VERSION = 1
_FIRST_GAP, _GROWTH = 10, 1.1
_LOCK = threading.RLock()


def _next_solve(rows: int) -> int:
    """The first size beyond `rows` at which to solve."""
    size, gap = 0, float(_FIRST_GAP)
    while size <= rows:
        size, gap = size + math.floor(gap), gap * _GROWTH
    return size


class _History:
    """Every row, with its probabilities in place of each label that has not arrived."""

    def __init__(self, objective: Objective, smoothing: float) -> None:
        self.objective, self._smoothing = objective, smoothing
        self.restore(np.zeros((0, 4, objective.num_labels)), np.zeros((0, objective.num_labels)))

    def restore(self, rows: np.ndarray, solved_labels: np.ndarray) -> None:
        """Each row is its probabilities, labels, which of those were observed, and decisions."""
        self.rows: list[np.ndarray] = []
        self._waiting: dict[bytes, list[int]] = defaultdict(list)
        self.extend(rows)
        self.solve(solved_labels)

    def extend(self, rows: np.ndarray) -> None:
        for row in rows:
            if not row[2].any():
                self._waiting[row[0].tobytes()].append(len(self.rows))
            self.rows.append(row)

    def label(self, row: np.ndarray) -> None:
        """Puts a labelled row in the place of the pending one with its probabilities, if any."""
        if places := self._waiting.get(row[0].tobytes()):
            self.rows[places.pop(0)] = row
        else:
            self.solve_if_due()
            self.rows.append(row)

    def solve(self, labels: np.ndarray) -> None:
        self.solved_labels = labels
        self.lines, self.mixture = [plain_line(self.objective)], np.ones(1)
        p = self._solved_rows = self.table()[: len(labels), 0]
        if len(labels):
            ones = np.ones((len(p), 1))
            self.lines, self.mixture, _ = solve(self.objective, labels, p, ones, self._smoothing)
        self.rule = self.frozen(from_logits=False)

    def frozen(self, *, from_logits: bool) -> DecisionRule:
        return mixed_rule(self.lines, self.mixture, self.objective, self._solved_rows, from_logits)

    def solve_if_due(self) -> None:
        if len(self.rows) >= _next_solve(len(self.solved_labels)):
            self.solve(self.table()[:, 1])

    def table(self) -> np.ndarray:
        return np.array(self.rows).reshape(-1, 4, self.objective.num_labels)


@keras.saving.register_keras_serializable(package="keras_eum")
class OnlineFrankWolfe(StreamingLayer):
    """Runs `frank_wolfe` on all rows so far: after 10 rows, then at gaps that grow by 1.1.

    `replay` is the form with labels and `decide` the one without. It keeps every row, so
    its state grows with the stream, and it runs eagerly only: export its `freeze()`.
    The arguments are as for `OMMA`.
    """

    def __init__(
        self,
        utility: UtilityLike,
        *,
        task: Task | None = None,
        top_k: int | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        smoothing: float = SMOOTHING,
        **kwargs: Any,
    ) -> None:
        super().__init__(utility, task, top_k, from_logits, ignore_class, smoothing, **kwargs)
        self._history: _History | None = None

    def build(self, input_shape: Any) -> None:
        if self._history is None:
            objective = self._objective(column_count("probabilities", input_shape))
            warn_if_gamed(objective)
            self._history = _History(objective, self.smoothing)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Tensor) -> Tensor:
        if not tf.executing_eagerly():
            raise ValueError(
                "OnlineFrankWolfe cannot run in a graph, which would keep today's rule for good. "
                "Call it eagerly, or put its `freeze()` in the model."
            )
        return self.freeze()(inputs)

    def decide(self, probabilities: Any) -> Tensor:
        """Decides, and keeps each row with its probabilities in place of its label."""
        return self._advance(probabilities=probabilities)

    def replay(self, probabilities: Any, y_true: Any) -> Tensor:
        """Decides, and learns each label right after."""
        return self._advance(probabilities=probabilities, y_true=y_true)

    def feedback(self, y_true: Any, *, probabilities: Any, decisions: Any) -> None:
        """Gives labels to pending rows, which are recognized by their probabilities."""
        with _LOCK:
            rows, _ = self._read(probabilities=probabilities, y_true=y_true, decisions=decisions)
            history = self._kept()
            for row in rows[rows[:, 2].any(axis=1)]:
                history.label(row)

    def freeze(self) -> DecisionRule:
        """Today's mixture as a pure layer."""
        with _LOCK:
            self._kept().solve_if_due()
            return self._kept().frozen(from_logits=self.from_logits)

    def get_state(self) -> np.ndarray:
        """Every row so far, as one float64 vector in a layout of its own, not OMMA's."""
        with _LOCK:
            history = self._kept()
            table, solved = history.table(), history.solved_labels
            header = [_VERSION, history.objective.num_labels, len(table), len(solved)]
            return np.concatenate([header, table.ravel(), solved.ravel()])

    def set_state(self, state: Any) -> None:
        """Continues from a state of `get_state`."""
        values = as_numeric_array("state", state).astype("float64")
        sound = (
            values.ndim == 1 and len(values) >= 4 and np.all(np.isfinite(values) & (values >= 0))
        )
        version, m, size, solved = map(int, values[:4]) if sound else (0, 0, 0, 0)
        own = m if self._history is None else self._history.objective.num_labels
        if (
            version != _VERSION
            or m != own
            or len(values) != 4 + m * (4 * size + solved)
            or solved > size
        ):
            raise ValueError(
                f"`state` does not fit. Received: {values}. Pass one from `get_state` of an "
                "OnlineFrankWolfe with as many labels."
            )
        with _LOCK:
            self.build((None, m))
            rows, labels = np.split(values[4:], [4 * m * size])
            self._kept().restore(rows.reshape(size, 4, m), labels.reshape(solved, m))

    def reset_state(self) -> None:
        """Forgets every row."""
        if self._history is not None:
            self.set_state([_VERSION, self._history.objective.num_labels, 0, 0])

    def _labelled(self) -> tuple[Objective, Counts]:
        objective = self._kept().objective
        _, labels, observed, decisions = self._kept().table().swapaxes(0, 1)
        return objective, count(labels, decisions, observed, full_matrix=objective.full_matrix)

    def _kept(self) -> _History:
        if self._history is None:
            raise ValueError("OnlineFrankWolfe has no state yet. Give it some probabilities first.")
        return self._history

    def _read(self, **given: Any) -> tuple[np.ndarray, Tensor | None]:
        request, places = requests.flatten(requests.from_arguments(given, self.task))
        shape = request["probabilities"].shape
        objective = self._objective(shape[1]) if self._history is None else self._history.objective
        options = self.from_logits, self.ignore_class
        batch, _ = requests.Reader(objective.task, objective.num_labels, *options).read(request)
        p, decisions = batch.p.numpy(), 0 if batch.decisions is None else batch.decisions
        self.build(shape)
        observed = float(batch.labels is not None) if batch.observed is None else batch.observed
        labels = p if batch.labels is None else observed * batch.labels + (1 - observed) * p
        rows = np.stack(np.broadcast_arrays(p, labels, observed, decisions), axis=1)
        return rows.astype("float64"), places

    def _advance(self, **given: Any) -> Tensor:
        with _LOCK:
            rows, places = self._read(**given)
            history, start = self._kept(), 0
            while start < len(rows):
                history.solve_if_due()
                end = start + _next_solve(len(history.solved_labels)) - len(history.rows)
                rows[start:end, 3] = history.rule(rows[start:end, 0])
                history.extend(rows[start:end].copy())
                start = end
        like = as_tensor("probabilities", given["probabilities"])
        decisions = tf.constant(rows[:, 3], tf.float32)
        return requests.unflatten(decisions, places, like, same_width=True)
