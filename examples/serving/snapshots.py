"""OMMA's state on disk. A reader sees the previous snapshot or the new one, never a part.

A snapshot is a .npy file, followed by the checksum of the export that it belongs to.
"""

import hashlib
import logging
import os
from pathlib import Path

import numpy as np


def identify(export):
    """The index holds a checksum of each weight."""
    parts = ("saved_model.pb", "variables/variables.index")
    return hashlib.sha256(b"".join(Path(export, part).read_bytes() for part in parts)).hexdigest()


def write(path, state, owner=""):
    path = Path(path)
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        np.save(file, state)
        file.write(owner.encode())
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read(path):
    return np.load(path) if Path(path).exists() else None


def resume(path, export):
    """The snapshot's state if it is this export's. Another's is moved aside, not lost."""
    path = Path(path)
    if not path.exists():
        return None
    with path.open("rb") as file:
        state, owner = np.load(file), file.read().decode()
    # A plain .npy file names no export, but cannot be of one that was written after it.
    written = path.stat().st_mtime_ns
    is_newer = written >= Path(export, "saved_model.pb").stat().st_mtime_ns
    if owner == identify(export) or (not owner and is_newer):
        return state
    aside = path.rename(path.with_name(f"{path.stem}.{written}{path.suffix}"))
    logging.warning(
        "%s belongs to another export, so this one starts from its own state. It is now %s. To "
        "resume from it all the same, load it with NumPy and save it under its old name.",
        path,
        aside.name,
    )
    return None
