"""The one error that the service's callers are told about."""

import reprlib
from http import HTTPStatus
from typing import Any


class Refusal(Exception):
    """Nothing has changed. The details go into the answer, beside the message."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, **details: Any) -> None:
        super().__init__(message)
        self.status, self.details = status, details


def shown(value: Any) -> str:
    """Short, and with control characters escaped."""
    return "null" if value is None else reprlib.repr(value)
