"""Labels for rows of the ledger: new ones are counted, and other ones replace the last."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import orjson

from keras_eum._service import records, schema
from keras_eum._service.deciders import Decider
from keras_eum._service.labels import Labelling, Shape, widened
from keras_eum._service.ledger import Turn
from keras_eum._service.refusal import Refusal


class _Change(NamedTuple):
    row: Any
    record: records.Record
    label: Any
    before: Any  # None for a first label


def take(turn: Turn, decider: Decider, rows: list[Any], labels: list[Any] | None) -> dict[str, int]:
    """Without `labels`, the rows that have none are settled as negatives."""

    def is_counted(row: Any, record: records.Record) -> bool:
        has_no_steps = decider.labelling.task and 0 in _shape(record)  # as an empty text has
        return row.number > turn.uncounted and not has_no_steps

    stored = {one.decision: orjson.loads(one.label) for one in turn.labels(rows)}
    changes = {}
    for place, row in enumerate(rows):
        record, before = orjson.loads(row.record), stored.get(row.number)
        labelling = decider.labelling if is_counted(row, record) else Labelling()
        if labels is not None:
            label = labelling.read(row.id, labels[place], _shape(record))
        else:
            label = labelling.negative(_shape(record)) if before is None else before
        changes[row.number] = _Change(row, record, label, before)  # the last of an id stands
    changed = [one for one in changes.values() if one.label != one.before]
    alike = defaultdict(list)
    for one in changed:
        if is_counted(one.row, one.record):
            alike[one.before is None, one.row.model, _shape(one.record)].append(one)
    for (is_first, _, shape), group in sorted(alike.items(), key=lambda pair: pair[0][0]):
        turn.state = _counted(decider, turn.state, group, shape, is_first=is_first)
    if changed:
        turn.append(
            schema.labels,
            decision=[one.row.number for one in changed],
            label=[records.as_text(one.label) for one in changed],
            is_settled=[labels is None] * len(changed),
        )
    firsts = Counter(one.before is None for one in changed)
    return {"new": firsts[True], "corrected": firsts[False], "repeated": len(rows) - len(changed)}


def _shape(record: records.Record) -> Shape:
    return records.shape_of(record.get("probabilities"))


def _counted(
    decider: Decider, state: np.ndarray, group: list[_Change], shape: Shape, *, is_first: bool
) -> np.ndarray:
    labelling = decider.labelling
    if labelling.task is None:
        return decider.feedback(state, {}, np.zeros(len(group) * is_first))
    record = records.stacked([one.record for one in group])
    has_candidates = "indices" in record
    if labelling.task != "binary" and not has_candidates:
        for name in ("probabilities", "decisions"):
            record[name] = widened(record[name], labelling.num_labels)
    listed = [one.label for one in group] + [one.before for one in group if not is_first]
    both = labelling.as_array(listed, shape, has_candidates=has_candidates)
    labels, before, ignored = both[: len(group)], both[len(group) :], labelling.ignore_class
    if is_first:
        return decider.feedback(state, record, labels)
    if ignored is None or labelling.lists_tags(shape):
        return decider.relabel(state, record, labels, before)
    was_known = before != ignored
    # OMMA could not tell that such a step had stopped waiting before.
    is_begun = (
        was_known.any(axis=-1, keepdims=True) if labelling.task == "multilabel" else was_known
    )
    is_wrong = (is_begun & (was_known != (labels != ignored))).reshape(len(group), -1).any(axis=1)
    if is_wrong.any():
        raise Refusal(
            f"In `labels`, that of {group[is_wrong.argmax()].row.id!r} changes where {ignored} "
            "stands. A label can be replaced, but not taken back, and a step's tags come together."
        )
    if was_known.any():
        state = decider.relabel(state, record, np.where(was_known, labels, ignored), before)
    if not was_known.all():
        state = decider.feedback(state, record, np.where(was_known, ignored, labels))
    return state
