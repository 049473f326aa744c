"""Train on the metric you are judged by, keep deciding for it online, and export it."""

import importlib as _importlib
from typing import Any as _Any

from keras_eum import _stored as _stored
from keras_eum import callbacks, data, decisions, distribute, layers, losses, metrics, utilities
from keras_eum._export.saved_model import export_saved_model
from keras_eum._fit.fit import fit
from keras_eum._online.merging import merge_states
from keras_eum._statistics.report import report
from keras_eum._training.model import EUMModel

__version__ = "0.2.0"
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


def __getattr__(name: str) -> _Any:
    if name in ("baselines", "plots", "sklearn"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
