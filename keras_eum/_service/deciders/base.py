"""The calls of every decider, as they are for a model without a decision layer."""

from typing import Any, NamedTuple

import numpy as np

from keras_eum._service.export import Arrays, Export
from keras_eum._service.labels import Labelling
from keras_eum._statistics.figures import Report


class Decided(NamedTuple):
    record: Arrays  # what to answer, and what `feedback` will need
    thresholds: list[Any] | None  # for each row
    state: np.ndarray


class Decider:
    """Its state is the number of rows, and of those that await labels."""

    kind = "outputs"  # a state passes only between deciders of one kind
    can_set_period = False

    def __init__(self, export: Export) -> None:
        self.export, self.labelling = export, Labelling()
        outputs = export.outputs()
        self.answers = [name for name, spec in outputs.items() if spec.shape[:1] == [None]]
        if "decisions" in outputs:
            self.answers = [k for k in ("probabilities", "decisions", "indices") if k in outputs]

    def initial(self) -> np.ndarray:
        return np.zeros(2)

    def adopted(self, state: np.ndarray) -> np.ndarray:
        """A stored state of this very export, checked and upgraded."""
        raise ValueError("A snapshot holds OMMA's state, but this export has no OMMA.")

    def taken_over(self, state: np.ndarray, config: str) -> np.ndarray:
        """That of an earlier export, whose OMMA had this config."""
        return state

    def with_other_periods(self, state: np.ndarray) -> np.ndarray:
        return state

    def warm_up(self) -> None:
        """So that nothing is compiled while other replicas wait."""

    def score(self, inputs: Arrays) -> Arrays:
        """All that needs no state."""
        return self.export.call("serving_default", inputs)

    def predict(self, state: np.ndarray, scored: Arrays) -> Arrays:
        return scored

    def decide(self, state: np.ndarray, scored: Arrays) -> Decided:
        record = {name: scored[name] for name in self.answers}
        return Decided(record, None, state + len(next(iter(record.values()))))

    def feedback(self, state: np.ndarray, record: Arrays, labels: np.ndarray) -> np.ndarray:
        return state - [0, len(labels)]

    def relabel(
        self, state: np.ndarray, record: Arrays, labels: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        return state

    def report(self, state: np.ndarray) -> Report:
        return Report({"rows": state[0], "awaiting_labels": state[1]}, [])
