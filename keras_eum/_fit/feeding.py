"""Runs the user's part of a training pipeline where it can be ended with the training.

Left alone, `tf.data` reads on in its threads. One that is at work crashes the process when the
replicas' iterator is dropped, and hangs it when Python exits.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

from keras_eum._base.backend import tf
from keras_eum.data._epochs import untuned

# Nothing tells when the end of the rows has passed through all of `tf.data`'s buffers.
_SECONDS_TO_SETTLE = 0.1

# A generator function. Once the event is set, it need not finish what it is reading.
Feed = Callable[[threading.Event], Generator[Any, None, None]]


class Feeder:
    def __init__(self) -> None:
        self._has_ended, self._given_up = False, threading.Event()
        self._begun: list[tuple[Generator[Any, None, None], threading.Lock]] = []
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.end(gives_up=True)
        # `tf.data` buries a generator's error in one of its own.
        if self._errors and isinstance(error, tf.errors.OpError):
            raise self._errors[0] from self._errors[0].__cause__

    def dataset(self, feed: Feed, specs: Any) -> Any:
        def batches() -> Iterator[Any]:
            self._begun.append((own := feed(self._given_up), running := threading.Lock()))
            try:
                while True:
                    with running:
                        if self._has_ended or (batch := next(own, None)) is None:
                            return
                    yield batch
            except Exception as error:
                self._errors.append(error)
                raise
            finally:
                # Otherwise `end` closes it, and may hold the lock while it waits for this thread.
                if not self._has_ended:
                    with running:
                        own.close()

        return untuned(tf.data.Dataset.from_generator(batches, output_signature=specs))

    def through(self, dataset: Any) -> Any:
        fed = self.dataset(lambda _: (batch for batch in dataset), dataset.element_spec)
        return fed.with_options(dataset.options())

    def end(self, *, gives_up: bool) -> None:
        """Waits for what is being read, unless it `gives_up`."""
        self._has_ended = True
        if gives_up:
            self._given_up.set()
        for own, running in self._begun:
            with running:
                own.close()
        if self._begun:
            self._begun.clear()
            time.sleep(_SECONDS_TO_SETTLE)
