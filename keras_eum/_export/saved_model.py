"""`export_saved_model` and its signatures."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from keras_eum._base import arguments
from keras_eum._base.backend import Tensor, after, on_host, require_tensorflow, setting, tf
from keras_eum._export import gap_checks, manifest, model_inputs, naming, replacing
from keras_eum._online import monitoring, repeats
from keras_eum._online.loading import loaded_in_graph
from keras_eum._online.requests import Reader
from keras_eum._online.runner import Runner
from keras_eum._online.stores import Named, Passed
from keras_eum._rows.outputs import as_probabilities
from keras_eum._rows.tasks import resolve_task
from keras_eum.layers._omma import OMMA, runner_of
from keras_eum.layers._recording import Recording, recording
from keras_eum.layers._rule import context_names

# What `decide` may return, and `feedback` then takes.
_ECHOED = ("probabilities", "decisions", "indices", "receipt", "period", "mask")


def export_saved_model(
    model: keras.layers.Layer,
    path: str | os.PathLike[str],
    *,
    state: str = "internal",
    jit_compile: bool = False,
    input_signature: Any = None,
    check_features: bool = True,
    receipts: bool = False,
) -> None:
    """Writes a SavedModel that needs only TensorFlow, and whose OMMA layer keeps adapting.

    `serving_default` changes nothing. If the model ends in `OMMA` or a `DecisionRule`, it returns
    `probabilities` and `decisions`, and otherwise `probabilities`, `logits` or `outputs`, whichever
    is true. With OMMA there are also `decide`, `feedback`, `report`, `score`, `get_state`,
    `set_state` and `reset`; see `docs/exports.md`.

    >>> import tensorflow as tf
    >>> eum.export_saved_model(eum.layers.OMMA("f1", num_labels=1), "decider")
    >>> served = tf.saved_model.load("decider")
    >>> served.signatures["decide"](probabilities=[[0.9], [0.1]])["decisions"].numpy().tolist()
    [[1.0], [0.0]]

    Args:
        model: A Keras model, or a decision layer alone. A KerasHub task is exported with its
            preprocessor. If that is a tokenizer, `import tensorflow_text` before you load it.
        path: The folder to write. An export in it is replaced in one step, and other files stay.
        state: `"internal"` keeps OMMA's state in the SavedModel. With `"external"` nothing
            in it changes: `decide` and `feedback` take `state`, and return the next one.
        jit_compile: Runs `decide` with XLA, which the server must then support.
        input_signature: A `tf.TensorSpec` for each input, in their structure, for a
            subclassed model.
        check_features: Refuses NaN in an input, unless the model is seen to fill it in.
        receipts: `decide` returns a receipt for each row, and `feedback` needs it, so that any
            repeat is left out. `half_life`, `correction_rate` and `recent_rows` turn it on too.
    """
    require_tensorflow("export_saved_model")
    arguments.one_of("state", state, ("internal", "external"))
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: model={model!r}.")
    export = _Export(model, model_inputs.input_specs(model, input_signature), check_features)
    signatures = {"serving_default": export.serving_default}
    if isinstance(export.layer, OMMA):
        signatures |= _Adapting(
            export, external=state == "external", xla=jit_compile, receipts=receipts
        ).signatures()
    archive = keras.export.ExportArchive()
    for part in export.stages:
        archive.track(part)
    for name, function in signatures.items():
        archive.add_endpoint(name, function)
    if export.layer is not None:
        can_rebuild = not export.decisions_are_read
        manifest.add(archive, model, export.layer, export.period_inputs, can_rebuild=can_rebuild)
    replacing.write_whole(os.fspath(path), partial(archive.write_out, verbose=False))


def _signature(function: Callable[[Named], Named], specs: Named) -> Any:
    """A traced function of named tensors."""

    def positional(*values: Tensor) -> Named:
        # A loaded signature checks dtypes, but lets any shape through.
        checked = (
            tf.ensure_shape(v, specs[k].shape, f"shape_of_{k}")
            for k, v in zip(specs, values, strict=True)
        )
        return function(dict(zip(specs, checked, strict=True)))

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
    traced = tf.function(positional, input_signature=named, autograph=False)
    traced.get_concrete_function()
    return traced


def _for_each(outputs: Named, leading: Tensor) -> Named:
    """TF Serving's row format refuses an output without rows, but only after the call has run."""
    return {
        name: tf.broadcast_to(one, tf.concat([leading, tf.shape(one)], axis=0))
        for name, one in outputs.items()
    }


def _on_request(function: Callable[[Named], Named]) -> Any:
    """Its REST API also refuses a signature without inputs."""
    spec = {"request": tf.TensorSpec(None, tf.int32)}
    return _signature(lambda given: _for_each(function({}), tf.shape(given["request"])), spec)


def _sources(tensors: list[Tensor], inputs: Named) -> set[str]:
    ops = gap_checks.reached([one.op for one in tensors], lambda op: [t.op for t in op.inputs])
    return {name for name, one in inputs.items() if one.op in ops}


class _Export:
    """The model's forward pass, split at its decision layer."""

    def __init__(self, model: Any, specs: Any, check_features: bool) -> None:
        self.stages = model_inputs.stages(model)
        self._structure, self._check_features = specs, check_features
        self.specs = {spec.name: spec for spec in tf.nest.flatten(specs)}
        self.layer: Any = None
        self.decisions_are_read = False  # by another part of the model
        self.period_inputs: list[str] = []
        self.serving_default = _signature(lambda given: self.forward(given)[0], self.specs)

    def forward(self, inputs: Named, *, deciding: bool = True) -> tuple[Named, Named]:
        """The outputs, and the decision layer's inputs.

        None is ready before all are, so that no part can fail once rows are counted.
        """
        features = {name: inputs[name] for name in self.specs}
        results = self._outputs(features, deciding or self.decisions_are_read)
        checks = gap_checks.checks(features) if self._check_features else []
        return after([*checks, *tf.nest.flatten(results)], results)

    def _outputs(self, inputs: Named, deciding: bool) -> tuple[Named, Named]:
        outputs = tf.nest.map_structure(lambda spec: inputs[spec.name], self._structure)
        with setting(recording, Recording([], deciding)) as (calls, _):
            for stage in self.stages:
                outputs = stage(outputs, training=False)
        flat = tf.nest.flatten(outputs)
        # Keras also calls a layer on placeholders while it builds a model.
        calls = [call for call in calls if getattr(call.decisions, "graph", None) is flat[0].graph]
        if isinstance(outputs, dict) and len(outputs) == len(flat):
            named = dict(outputs)
        else:
            named = {f"output_{i}": one for i, one in enumerate(flat)}
        if not calls:
            several = len(flat) > 1 or isinstance(outputs, dict)
            return named if several else {naming.name_of(flat[0]): flat[0]}, {}
        if len(calls) > 1 or not any(one is calls[0].decisions for one in flat):
            raise ValueError(
                "`model` must have one decision layer, whose decisions are an output. Received: "
                f"{[call.layer.name for call in calls]}. Export each decision head by itself."
            )
        (call,) = calls
        layer = self.layer = call.layer
        given = (
            dict(call.inputs) if isinstance(call.inputs, dict) else {"probabilities": call.inputs}
        )
        task, raw = resolve_task(layer.task, layer.num_labels), given["probabilities"]
        self.decisions_are_read |= bool(call.decisions.consumers())
        others = {k: v for k, v in named.items() if v is not call.decisions and v is not raw}
        given |= {} if call.mask is None else {"mask": call.mask}
        echoed = {model_inputs.allowed(name): one for name, one in given.items()}
        if taken := others.keys() & {*_ECHOED, *echoed, "state"}:
            raise ValueError(
                f"`model` has outputs named {sorted(taken)}, as the export's own are. Rename them."
            )
        if "period" in given:
            rest = [*others.values(), *(one for name, one in given.items() if name != "period")]
            self.period_inputs = sorted(
                _sources([given["period"]], inputs) - _sources(rest, inputs)
            )
        p = as_probabilities(raw, task, from_logits=layer.from_logits)
        return {**others, **echoed, "probabilities": p, "decisions": call.decisions}, given


class _Adapting:
    """The signatures that read and change OMMA's state."""

    def __init__(self, export: _Export, *, external: bool, xla: bool, receipts: bool) -> None:
        self._export, self._external, self._xla = export, external, xla
        self._runner, self._exported = runner_of(export.layer), export.layer.get_state()
        self._layout = self._runner.store.layout
        # One trace of the network serves `decide` and `score`.
        self._forward = tf.function(partial(export.forward, deciding=False), autograph=False)
        policy, awaits_earlier = self._runner.policy, self._runner.state().forgotten > 0
        self._receipts = receipts or bool(
            awaits_earlier or {*policy.options} - {"flags_per_period"}
        )
        # From the export's names to the request's.
        self._echoed = {
            model_inputs.allowed(one): one for one in (*_ECHOED, *context_names(export.layer))
        }

    def signatures(self) -> dict[str, Any]:
        state = {"state": tf.TensorSpec(self._exported.shape, tf.float64)}
        carried = state if self._external else {}
        if carried.keys() & self._export.specs.keys():
            raise ValueError(
                "`model` has an input named 'state', which state='external' needs. Rename it."
            )
        decide = _signature(self._decide, self._export.specs | carried)
        returned = decide.get_concrete_function().structured_outputs
        echoed = {
            name: tf.TensorSpec.from_tensor(returned[name])
            for name in self._echoed
            if name in returned
        }
        if "receipt" in echoed:  # which earlier releases wrote with more columns
            echoed["receipt"] = tf.TensorSpec([*echoed["receipt"].shape[:-1], None], tf.float64)
        any_state = {"state": tf.TensorSpec([None], tf.float64)}
        labelled = {"labels": self._labels_spec(echoed), **echoed, **carried}
        return {
            "decide": decide,
            "score": _signature(self._score, self._export.specs),
            "feedback": _signature(self._feedback, labelled),
            "report": _signature(self._report, state) if carried else _on_request(self._report),
            "get_state": _on_request(lambda _: {"state": self._runner.store.vector()}),
            "set_state": _signature(lambda given: self._set_state(given["state"]), any_state),
            "reset": _on_request(lambda _: self._overwrite(tf.constant(self._exported))),
        }

    def _labels_spec(self, echoed: Named) -> Any:
        shape = echoed["probabilities"].shape
        if self._layout.task == "multiclass":
            shape = shape[:-1]
        elif "indices" in echoed:
            shape = shape[:-1].concatenate([None])
        return tf.TensorSpec(shape, tf.float32)

    def _score(self, inputs: Named) -> Named:
        outputs, request = self._forward(inputs)
        with on_host():  # since `outputs` has the probabilities clipped
            valid = self._runner.check(request)
        return after([valid], {name: one for name, one in outputs.items() if name != "decisions"})

    def _decide(self, inputs: Named) -> Named:
        outputs, request = self._forward({name: inputs[name] for name in self._export.specs})
        runner = self._runner_for(inputs, self._runner.reader)
        return outputs | runner.run(
            Runner.advance, request, xla=self._xla, with_receipt=self._receipts
        )

    def _feedback(self, inputs: Named) -> Named:
        request = {own: inputs[name] for name, own in self._echoed.items() if name in inputs}
        # Signatures exchange probabilities, even where the layer takes logits.
        runner = self._runner_for(inputs, replace(self._runner.reader, from_logits=False))
        request["y_true"] = inputs["labels"]
        outputs = runner.run(Runner.feedback, request, with_utility=True)
        # Only the columnar format can carry a state beside rows.
        return outputs if self._external else _for_each(outputs, tf.shape(inputs["labels"])[:1])

    def _runner_for(self, inputs: Named, reader: Reader) -> Runner:
        policy, store = self._runner.policy, self._runner.store
        return Runner(policy, reader, Passed(policy, inputs["state"]) if self._external else store)

    def _set_state(self, stored: Tensor) -> Named:
        vector = loaded_in_graph(self._runner.policy, stored)
        if not self._receipts:
            vector = after([repeats.check_needs_no_receipts(self._layout.unpack(vector))], vector)
        return self._overwrite(vector)

    def _overwrite(self, vector: Tensor) -> Named:
        return {"state": vector if self._external else self._runner.store.overwrite(vector)}

    def _report(self, inputs: Named) -> Named:
        runner = self._runner_for(inputs, self._runner.reader)
        with on_host():
            found = monitoring.figures(runner.policy, runner.state(), arguments.CONFIDENCE)
        return {".".join(path): one for path, one in keras.tree.flatten_with_path(found)}
