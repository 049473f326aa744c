"""The service's calls, from a request's JSON to that of its answer."""

from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson

from keras_eum._service import feedback, inputs, joining, records, schema
from keras_eum._service.deciders import Decider
from keras_eum._service.export import Arrays
from keras_eum._service.ledger import Ledger, Reading, Turn
from keras_eum._service.refusal import Refusal, shown
from keras_eum._service.settings import Settings
from keras_eum._service.sharing import Call, Shared
from keras_eum._statistics.figures import Report

# Rows that one turn settles or prunes, so that no request waits long.
_BATCH = 500
Answer = dict[str, Any]


class Service:
    def __init__(self, decider: Decider, ledger: Ledger, settings: Settings) -> None:
        self._decider, self._ledger, self.settings = decider, ledger, settings
        export = decider.export
        self.model = joining.model_of(export)
        self._check_settings()
        specs = export.inputs()
        unsent = export.manifest.period_inputs if settings.period and export.manifest else []
        self._unsent = {name: specs[name] for name in unsent}
        self._specs = {name: spec for name, spec in specs.items() if name not in unsent}
        self._shared = Shared(self._decide_together)
        joining.join(ledger, self._decider, settings)

    def predict(self, body: Any) -> Answer:
        (given,) = inputs.fields(body, "inputs")
        if (scored := self._scored(given, None)) is None:
            return {name: [] for name in self._decider.export.outputs()}
        with self._ledger.reading() as reading:
            state = reading.state
        return records.as_lists(self._decider.predict(state, scored))

    def decide(self, body: Any) -> Answer:
        given_ids, given = inputs.fields(body, "ids", "inputs")
        ids = inputs.read_ids(given_ids)
        try:
            found = self._decided(ids, given)
        except Refusal:  # a retry may come after a take-over that changed the inputs
            with self._ledger.reading() as reading:
                found = _records(reading, ids)
            if not ids or found.keys() != set(ids):
                raise
        return {name: [found[one].get(name) for one in ids] for name in self._decider.answers}

    def feedback(self, body: Any) -> Answer:
        given_ids, labels = inputs.fields(body, "ids", "labels")
        ids = inputs.read_ids(given_ids)
        inputs.rows_of("labels", labels, len(ids))
        with self._ledger.turn() as turn:
            found = turn.decisions(ids)
            if unknown := [one for one in dict.fromkeys(ids) if one not in found]:
                raise Refusal(
                    f"{len(unknown):,} of the `ids` were never decided, or have been pruned: "
                    f"{shown(unknown)}. No label was taken; send the others again.",
                    HTTPStatus.NOT_FOUND,
                    unknown_ids=unknown,
                )
            return feedback.take(turn, self._decider, [found[one] for one in ids], labels)

    def report(self) -> Report:
        with self._ledger.reading() as reading:
            state = reading.state
        return self._decider.report(state)

    def audit(self, row_id: str) -> Answer:
        with self._ledger.reading() as reading:
            row = reading.decisions([row_id]).get(row_id) if inputs.is_id(row_id) else None
            if row is None:
                message = f"The id {shown(row_id)} was never decided, or has been pruned."
                raise Refusal(message, HTTPStatus.NOT_FOUND)
            labels, export = reading.labels([row]), reading.models()[row.model].name
        record, named = orjson.loads(row.record), self._decider.labelling.named
        record.pop("receipt", None)
        history = [
            {
                "at": _date(one.at),
                "label": named(orjson.loads(one.label)),
                "settled": one.is_settled,
            }
            for one in labels
        ]
        return {
            "id": row.id,
            "at": _date(row.at),
            "model": row.model,
            "export": export,
            "probabilities": record.pop("probabilities", None),
            "threshold": row.threshold and orjson.loads(row.threshold),
            "decision": record.pop("decisions", None),
            "label": history[-1]["label"] if history else None,
            "labels": history,
            "details": record,
            "inputs": row.inputs and orjson.loads(row.inputs),
        }

    def health(self) -> Answer:
        with self._ledger.reading():
            return {"status": "ready"}

    def tidy(self) -> bool:
        """Settles and prunes a batch of rows, and says whether more may be due."""
        settle_after, prune_after = self.settings.settle_after, self.settings.prune_after
        with self._ledger.turn() as turn:
            due = turn.oldest(turn.settled, settle_after, _BATCH) if settle_after else []
            if due:
                feedback.take(turn, self._decider, due, None)
                turn.settled = due[-1].number
            old = turn.oldest(0, prune_after, _BATCH) if prune_after else []
            if old := [row for row in old if not settle_after or row.number <= turn.settled]:
                turn.delete_up_to(old[-1].number)
        return _BATCH in (len(due), len(old))

    def _scored(self, given: Any, count: int | None) -> Arrays | None:
        """None for no rows."""
        arrays = inputs.read_inputs(given, self._specs, count)
        if not (count := len(next(iter(arrays.values())))):
            return None
        unsent = {name: inputs.blank(spec, count) for name, spec in self._unsent.items()}
        return self._decider.score(arrays | unsent)

    def _decided(self, ids: list[str], given: Any) -> dict[str, records.Record]:
        if (scored := self._scored(given, len(ids))) is None:
            return {}
        kept = records.by_row(given) if self.settings.store_inputs else []
        rows = {name: one for name, one in scored.items() if one.shape}
        return self._shared(Call(ids, rows, list(map(records.as_text, kept))))

    def _decide_together(self, calls: list[Call]) -> dict[str, records.Record]:
        ids = [one for call in calls for one in call.ids]
        with self._ledger.turn() as turn:
            found = _records(turn, ids)
            places: dict[str, int] = {}
            for place, one in enumerate(ids):
                if one not in found:
                    places.setdefault(one, place)
            return found | self._decide_new(turn, places, calls) if places else found

    def _decide_new(
        self, turn: Turn, places: dict[str, int], calls: list[Call]
    ) -> dict[str, records.Record]:
        chosen = np.fromiter(places.values(), int)
        scored = {
            name: np.concatenate([call.scored[name] for call in calls])[chosen]
            for name in calls[0].scored
        }
        if period := self.settings.period:
            scored["period"] = np.full(scored["period"].shape, period.number(turn.now))
        record, thresholds, turn.state = self._decider.decide(turn.state, scored)
        each = records.by_row(records.as_lists(record))
        kept = [one for call in calls for one in call.inputs]
        turn.append(
            schema.decisions,
            id=list(places),
            model=[self.model] * len(places),
            record=list(map(records.as_text, each)),
            threshold=thresholds and list(map(records.as_text, thresholds)),
            inputs=kept and [kept[place] for place in chosen],
        )
        return dict(zip(places, each, strict=True))

    def _check_settings(self) -> None:
        settings, labelling = self.settings, self._decider.labelling
        if settings.period and not self._decider.can_set_period:
            raise ValueError(
                "--period needs an OMMA with `flags_per_period`, and a goal that is built in or "
                "imported. Drop it."
            )
        if settings.settle_after and not (labelling.task and labelling.has_negatives):
            raise ValueError(
                "--settle-after needs a decision layer for two classes, or for tags: otherwise no "
                "label is the negative. Drop it."
            )


def _records(reading: Reading, ids: list[str]) -> dict[str, records.Record]:
    return {one: orjson.loads(row.record) for one, row in reading.decisions(ids).items()}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
