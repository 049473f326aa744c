"""The decider for an OMMA that cannot be rebuilt, and so runs in its export."""

import threading
from functools import reduce
from http import HTTPStatus
from typing import Any

import numpy as np

from keras_eum._online import handover, loading
from keras_eum._online.state import VERSION
from keras_eum._service.deciders.base import Decided, Decider
from keras_eum._service.export import Arrays, Export
from keras_eum._service.labels import Labelling
from keras_eum._service.refusal import Refusal
from keras_eum._statistics.figures import Report

_OLD = "an earlier release wrote this export. Export the model again, and pass --take-over."
_OWN_CODE = (
    "the goal is your own code, or the model reads its own decisions. Register the goal with "
    "`keras.saving.register_keras_serializable` before you export, and pass --import MODULE."
)


class BySignatures(Decider):
    kind = "OMMA"

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self.limit = _OWN_CODE if export.manifest else _OLD
        self._initial, self._lock = export.call("get_state", {})["state"], threading.Lock()
        self._is_external = "state" in export.inputs("decide")
        layout = self._layout = loading.read("state", self._initial)[0]
        ignored = export.manifest.ignore_class if export.manifest else None
        self.labelling = Labelling(layout.task, layout.outputs, ignored, export.classes)

    def initial(self) -> np.ndarray:
        return self._initial

    def adopted(self, state: np.ndarray) -> np.ndarray:
        if round(state[0]) > round(self._initial[0]):
            raise ValueError(f"This export cannot read the state, since {_OLD}")
        with self._lock:
            return self.export.call("set_state", {"state": state})["state"]

    def taken_over(self, state: np.ndarray, config: str) -> np.ndarray:
        if round((state := self.adopted(state))[0]) < VERSION:
            return state
        return self._layout.pack(handover.for_new_model(self._layout.unpack(state), self._layout))

    def score(self, inputs: Arrays) -> Arrays:
        return inputs

    def predict(self, state: np.ndarray, scored: Arrays) -> Arrays:
        if not self._is_external:
            return self._call("serving_default", state, scored)[0]
        # There, `serving_default` knows only the exported state.
        found = self._call("decide", state, scored)[0]
        return {name: found[name] for name in self.export.outputs()}

    def decide(self, state: np.ndarray, scored: Arrays) -> Decided:
        found, after = self._call("decide", state, scored)
        record = {name: found[name] for name in self.export.inputs("feedback") if name in found}
        if "receipt" not in record:  # which a later export needs
            leading = record["probabilities"].shape[: max(1, record["probabilities"].ndim - 1)]
            places = np.cumsum(np.broadcast_to(record.get("mask", True), leading))
            record["receipt"] = loading.read("state", state)[1].clock + places.reshape(*leading, 1)
        return Decided(record, None, after)

    def feedback(self, state: np.ndarray, record: Arrays, labels: np.ndarray) -> np.ndarray:
        # OMMA would take other ids with the same scores for a repeat.
        if round(state[0]) == VERSION:
            parts = self._layout.unpack(state)
            state = self._layout.pack(parts._replace(answered=0 * parts.answered))
        return self._call("feedback", state, record | {"labels": labels})[1]

    def relabel(
        self, state: np.ndarray, record: Arrays, labels: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        raise Refusal(f"`labels` cannot be corrected, since {self.limit}", HTTPStatus.CONFLICT)

    def report(self, state: np.ndarray) -> Report:
        if "report" not in self.export.signatures:
            parts = loading.read("state", state)[1]
            return super().report(np.array([parts.clock, parts.waiting]))
        nested: dict[str, Any] = {}
        for path, value in self._call("report", state, {})[0].items():
            *parents, name = path.split(".")
            reduce(lambda entry, key: entry.setdefault(key, {}), parents, nested)[name] = value
        return Report(nested, [])

    def _call(self, signature: str, state: np.ndarray, given: Arrays) -> tuple[Arrays, np.ndarray]:
        if self._is_external:
            found = self.export.call(signature, given | {"state": state})
            return found, found.pop("state", state)
        with self._lock:
            self.export.call("set_state", {"state": state})
            return self.export.call(signature, given), self.export.call("get_state", {})["state"]
