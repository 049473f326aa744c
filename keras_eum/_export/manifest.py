"""What an export says about its decision layer, for the service."""

import json
import warnings
from typing import Any, NamedTuple

import keras

from keras_eum._base.backend import tf
from keras_eum._export.model_inputs import allowed
from keras_eum._rows.tasks import Task, resolve_task
from keras_eum.layers._omma import OMMA
from keras_eum.layers._rule import context_names

_NAME, _VERSION = "keras_eum_manifest", 1


class Manifest(NamedTuple):
    task: Task
    num_labels: int
    top_k: int | None
    ignore_class: int | None
    omma: dict[str, Any] | None  # its config, if it can be rebuilt
    thresholds: list[float] | None  # of a fixed rule
    context: list[str]  # by the export's names
    period_inputs: list[str]  # those that only a budget reads
    classes: list[Any] | None  # an estimator's, by their numbers


def add(
    archive: Any, model: Any, layer: Any, period_inputs: list[str], *, can_rebuild: bool
) -> None:
    """As a variable, so that it is replaced with the weights, and is part of their checksum."""
    is_omma = isinstance(layer, OMMA)
    manifest = Manifest(
        resolve_task(layer.task, layer.num_labels),
        layer.num_labels,
        layer.top_k,
        layer.ignore_class if is_omma else None,
        _config(layer) if is_omma and can_rebuild else None,
        None if is_omma else _thresholds(layer),
        list(map(allowed, context_names(layer))),
        period_inputs,
        json.loads(getattr(model, "class_names", "null")),
    )
    text = json.dumps({"version": _VERSION, **manifest._asdict()})
    archive.add_variable_collection(_NAME, [tf.Variable(text, trainable=False)])


def read(loaded: Any) -> Manifest | None:
    """None without a decision layer, and for release 0.2.0 or earlier."""
    if not hasattr(loaded, _NAME):
        return None
    found = json.loads(getattr(loaded, _NAME)[0].numpy())
    if found.pop("version") > _VERSION:
        raise ValueError("A later release wrote this export. Upgrade keras-eum.")
    return Manifest(**found)


def _config(omma: OMMA) -> dict[str, Any] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(keras.saving.serialize_keras_object(omma.get_config())))
    except (TypeError, ValueError):  # as for a lambda
        return None


def _thresholds(rule: Any) -> list[float] | None:
    try:
        return rule.thresholds().tolist()
    except ValueError:  # it ranks, mixes rules, or needs a context
        return None
