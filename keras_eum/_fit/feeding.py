"""Ends the generators that `tf.data` runs in threads of its own.

Left alone, they would read on after training, and one that runs as Python exits hangs the process.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

# It should return soon after the event is set.
Stoppable = Callable[[threading.Event], Generator[Any, None, None]]


@contextmanager
def ended_on_exit(generate: Stoppable) -> Iterator[Callable[[], Iterator[Any]]]:
    """Gives the function for `from_generator`, which calls it for each iterator."""
    stopped = threading.Event()
    begun: list[tuple[Generator[Any, None, None], threading.Lock]] = []

    def guarded() -> Iterator[Any]:
        begun.append((own := generate(stopped), running := threading.Lock()))
        try:
            while True:
                with running:
                    if stopped.is_set() or (batch := next(own, None)) is None:
                        return
                yield batch
        finally:
            # Otherwise the exit closes it, and may hold the lock while it waits for this thread.
            if not stopped.is_set():
                with running:
                    own.close()

    try:
        yield guarded
    finally:
        stopped.set()
        for own, running in begun:
            with running:
                own.close()
