"""`OMMA`: decides row by row for a utility, from the counts so far."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_eum import _arguments, _backend, _keras_private, utilities
from keras_eum._backend import Tensor, tf
from keras_eum._confusion import Counts, add
from keras_eum._gains import Line
from keras_eum._objective import Objective, serialize
from keras_eum._online import requests, service
from keras_eum._online.engine import Engine
from keras_eum._online.policy import Policy
from keras_eum._online.state import Layout, State
from keras_eum._tasks import Task, check_task, column_count, resolve_task
from keras_eum._trade_offs import warn_if_gamed
from keras_eum.layers._recording import Call, is_recording, recorded
from keras_eum.layers._rule import DecisionRule, break_even, make_rule
from keras_eum.utilities._lookup import UtilityLike

_BUILDING = threading.RLock()
# In units of a bound's scale: 0.2 for a floor of 0.9, and 0.04 for a cap of 0.02.
_FAR_OFF = 2.0


@keras.saving.register_keras_serializable(package="keras_eum")
class OMMA(keras.layers.Layer):
    """Online metric maximization: calibrated probabilities in, 0/1 decisions out.

    Calling the layer applies today's rule and changes nothing. `decide`, `feedback` and
    `replay` move the state; they are thread-safe, and a call that fails changes nothing.

    For very many labels, pass each row's candidates: `indices=` beside their
    probabilities, or a dict with those two keys when calling the layer. Pad short rows
    with -1, to one fixed width: each width is compiled once.
    `y_true` then lists each row's true label numbers, padded the same way.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        task: `"multiclass"` or `"multilabel"`. Needed with several columns.
        top_k: Predict exactly this many labels for each row.
        from_logits: Whether every `probabilities` argument holds logits.
        ignore_class: A label value that means "not observed". Its entry stays pending.
        smoothing: The count that each label's tp, fp, fn and tn start from.
        stateful: Makes a call outside training act as `decide`.
        num_labels: The number of labels. Needed with candidates; otherwise the first
            probabilities set it.
        half_life: Forget: a row counts half after this many later rows.
        correction_rate: The step size of an offset on each label's logit, learned from
            labels as they arrive, so that a miscalibrated model recovers. Try 0.01.
    """

    def __init__(
        self,
        utility: UtilityLike,
        *,
        task: Task | None = None,
        top_k: int | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        smoothing: float = 0.3,
        stateful: bool = False,
        num_labels: int | None = None,
        half_life: float | None = None,
        correction_rate: float = 0.0,
        **kwargs: Any,
    ) -> None:
        _backend.require_tensorflow(type(self).__name__)
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.utility = utilities.get(utility)
        self.task = check_task(task)
        self.top_k = _arguments.optional_integer("top_k", top_k, least=1)
        self.from_logits = bool(from_logits)
        self.ignore_class = _arguments.optional_integer("ignore_class", ignore_class)
        self.smoothing = _arguments.number("smoothing", smoothing, above=0)
        self.stateful = bool(stateful)
        self.num_labels = _arguments.optional_integer("num_labels", num_labels, least=1)
        self.half_life = (
            None if half_life is None else _arguments.number("half_life", half_life, least=1)
        )
        self.correction_rate = _arguments.number(
            "correction_rate", correction_rate, least=0, most=1
        )
        self.supports_masking = True
        # XLA cannot hold the lock.
        self.supports_jit = not self.stateful
        self._service: service.Service | None = None
        if self.num_labels is not None:
            self.build((None, self.num_labels))

    def build(self, input_shape: Any) -> None:
        with _BUILDING:
            if self._service is not None:
                return
            if isinstance(input_shape, Mapping):
                raise _no_label_count()
            engine = self._engine(column_count("probabilities", input_shape))
            warn_if_gamed(engine.objective)
            initial = engine.layout.initial()
            self._state = self.add_weight(
                shape=initial.shape,
                initializer=lambda shape, dtype: tf.constant(initial),
                dtype="float64",
                trainable=False,
                autocast=False,
                name="state",
            )
            self.num_labels = engine.objective.num_labels
            self._service = service.Service(engine, self._state)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape["probabilities"] if isinstance(input_shape, Mapping) else input_shape

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        request, mask = self._request(**_named(inputs))
        served = self._served(request)
        if not self.stateful or training or is_recording():
            decisions = service.peek(served.engine, served.state(), request, mask)
            return recorded(Call(self, inputs, mask, decisions))
        if tf.executing_eagerly():
            return self._advance(request, mask)["decisions"]
        return self._advance(request, mask, xla=False)["decisions"]

    def decide(
        self, probabilities: Any, *, indices: Any = None, return_receipt: bool = False
    ) -> Any:
        """Decides row by row, and counts each row as pending, with its probabilities as labels.

        With `return_receipt`, returns `(decisions, receipt)`. A receipt's rows let late
        `feedback` remove exactly what is pending, when `half_life` or `correction_rate` is set.
        """
        request, mask = self._request(probabilities, indices=indices)
        outputs = self._advance(request, mask, with_receipt=bool(return_receipt))
        return (
            (outputs["decisions"], outputs["receipt"]) if return_receipt else outputs["decisions"]
        )

    def replay(self, probabilities: Any, y_true: Any, *, indices: Any = None) -> Tensor:
        """Decides row by row, and learns each label right after. Also the warm start."""
        return self._advance(*self._request(probabilities, y_true=y_true, indices=indices))[
            "decisions"
        ]

    def feedback(
        self,
        y_true: Any,
        *,
        probabilities: Any,
        decisions: Any,
        indices: Any = None,
        receipt: Any = None,
    ) -> None:
        """Adds rows to the labelled counts, and takes them off the pending ones.

        Send any rows in any order, each at most once. Without their `receipt`, the drift
        options take them for the rows most recently decided.
        """
        request, mask = self._request(
            probabilities, y_true=y_true, decisions=decisions, indices=indices, receipt=receipt
        )
        self._change("feedback", service.feeding_back(self._served(request).engine), request, mask)

    def freeze(self) -> DecisionRule:
        """Today's rule as a pure layer."""
        line, shift = self._line()
        task = self._served().engine.objective.task
        return make_rule([line], task, self.top_k, shift=shift, from_logits=self.from_logits)

    def thresholds(self) -> np.ndarray:
        """Today's probability above which each label gains. Under a budget, gains are ranked."""
        line, shift = self._line()
        if line.offset is None:
            raise ValueError(
                f"utility={self.utility.name!r} prices the full matrix, so a class has no "
                "threshold. Use `freeze()` to inspect today's decisions."
            )
        return break_even(line, shift)

    def running_utility(self) -> float:
        """The utility of the rows whose labels have arrived."""
        served = self._served()
        return float(served.engine.utility(served.state()))

    def get_state(self) -> np.ndarray:
        """All that the layer has learned, as one float64 vector."""
        return self._served().vector().numpy()

    def set_state(self, state: Any) -> None:
        """Continues from a state of `get_state` or `merge_states`, if it fits.

        Under a `Constrained` utility, the state must have been counted for the same bounds.
        """
        self._restore(state, warn=True)

    def reset_state(self) -> None:
        """Forgets every row."""
        if self._service is not None:
            self._service.set(self._service.engine.layout.initial())

    def save_own_variables(self, store: Any) -> None:
        if self._service is not None:
            store["0"] = self.get_state()

    def load_own_variables(self, store: Any) -> None:
        if "0" in store.keys():  # noqa: SIM118 (not a dict)
            self._restore(np.asarray(store["0"]), warn=False)

    def get_config(self) -> dict[str, Any]:
        base = {"name": self.name, "trainable": self.trainable}
        return {**base, "utility": serialize(self.utility), **self._options()}

    def _restore(self, state: Any, *, warn: bool) -> None:
        engine = self._engine(self.num_labels or Layout.of("state", state)[0].num_labels)
        vector = engine.layout.adopt("state", engine.layout.accept("state", state))
        if warn and not engine.layout.is_marked(vector):
            _warn_if_far_off(engine.objective, engine.layout.unpack(vector))
        self.build((None, engine.objective.num_labels))
        self._served().set(vector)

    def _options(self) -> dict[str, Any]:
        names = ["task", "top_k", "from_logits", "ignore_class", "smoothing", "stateful"]
        return {
            name: getattr(self, name)
            for name in [*names, "num_labels", "half_life", "correction_rate"]
        }

    def _objective(self, task: Task, num_labels: int) -> Objective:
        return Objective(self.utility, task, num_labels, self.top_k)

    def _engine(self, num_labels: int, from_logits: bool | None = None) -> Engine:
        objective = self._objective(resolve_task(self.task, num_labels), num_labels)
        decay = 1.0 if self.half_life is None else 0.5 ** (1 / self.half_life)
        return Engine(
            Policy(objective, self.smoothing, decay, self.correction_rate),
            from_logits=self.from_logits if from_logits is None else from_logits,
            ignore_class=self.ignore_class,
        )

    def _request(self, probabilities: Any, **others: Any) -> tuple[requests.Request, Tensor | None]:
        given = {"probabilities": probabilities, **others}
        return requests.from_arguments(given, self.task), _keras_private.mask_of(probabilities)

    def _served(self, request: requests.Request | None = None) -> service.Service:
        if self._service is None and request is not None:
            if "indices" in request:
                raise _no_label_count()
            # A bad first request must not fix the number of labels.
            shape = request["probabilities"].shape
            self._engine(column_count("probabilities", shape)).read(
                requests.flatten(request, _keras_private.mask_of(request["probabilities"]))[0]
            )
            self.build(shape)
        if self._service is None:
            raise ValueError(
                f"{type(self).__name__} has no state before it knows the number of labels. "
                "Pass `num_labels=`, or give it some probabilities first."
            )
        return self._service

    def _advance(
        self,
        request: requests.Request,
        mask: Tensor | None,
        *,
        xla: bool = True,
        with_receipt: bool = False,
    ) -> dict[str, Tensor]:
        operation = service.advancing(
            self._served(request).engine, xla=xla, with_receipt=with_receipt
        )
        return self._change(("advance", xla, with_receipt), operation, request, mask)

    def _change(
        self, key: Any, operation: service.Operation, request: requests.Request, mask: Tensor | None
    ) -> dict[str, Tensor]:
        replicas = _backend.replica_count()
        if replicas > 1:
            raise ValueError(
                f"OMMA decides rows in order, so its state cannot change on {replicas} replicas "
                "at once. Predict with stateful=False, then call `decide` on the gathered rows."
            )
        if tf.executing_eagerly():
            return self._served().run(key, operation, request, mask)
        return self._served().apply(operation, request, mask)

    def _labelled(self) -> tuple[Objective, Counts]:
        return self._served().engine.objective, self._served().state().labelled

    def _line(self) -> tuple[Line, np.ndarray | None]:
        state, policy = self._served().state(), self._served().engine.policy
        counts = policy.smoothed(add(state.labelled, state.pending))
        shift = state.offsets.numpy() if self.correction_rate else None
        return policy.objective.line(counts, state.multipliers), shift


def _named(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        return {"probabilities": inputs}
    if set(inputs) != {"probabilities", "indices"}:
        raise ValueError(
            "Candidates must be a dict with the keys 'probabilities' and 'indices'. "
            f"Received: keys {list(inputs)}."
        )
    return dict(inputs)


def _no_label_count() -> ValueError:
    return ValueError("Candidates do not show how many labels there are. Pass `num_labels=`.")


def _warn_if_far_off(objective: Objective, state: State) -> None:
    """A state of release 0.1.0 does not name its goal, so only its counts can give it away."""
    if not objective.limits or state.clock < 100:
        return
    if np.max(objective.violations(add(state.labelled, state.pending))) > _FAR_OFF:
        warnings.warn(
            "The rows in `state` break this layer's bounds by far, and the layer will make up for "
            "them first. If they were counted for another goal, call `reset_state`.",
            stacklevel=4,
        )
