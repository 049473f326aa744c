"""How an export begins a ledger, joins its replicas there, or takes over from another."""

import json
import logging
from pathlib import Path

import numpy as np

from keras_eum._service.deciders import Decider
from keras_eum._service.export import Export
from keras_eum._service.ledger import Ledger, Turn
from keras_eum._service.refusal import Refusal
from keras_eum._service.settings import Settings

_log = logging.getLogger(__name__)
_NO_CONFIG = json.dumps(None)


def model_of(export: Export) -> str:
    return export.checksum[:16]


def join(ledger: Ledger, decider: Decider, settings: Settings) -> None:
    export, period = decider.export, str(settings.period or "")
    with ledger.joining() as turn:
        model, known = model_of(export), turn.models()
        if not turn.model:
            turn.state = _first_state(decider, settings)
        elif settings.snapshot:
            _log.info("--snapshot is not read, since the database has a state of its own.")
        if turn.model not in ("", model):
            _check_may_follow(known[turn.model].name, model in known, settings)
            _take_over(turn, decider, known[turn.model].kind, known[turn.model].config)
        elif turn.model and turn.period != period and not settings.take_over:
            raise ValueError(
                f"The database has {_spelled(turn.period)}, and this replica {_spelled(period)}. "
                "Give all replicas the same, or pass --take-over to change it."
            )
        if turn.model and turn.period != period:
            turn.state = decider.with_other_periods(turn.state)
        if model not in known:
            name, config = export.folder.name, export.omma_config
            turn.add_model(model=model, name=name, kind=decider.kind, config=config)
        turn.model, turn.period = model, period


def read_snapshot(path: Path, export: Export) -> tuple[np.ndarray, bool]:
    """The state that an earlier release's server wrote, and whether for this export."""
    with path.open("rb") as file:
        state, owner = np.load(file), file.read().decode()
    # A plain .npy file names no export, but cannot be of one that was written after it.
    is_newer = path.stat().st_mtime_ns >= (export.folder / "saved_model.pb").stat().st_mtime_ns
    return state, owner == export.checksum if owner else is_newer


def _first_state(decider: Decider, settings: Settings) -> np.ndarray:
    path = settings.snapshot or decider.export.folder / "omma_state.npy"
    if not (settings.snapshot or path.exists()):
        if settings.take_over or settings.roll_back:
            raise ValueError(
                "The database is new, so there is nothing to take over. Pass the earlier export's "
                "--database, which by default is sqlite:///EARLIER_EXPORT.sqlite."
            )
        return decider.initial()
    state, is_own = read_snapshot(path, decider.export)
    if is_own or decider.kind != "OMMA":
        return decider.adopted(state)
    if not settings.take_over:
        raise ValueError(
            f"The snapshot {path} belongs to another export. Pass --take-over to go on from it, "
            "or move it away to start from this export's own state."
        )
    return decider.taken_over(state, _NO_CONFIG)


def _check_may_follow(name: str, has_served: bool, settings: Settings) -> None:
    """Two flags, so that an old replica that restarts with its own does not take over again."""
    if has_served and not settings.roll_back:
        raise ValueError(
            f"The export {name!r} has taken over the database from this one. Serve that, or pass "
            "--roll-back once to return to this one."
        )
    if not (has_served or settings.take_over):
        raise ValueError(
            f"The database belongs to another export, {name!r}. Pass --take-over if this one is to "
            "replace it, or another --database. Replicas need copies of the very same export."
        )


def _take_over(turn: Turn, decider: Decider, kind: str, config: str) -> None:
    if kind != decider.kind:
        _log.warning("This export decides in another way, so the report starts afresh.")
        turn.state, turn.uncounted = decider.initial(), turn.last
        return
    try:
        turn.state = decider.taken_over(turn.state, config)
    except (ValueError, Refusal) as error:
        raise ValueError(
            f"This export cannot go on from the database's state. Give it a --database of its "
            f"own, or mend this: {error}"
        ) from None


def _spelled(period: str) -> str:
    return f"a --period of {period}" if period else "no --period"
