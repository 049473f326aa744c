"""Deciders that run this package's OMMA on what the export's network gives."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

import keras
import numpy as np

from keras_eum._base import arguments
from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import Graph, Tensor, on_host, tf
from keras_eum._export.model_inputs import allowed
from keras_eum._goal.gains import Line
from keras_eum._goal.objective import views_of
from keras_eum._online import handover, loading, monitoring
from keras_eum._online.policy import Walk
from keras_eum._online.requests import Request
from keras_eum._online.runner import Runner
from keras_eum._online.stores import Named, Passed
from keras_eum._online.tracing import Graphs, call_flat, kinds_of, specs_of
from keras_eum._service.deciders.base import Decided, Decider
from keras_eum._service.export import Arrays, Export
from keras_eum._service.inputs import blank
from keras_eum._service.labels import Labelling
from keras_eum._service.refusal import Refusal
from keras_eum._statistics.figures import Report
from keras_eum.layers._omma import OMMA, rule_from, runner_of
from keras_eum.layers._rule import break_even, context_names, thresholds_for
from keras_eum.layers._streaming import options_of

_DTYPES = {"probabilities": "float32", "decisions": "float32", "indices": "int32", "mask": "bool"}


def omma_from(config: str) -> OMMA | None:
    """None without a config, or if that names code which has not been imported."""
    if (options := json.loads(config)) is None:
        return None
    try:
        return OMMA(**keras.saving.deserialize_keras_object(options, safe_mode=True))
    except (TypeError, ValueError):
        return None


class _Counting(Decider):
    def __init__(self, export: Export, omma: OMMA) -> None:
        super().__init__(export)
        runner, self._omma, self._graphs = runner_of(omma), omma, Graphs()
        self._policy, self._reader = runner.policy, replace(runner.reader, from_logits=False)
        self._context = {allowed(name): name for name in context_names(omma)}
        layout = self._policy.layout
        self.labelling = Labelling(layout.task, layout.outputs, omma.ignore_class, export.classes)

    def taken_over(self, state: np.ndarray, config: str) -> np.ndarray:
        before = omma_from(config)
        if before is None:  # so its goal must have been this one
            options: dict[str, Any] = options_of(self._omma) | {"num_labels": None}
            before = OMMA(self._omma.utility, **options)
        before.set_state(state)
        successor = before.for_new_model(num_labels=self._omma.num_labels)
        return successor.for_new_goal(self._omma.utility, **options_of(self._omma)).get_state()

    def warm_up(self) -> None:
        specs = self.export.outputs(
            "score" if "score" in self.export.signatures else "serving_default"
        )
        for rows in (1, 2):
            scored = {name: blank(spec, rows) for name, spec in specs.items()}
            p = scored["probabilities"]
            p += 1 / p.shape[-1]
            if "indices" in scored:
                scored["indices"] += np.arange(p.shape[-1], dtype=scored["indices"].dtype)
            with suppress(Refusal):  # made-up rows need not suit every model
                record, _, state = self.decide(self.initial(), scored)
                negatives = [self.labelling.negative(p.shape[1:])] * rows
                y = self.labelling.as_array(
                    negatives, p.shape[1:], has_candidates="indices" in scored
                )
                self.feedback(state, record, y)

    def feedback(self, state: np.ndarray, record: Arrays, labels: np.ndarray) -> np.ndarray:
        request = self._answered(record) | {"y_true": labels}
        return self._run(Runner.feedback, state, request)["state"]

    def relabel(
        self, state: np.ndarray, record: Arrays, labels: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        request = self._answered(record) | {"y_true": labels, "y_before": before}
        return self._run(Runner.relabel, state, request)["state"]

    def report(self, state: np.ndarray) -> Report:
        with on_host():
            parts = self._policy.layout.unpack(tf.constant(state))
            return monitoring.report_of(self._policy, parts, arguments.CONFIDENCE, by_label=False)

    def _answered(self, record: Arrays) -> Arrays:
        """An earlier export's rows may lack a weight; but then they count for an earlier goal."""
        request = {k: record[k].astype(dtype) for k, dtype in _DTYPES.items() if k in record}
        request["receipt"] = record["receipt"][..., :1].astype("float64")
        for name, own in self._context.items():
            request[own] = record.get(name, 0 * request["receipt"]).astype("float64")
        return request

    def _run(self, call: Callable[..., Named], state: np.ndarray, rows: Arrays) -> Arrays:
        def runner(state: Tensor) -> Runner:
            return Runner(self._policy, self._reader, Passed(self._policy, state))

        def pure(state: Tensor, request: Request) -> Named:
            return call(runner(state), request)

        with on_host():
            vector, request = tf.constant(state), {k: tf.constant(v) for k, v in rows.items()}
        kinds = kinds_of(request)
        make = partial(Graph, pure, tf.TensorSpec(state.shape, tf.float64), specs_of(kinds))
        try:
            graph = self._graphs.get((call, kinds), make).traced()
            outputs = call_flat(graph, [vector, *tf.nest.flatten(request)])
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            try:
                runner(vector).check({k: v for k, v in request.items() if k != "y_before"})
            except ValueError as named:
                raise Refusal(str(named)) from None
            raise Refusal(reason_of(error), HTTPStatus.CONFLICT) from None
        return {name: one.numpy() for name, one in outputs.items()}


class Adapting(_Counting):
    kind = "OMMA"

    def __init__(self, export: Export, omma: OMMA) -> None:
        super().__init__(export, omma)
        self.can_set_period = self._policy.has_budget
        # What the layer takes: from the export's names to the request's.
        self._taken = {k: k for k in ("probabilities", "indices", "mask", "period")} | self._context
        self._initial = self.adopted(export.call("get_state", {})["state"])

    def initial(self) -> np.ndarray:
        return self._initial

    def adopted(self, state: np.ndarray) -> np.ndarray:
        return loading.loaded(self._policy, state)

    def with_other_periods(self, state: np.ndarray) -> np.ndarray:
        layout = self._policy.layout
        return layout.pack(handover.for_other_periods(layout.unpack(state), layout))

    def score(self, inputs: Arrays) -> Arrays:
        return self.export.call("score", inputs)

    def predict(self, state: np.ndarray, scored: Arrays) -> Arrays:
        return scored | self._run(Runner.peek, state, self._request(scored))

    def decide(self, state: np.ndarray, scored: Arrays) -> Decided:
        request = self._request(scored)
        found = self._run(_decide, state, request)
        record = {name: scored[name] for name in self._taken if name in scored}
        record |= {name: found[name] for name in ("decisions", "receipt")}
        return Decided(record, self._thresholds(found, request), found["state"])

    def _request(self, scored: Arrays) -> Arrays:
        return {own: scored[name] for name, own in self._taken.items() if name in scored}

    def _thresholds(self, found: Arrays, request: Arrays) -> list[Any] | None:
        if "slope" not in found:
            return None
        views, rows = views_of(self._omma.utility), len(request["probabilities"])
        line, shift = rule_from(Line(found["slope"], found["offset"]), found["line"], views)
        if views:
            context = {name: request[name].reshape(-1) for name in self._context.values()}
            return thresholds_for(context, views, line, shift).reshape(rows, -1).tolist()
        if "indices" in request:
            return np.append(break_even(line, shift), np.nan)[
                request["indices"].astype(int)
            ].tolist()
        return [break_even(line, shift).tolist()] * rows


class FixedRule(_Counting):
    """The export decides, and an OMMA only keeps the counts for the report."""

    kind = "rule"

    def __init__(self, export: Export) -> None:
        known = export.manifest
        assert known is not None
        options: dict[str, Any] = {"task": known.task, "num_labels": known.num_labels}
        goal = "f1" if known.task == "binary" else "f1_macro"
        # For a whole row, -1 is more likely meant as a class.
        ignored = -1 if export.outputs()["probabilities"].shape.rank > 2 else None
        omma = OMMA(goal, top_k=known.top_k, ignore_class=ignored, calibrate=False, **options)
        super().__init__(export, omma)
        self._thresholds, self._weights = known.thresholds, known.context

    def initial(self) -> np.ndarray:
        return self._policy.layout.initial()

    def decide(self, state: np.ndarray, scored: Arrays) -> Decided:
        record = {name: scored[name] for name in _DTYPES if name in scored}
        found = self._run(Runner.note, state, record)
        thresholds = [self._thresholds] * len(record["decisions"]) if self._thresholds else None
        record |= {"receipt": found["receipt"], **{name: scored[name] for name in self._weights}}
        return Decided(record, thresholds, found["state"])


def _decide(runner: Runner, request: Request) -> Named:
    """Also gives the rule that the first row finds, unless that ranks the labels."""
    outputs, state = runner.advance(request, xla=True, with_receipt=True), runner.state()
    with on_host():
        slope, offset = runner.policy.line(Walk.of(state))
    if offset is None or runner.policy.objective.budget:
        return outputs
    return outputs | {"slope": slope, "offset": offset, "line": state.line}
