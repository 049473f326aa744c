"""What `fit` keeps on disk while it runs, so that the same call can go on after a kill."""

import hashlib
import json
import os
import secrets
import time
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_eum._fit.judge import Judge
from keras_eum._fit.variables import assign, values_of

_SECONDS_APART = 300.0
_PREFIX = "keras_eum_"


class Backup:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if folder is not None and "://" in os.fspath(folder):
            raise ValueError(
                f"`backup_dir` must be a local folder. Received: backup_dir={folder!r}. Mount the "
                "storage, and pass that path."
            )
        self.folder = None if folder is None else Path(folder)

    @classmethod
    def of(cls, folder: Any, callbacks: list[Any]) -> tuple[Self, tuple[Any, ...]]:
        """And the other callbacks. Keras's own backup would mix up the networks, and the rows."""
        stock = [one for one in callbacks if isinstance(one, keras.callbacks.BackupAndRestore)]
        folder = stock[0].backup_dir if stock and folder is None else folder
        return cls(folder), tuple(one for one in callbacks if one not in stock)

    @property
    def seed(self) -> int | None:
        """That of the run that was killed. Another would hold out rows that it trained on."""
        return (self.read("run") or [{}])[0].get("seed")

    def claim(self, seed: int, outputs: np.ndarray, **parts: list[Any]) -> None:
        """Refuses another run's backup. `outputs` are the untrained network's."""
        if self.folder is None:
            return
        own = {"seed": seed, **{name: _digest(values) for name, values in parts.items()}}
        has_begun = any(self._path(name).exists() for name in ("training", "network_0"))
        if (stored := self.read("run")) is None or not has_begun:
            return self.write("run", own, [outputs])
        differing = [name for name in own if stored[0].get(name) != own[name]]
        before = stored[1][0]
        if before.shape != outputs.shape or not np.allclose(before, outputs, 1e-2, 1e-3):
            differing.append("untrained network's outputs")
        if differing:
            raise ValueError(
                f"`backup_dir` holds an unfinished run that differs in its {differing[0]}. "
                f"Received: backup_dir={str(self.folder)!r}. Repeat that call as it was, or delete "
                "the folder to start afresh."
            )

    def finished(self, number: int) -> tuple[list[np.ndarray], list[float]] | None:
        """A member's values and scores."""
        facts, values = self.read(f"network_{number}") or ({}, [])
        return (values, facts["scores"]) if facts else None

    def finish(self, number: int, values: list[np.ndarray], scores: list[float]) -> None:
        self.write(f"network_{number}", {"scores": scores}, values)

    def clear(self) -> None:
        for path in self.folder.glob(f"{_PREFIX}*.npz") if self.folder else ():
            path.unlink(missing_ok=True)

    def read(self, name: str) -> tuple[dict[str, Any], list[np.ndarray]] | None:
        if self.folder is None or not (path := self._path(name)).exists():
            return None
        with np.load(path) as stored:
            facts, dtypes = json.loads(str(stored["facts"]))
            # NumPy's files do not know bfloat16.
            return facts, [stored[f"arr_{i}"].view(dtype) for i, dtype in enumerate(dtypes)]

    def write(self, name: str, facts: dict[str, Any], arrays: list[np.ndarray]) -> None:
        """In one step, and under a name of its own, since several workers may write at once."""
        if self.folder is None:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self._path(f"partial_{secrets.token_hex(8)}")
        with partial.open("wb") as file:
            np.savez(file, *arrays, facts=json.dumps([facts, [one.dtype.name for one in arrays]]))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path(name))

    def _path(self, name: str) -> Path:
        return Path(self.folder or "", f"{_PREFIX}{name}.npz")


class Resuming(keras.callbacks.Callback):
    """Backs a member's training up before each epoch, and every five minutes within one.

    Keras cannot begin within an epoch. So after such a backup, the later epochs end that many
    steps later, and the last is cut short.
    """

    def __init__(
        self, backup: Backup, number: int, variables: list[Any], judge: Judge, steps: int
    ) -> None:
        super().__init__()
        self._backup, self._number, self._variables = backup, number, variables
        self._judge, self.steps = judge, steps
        facts, values = backup.read("training") or ({}, [])
        self._facts = facts if facts.get("network") == number else {}
        if self._facts:
            assign(variables, values[: len(variables)])
            self._kept = values[len(variables) :]
        self.epoch, self.step = self._facts.get("epoch", 0), self._facts.get("step", 0)
        self._saved_step = self.step

    def on_train_begin(self, logs: Any = None) -> None:
        if self._facts:
            self._judge.resume(self._facts["judge"], self._kept)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self._before = epoch, self.step
        self._save()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step = self._before + batch + 1
        ends_anyway = (self.epoch + 1, batch + 1) == (self.params["epochs"], self.params["steps"])
        # After a stop within an epoch, Keras leaves its iterator open and reading.
        if self.step >= self.steps and not ends_anyway:
            self.model.stop_training = True
        elif time.monotonic() - self._saved >= _SECONDS_APART and batch + 1 < self.params["steps"]:
            self._save()

    def _save(self) -> None:
        if self._backup.folder is not None and self.step > self._saved_step:
            self.model  # noqa: B018 (on JAX, this brings the variables up to date)
            judged, kept = self._judge.state()
            facts = {"network": self._number, "epoch": self.epoch, "step": self.step}
            values = values_of(self._variables) + kept
            self._backup.write("training", {**facts, "judge": judged}, values)
        self._saved, self._saved_step = time.monotonic(), self.step


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()
