"""The service over HTTP: its routes, and who may call them with how much."""

import hmac
import ipaddress
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import orjson
import sqlalchemy as sa
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from keras_eum._service import metrics, records
from keras_eum._service.refusal import Refusal
from keras_eum._service.service import Service
from keras_eum._service.settings import MEGABYTES, TOKEN_VARIABLE

# What a restart, a lost connection, a full disk or a long wait for the lock raises.
OUTAGES = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)
_log = logging.getLogger(__name__)


def application(service: Service, token: str = "", megabytes: float = MEGABYTES) -> Starlette:
    def route(path: str, method: str, call: Callable[..., Any]) -> Route:
        def answer(request: Request, body: bytes | None) -> Response:
            found = call(*request.path_params.values()) if body is None else call(_parsed(body))
            return found if isinstance(found, Response) else _json(found)

        async def endpoint(request: Request) -> Response:
            if path != "/health":
                _check_caller(request, token)
            body = await _body(request, megabytes) if method == "POST" else None
            return await run_in_threadpool(answer, request, body)

        return Route(path, endpoint, methods=[method])

    def gauges() -> Response:
        text = metrics.exposition(service.report(), service.model)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    routes = [
        route("/predict", "POST", service.predict),
        route("/decide", "POST", service.decide),
        route("/feedback", "POST", service.feedback),
        route("/report", "GET", lambda: service.report().to_dict()),
        route("/decisions/{id:path}", "GET", service.audit),
        route("/metrics", "GET", gauges),
        route("/health", "GET", service.health),
    ]
    handlers: Any = dict.fromkeys((Refusal, HTTPException, ClientDisconnect, *OUTAGES), _refused)
    return Starlette(routes=routes, exception_handlers=handlers)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _check_caller(request: Request, token: str) -> None:
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
        if not (is_right and scheme.lower() == "bearer"):
            raise Refusal("Send the header `Authorization: Bearer TOKEN`.", HTTPStatus.UNAUTHORIZED)
    # A web page can reach loopback too, by a form or by a name of its own for this machine.
    elif "origin" in request.headers or not is_loopback(_host(request)):
        message = (
            f"Calls from a web page, or by another host name, need {TOKEN_VARIABLE} to be set."
        )
        raise Refusal(message, HTTPStatus.FORBIDDEN)


def _host(request: Request) -> str | None:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname
    except ValueError:
        return None


async def _body(request: Request, megabytes: float) -> bytes:
    most, parts, size = megabytes * 2**20, [], 0
    if int(request.headers.get("content-length", 0)) <= most:
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > most:
                break
        else:
            return b"".join(parts)
    message = f"The body is over {megabytes:g} MB. Send fewer rows, or raise --max-megabytes."
    raise Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _parsed(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refusal(f"The body is no JSON: {error}. Write a gap as null, not NaN.") from None


def _json(content: Any, status: int = HTTPStatus.OK, headers: Any = None) -> Response:
    return Response(records.encoded(content), status, headers, "application/json")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        error = Refusal("The body ended early.")
    elif not isinstance(error, Refusal):
        _log.error("The database failed: %r", str(getattr(error, "orig", error)))
        # A commit may have gone through, but the same call again changes nothing then.
        error = Refusal("The database failed. Send the call again.", HTTPStatus.SERVICE_UNAVAILABLE)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return _json({"error": str(error), **error.details}, error.status, headers)
