"""OMMA's state on disk. A reader sees the previous snapshot or the new one, never a part."""

import os
from pathlib import Path

import numpy as np


def write(path, state):
    path = Path(path)
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        np.save(file, state)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read(path):
    return np.load(path) if Path(path).exists() else None
