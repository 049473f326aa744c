"""Calls that wait for the ledger share its next turn, and so its one write to the disk."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from keras_eum._service.export import Arrays
from keras_eum._service.inputs import MOST_ROWS
from keras_eum._service.refusal import Refusal


class Call(NamedTuple):
    ids: list[str]
    scored: Arrays
    inputs: list[Any]  # each row's, to be stored

    @property
    def form(self) -> list[tuple[int, ...]]:
        return [one.shape[1:] for one in self.scored.values()]


class Shared:
    """`run` takes calls of one form, and gives a result that serves them all."""

    def __init__(self, run: Callable[[list[Call]], Any]) -> None:
        self._run, self._changed, self._is_busy = run, threading.Condition(), False
        self._waiting: list[tuple[Call, Future]] = []

    def __call__(self, call: Call) -> Any:
        own: Future = Future()
        with self._changed:
            self._waiting.append((call, own))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: own.done() or not self._is_busy)
                if own.done():
                    return own.result()
                self._is_busy, batch = True, self._next_batch()
            try:
                self._finish(batch)
            finally:
                with self._changed:
                    self._is_busy = False
                    self._changed.notify_all()

    def _next_batch(self) -> list[tuple[Call, Future]]:
        form, rows, size = self._waiting[0][0].form, 0, 0
        for call, _ in self._waiting:
            if (rows := rows + len(call.ids)) > MOST_ROWS or call.form != form:
                break
            size += 1
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        return batch

    def _finish(self, batch: list[tuple[Call, Future]]) -> None:
        try:
            result = self._run([call for call, _ in batch])
        except Exception as error:
            is_of_one = isinstance(error, Refusal) and error.status < 500 and len(batch) > 1
            for waiting in batch:
                self._finish([waiting]) if is_of_one else waiting[1].set_exception(error)
        else:
            for _, future in batch:
                future.set_result(result)
