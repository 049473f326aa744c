"""Time and memory of a piece of code."""

from __future__ import annotations

import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil


def seconds(rivals: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """The median time of each, after a warm-up. They take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + rounds):
        for name, function in rivals.items():
            started = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - started)
    return {name: float(np.median(own[1:])) for name, own in times.items()}


def memory() -> int:
    """Resident bytes, without pages of mapped files, which the system may drop."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def peak_memory(function: Callable[[], Any]) -> int:
    done, peak = threading.Event(), [memory()]

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        function()
    finally:
        done.set()
        watcher.join()
    return max(peak[0], memory())


def added_memory(function: Callable[[], Any]) -> int:
    """The peak above the start. It has glibc return freed arrays at once, so time nothing after."""
    libc, mmap_threshold = ctypes.CDLL("libc.so.6"), -3
    libc.mallopt(mmap_threshold, 2**14)
    gc.collect()
    libc.malloc_trim(0)
    before = memory()
    return max(peak_memory(function) - before, 2**20)
