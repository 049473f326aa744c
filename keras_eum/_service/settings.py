"""What the command's options ask of a service."""

from dataclasses import dataclass
from pathlib import Path

from keras_eum._service.periods import Period

TOKEN_VARIABLE = "KERAS_EUM_TOKEN"
MEGABYTES = 16


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    period: Period | None = None
    settle_after: float | None = None
    prune_after: float | None = None
    store_inputs: bool = False
    take_over: bool = False
    roll_back: bool = False
    snapshot: Path | None = None
