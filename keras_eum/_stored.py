"""The names by which stored files find the package's classes.

Keras finds a class by its registered name once its module is imported. A pickle names the module.
"""

import importlib
import sys

_REGISTERING = (
    "_tables.model",
    "_tables.layers.bins",
    "_tables.layers.dropout",
    "layers._gap_check",
)
# Modules that held a public name, or a part of a pickled object, in releases 0.1.0 and 0.2.0.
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
    "layers._dropout": "_tables.layers.dropout",
    "layers._standardize": "_tables.layers.standardize",
}

for _name in _REGISTERING:
    importlib.import_module(f"keras_eum.{_name}")
for _old, _new in _MOVED.items():
    sys.modules[f"keras_eum.{_old}"] = importlib.import_module(f"keras_eum.{_new}")
