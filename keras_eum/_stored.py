"""Upgrades what earlier releases stored, as it is loaded."""

import importlib
import math
import sys
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

# The modules that pickles of 0.1.0 and 0.2.0 name. `.keras` files go by registered names.
_MOVED = {
    "_confusion": "_rows.confusion",
    "_figures": "_statistics.figures",
    "_models": "_training.model",
    "_report": "_statistics.report",
    "_workflow": "_fit",
    "_workflow.fit": "_fit.fit",
    "_workflow.networks": "layers._chain",
    "layers._bins": "_tables.layers.bins",
    "layers._columns": "_tables.layers.columns",
    "layers._standardize": "_tables.layers.standardize",
}
# What is left to upgrade in an OMMA state once its goal is known: all, or only a cap's savings.
OF_0_1, OF_0_2, OF_CAPS = 1, 2, 3
_MARK_UNIT, _MARKS = 2.0**-46, 2**14
_COUNTS = ("labelled", "pending", "earlier", "recent_labelled", "recent_pending")


def register_old_names() -> None:
    for old, new in _MOVED.items():
        own = vars(importlib.import_module(f"keras_eum.{new}"))
        _alias(old).update({name: own[name] for name in own if not name.startswith("__")})
    for module, name, successor in (
        ("_workflow.networks", "SeveralInputs", _alias("_workflow.networks")["Chain"]),
        ("layers._dropout", "QuickDropout", keras.layers.Dropout),
    ):
        _alias(module)[name] = keras.saving.get_custom_objects()[f"keras_eum>{name}"] = successor


def _alias(module: str) -> dict[str, Any]:
    name = f"keras_eum.{module}"
    return vars(sys.modules.setdefault(name, ModuleType(name)))


def rule_config(config: dict[str, Any]) -> dict[str, Any]:
    """Neither release had `stretched`, nor 0.1.0 `turns`. 0.2.0 had the others only if set."""
    config = dict(config)
    lacking = {
        "stretched": False,
        "turns": None,
        "views": (),
        "on_logits": config.pop("on_logits", False),
    }
    return {**config, "stored": {**lacking, **config["stored"]}}


def hashed_place(probabilities: Any) -> Any:
    """A mixture without `turns` picks a row's rule by this number, and so keeps its decisions."""
    prime, columns = 8191, np.arange(1, probabilities.shape[-1] + 1)
    digits = ops.cast(probabilities * 2.0**30, "int32") % prime
    salts = (columns**2 * 2654435761 % (prime - 1) + 1).astype("int32")
    return ops.cast(ops.sum(digits * salts % prime, axis=-1) % prime, "float32") / prime


class OldState(NamedTuple):
    """The start of an OMMA state of version 1 or 2.

    Version 1 goes on with the decay, the clock, the rows waiting, the labelled and the pending
    counts, any logit offsets, and the multipliers. Version 2 adds the decay of the recent counts,
    the clock at the last restart and new model, the counts before that restart, and recent ones.
    """

    version: int
    task: int
    columns: int
    matrix: int
    corrected: int
    limits: int

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def rates(self, values: np.ndarray) -> tuple[float, float]:
        """The half-life, which is taken to be whole, and the recent rows."""
        decay, recent = values[len(self)], self._split(values).get("recent_decay", [0])[0]
        forgets = 0 < decay < 1 - _MARK_UNIT * (_MARKS + 1)
        half_life = max(1, round(np.log(0.5) / np.log(decay))) if forgets else 0
        return half_life, round(1 / (1 - recent)) if 0.25 < recent < 1 else 0

    def mark(self, values: Any, decay: float) -> Any:
        """Release 0.2.0 took a checksum of the goal off the decay's last digits. Zero for none."""
        steps = math.floor(decay / _MARK_UNIT) - values[len(self)] / _MARK_UNIT
        mark = _ops(values).round(steps)
        is_mark = (abs(steps - mark) < 0.25) & (mark >= 1) & (mark <= _MARKS)
        return _ops(values).where(is_mark, mark, 0 * mark)

    def parts(self, values: Any, mark: Any) -> dict[str, Any]:
        """By today's names, and the offsets."""
        own, parts = _ops(values), self._split(values)
        shape = (1, self.columns, self.columns) if self.matrix else (4, self.columns)
        parts = {k: own.reshape(v, shape) if k in _COUNTS else v for k, v in parts.items()}
        parts |= {k: parts[k][0] for k in ("clock", "waiting", "started", "changed") if k in parts}
        parts["basis"] = parts["labelled"] + parts["pending"] + parts.get("earlier", 0)
        parts["announced"] = parts["waiting"] = own.round(parts["waiting"])
        # Which of those rows were flagged is not known once counts have faded.
        parts["awaiting"] = own.stack([parts["waiting"] * self._outputs] * 2)
        parts["upgrade_due"] = own.where(
            mark + self.version > 1, 0 * mark + OF_0_2, 0 * mark + OF_0_1
        )
        dropped = ("header", "recent_decay", *([] if self.corrected else ["offsets"]))
        return {name: part for name, part in parts.items() if name not in dropped}

    @property
    def _outputs(self) -> int:
        return self.columns if self.task else 1

    @property
    def _sizes(self) -> dict[str, int]:
        counts = self.columns * (self.columns if self.matrix else 4)
        sizes = {"header": len(self) + 1, "clock": 1, "waiting": 1, "labelled": counts}
        sizes |= {"pending": counts, "offsets": self._outputs * bool(self.corrected)}
        later = {"recent_decay": 1, "started": 1, "changed": 1} | dict.fromkeys(_COUNTS[2:], counts)
        return sizes | {"multipliers": self.limits} | (later if self.version == 2 else {})

    def _split(self, values: Any) -> dict[str, Any]:
        ends = np.cumsum(list(self._sizes.values())).tolist()
        return {
            k: values[end - n : end] for (k, n), end in zip(self._sizes.items(), ends, strict=True)
        }


def _ops(values: Any) -> Any:
    return np if isinstance(values, np.ndarray) else ops


def mark_of(goal: int) -> int:
    """The mark of release 0.2.0, for today's checksum."""
    return 1 + (goal - 1) % _MARKS


def steered_multipliers(objective: Any, counts: Any, multipliers: Any, due: Any) -> list[Any]:
    """Multipliers and pivots that give the same rule.

    Those of release 0.1.0 went with a quadratic penalty. In 0.2.0, what a floor on precision had
    beyond 10,000 priced false positives alone.
    """
    penalized = objective.next_multipliers(counts, multipliers, 1.0)
    multipliers = ops.where(due == OF_0_1, penalized, multipliers)
    views = [
        part.view if objective.views else objective.columns - 1 for part in objective.parts[1:]
    ]
    tp, fp = (ops.take(cell, views) for cell in counts.cells[:2])
    precision, beyond = tp / (tp + fp), objective.on_precision * ops.relu(multipliers - 1e4)
    new = multipliers - beyond * (1 - precision)
    return [new, objective.on_precision * ops.divide_no_nan(multipliers * precision, new)]


def calibration_weights(store: Any, plain_tails: Any) -> dict[str, Any]:
    """Release 0.1.0 had no `tails`."""
    return {"2": plain_tails, **{name: store[name] for name in store.keys()}}  # noqa: SIM118 (no dict)


def estimator_state(state: dict[str, Any], table_model: Any) -> dict[str, Any]:
    """Release 0.1.0 trained one network and promised nothing. Both had a plain `model_`."""
    state = {"folds": 1, "confidence": None, "find_copies": True, "blend": False, **state}
    if "model_" not in state or isinstance(state["model_"], table_model):
        return state
    state, names = {"_kinds": None, "_label_names": None, **state}, state.get("feature_names_in_")
    columns = None if names is None else list(names)
    return {**state, "model_": table_model.of(state["model_"].layers, columns, state["_kinds"])}
