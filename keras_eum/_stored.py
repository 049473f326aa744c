"""Upgrades what earlier releases stored, as it is loaded. OMMA's state has its own versions."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

import keras

# The modules that pickles of 0.1.0 and 0.2.0 name. `.keras` files go by registered names.
_MOVED = {
    "_confusion": "_rows.confusion",
    "_figures": "_statistics.figures",
    "_models": "_training.model",
    "_report": "_statistics.report",
    "_workflow": "_fit",
    "_workflow.fit": "_fit.fit",
    "_workflow.networks": "_fit.networks",
    "layers._bins": "_tables.layers.bins",
    "layers._columns": "_tables.layers.columns",
    "layers._standardize": "_tables.layers.standardize",
}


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
    """Release 0.1.0 stored no `turns`. Release 0.2.0 had `views` and `on_logits` only if set."""
    config = dict(config)
    lacking = {"turns": None, "views": (), "on_logits": config.pop("on_logits", False)}
    return {**config, "stored": {**lacking, **config["stored"]}}


def calibration_weights(store: Any, plain_tails: Any) -> dict[str, Any]:
    """Release 0.1.0 had no `tails`."""
    return {"2": plain_tails, **{name: store[name] for name in store.keys()}}  # noqa: SIM118 (no dict)


def estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 trained one network, and promised nothing."""
    options = {"folds": 1, "confidence": None, "find_copies": True}
    fitted = {"_kinds": None, "_label_names": None} if "model_" in state else {}
    return {**options, **fitted, **state}
