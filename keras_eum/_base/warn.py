"""Warnings that point at the caller's line, however deep in the package they arise."""

import inspect
import traceback
import warnings


def warn(message: str) -> None:
    frames = traceback.walk_stack(inspect.currentframe())
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    outside = (i for i, name in enumerate(modules) if name.partition(".")[0] != "keras_eum")
    warnings.warn(message, stacklevel=1 + next(outside, 0))
