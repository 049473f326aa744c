"""Runs the service: its socket, and the thread that settles and prunes."""

import logging
import socket
import threading
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
import uvicorn

from keras_eum._service.app import application, is_loopback
from keras_eum._service.deciders import decider_for
from keras_eum._service.export import Export
from keras_eum._service.ledger import Ledger
from keras_eum._service.service import Service
from keras_eum._service.settings import TOKEN_VARIABLE, Settings

_log = logging.getLogger(__name__)
_LONGEST_REST = 60.0


def default_database(folder: Path) -> str:
    """Beside the export, since a new export replaces its folder."""
    path = folder.with_name(f"{folder.name}.sqlite")
    path.touch(0o600)
    return sa.URL.create("sqlite", database=str(path)).render_as_string()


def serve(
    folder: Path,
    database: str | None,
    address: tuple[str, int],
    settings: Settings,
    *,
    token: str,
    megabytes: float,
) -> None:
    # The port is taken first, so that no export takes over and then cannot listen.
    with _bound(*address, token=token) as listener:
        try:
            ledger = Ledger(database or default_database(folder))
            (decider := decider_for(Export(folder))).warm_up()
            service = Service(decider, ledger, settings)
        except sa.exc.SQLAlchemyError as error:
            raise ValueError(
                f"--database cannot be opened: {getattr(error, 'orig', error)}"
            ) from None
        stopping = threading.Event()
        threading.Thread(target=_keep_tidy, args=(service, stopping), daemon=True).start()
        app, (host, port, *_) = application(service, token, megabytes), listener.getsockname()
        # An access log would hold ids.
        config = uvicorn.Config(app, access_log=False, log_level="warning", lifespan="off")
        listener.listen()
        _log.info("Serving %s with %s, on %s port %d", folder, ledger, host, port)
        with closing(ledger):
            uvicorn.Server(config).run([listener])
            stopping.set()


def _bound(host: str, port: int, *, token: str) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        if not (token or is_loopback(str(address[0]))):
            raise ValueError(
                f"--host {host} can be reached from other machines, so it needs a token. Set "
                f"{TOKEN_VARIABLE} to a long random text."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise ValueError(f"--host {host} and --port {port} cannot be used: {error}") from None
    return listener


def _keep_tidy(service: Service, stopping: threading.Event) -> None:
    ages = [one for one in (service.settings.settle_after, service.settings.prune_after) if one]
    is_behind = True
    while ages and not stopping.wait(0.01 if is_behind else min(_LONGEST_REST, min(ages) / 4)):
        try:
            is_behind = service.tidy()
        except Exception as error:  # which must not end the thread
            is_behind = False
            _log.error("No rows were settled or pruned: %r", str(getattr(error, "orig", error)))
