"""Train on the metric you are judged by, keep deciding for it online, and export it."""

import importlib as _importlib
from typing import Any as _Any

from keras_eum import callbacks, data, decisions, distribute, layers, losses, metrics, utilities
from keras_eum._export.saved_model import export_saved_model
from keras_eum._fit.fit import fit
from keras_eum._online.merging import merge_states
from keras_eum._statistics.report import report
from keras_eum._stored import register_old_names as _register_old_names
from keras_eum._tables import model as _table_model  # noqa: F401 (so that saved models load)
from keras_eum._training.model import EUMModel
from keras_eum.layers._chain import chain_tasks_with_decision_layers as _chain_tasks

__version__ = "0.3.0"
__all__ = [
    "EUMModel",
    "callbacks",
    "data",
    "decisions",
    "distribute",
    "export_saved_model",
    "fit",
    "layers",
    "losses",
    "merge_states",
    "metrics",
    "report",
    "utilities",
]

_register_old_names()
_chain_tasks()


def __getattr__(name: str) -> _Any:
    if name in ("baselines", "plots", "sklearn"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
