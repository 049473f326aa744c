"""The command `keras-eum`."""

import argparse
import importlib
import logging
import os
import sys
from datetime import UTC, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from keras_eum._service.periods import Period, seconds_in
from keras_eum._service.refusal import Refusal
from keras_eum._service.settings import MEGABYTES, TOKEN_VARIABLE, Settings


def main(argv: list[str] | None = None) -> None:
    given = _parser().parse_args(argv)
    try:
        folder, settings = _folder(given.export), _settings(given)
        from keras_eum._service import server  # which needs the extra

        sys.path.append(os.getcwd())
        for module in given.modules:
            importlib.import_module(module)
        _log_to_stderr()
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        options = {"token": token, "megabytes": given.max_megabytes}
        server.serve(folder, given.database, (given.host, given.port), settings, **options)
    except ModuleNotFoundError as error:
        is_own = any(one.startswith(str(error.name)) for one in given.modules)
        remedy = "Check --import." if is_own else 'Install "keras-eum[serving]".'
        sys.exit(f"keras-eum: {error}. {remedy}")
    except (ValueError, OSError, Refusal) as error:
        sys.exit(f"keras-eum: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keras-eum")
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve",
        help="serve an export over HTTP",
        epilog=f"A TIME is such as 90s, 15m, 12h, 30d or 2w. If {TOKEN_VARIABLE} is set, every "
        "call but /health needs it as a bearer token.",
    )
    add = serve.add_argument
    add("export", type=Path, metavar="EXPORT", help="a folder that export_saved_model wrote")
    add(
        "--database",
        default=os.environ.get("KERAS_EUM_DATABASE"),
        metavar="URL",
        help="SQLAlchemy's, for SQLite or PostgreSQL; else KERAS_EUM_DATABASE, or EXPORT.sqlite",
    )
    add("--host", default="127.0.0.1", help="any but loopback needs a token")
    add("--port", type=int, default=3000)
    add("--period", metavar="TIME", help="of `flags_per_period`; else each row sends its own")
    add("--timezone", metavar="ZONE", help="in which a --period begins; UTC unless given")
    add("--settle-after", metavar="TIME", help="count a row that has no label then as a negative")
    add("--prune-after", metavar="TIME", help="delete rows of that age; the counts stay")
    add("--store-inputs", action="store_true", help="keep each row's features for the audit")
    add("--max-megabytes", type=float, default=MEGABYTES, metavar="MB", help="of a request")
    add("--take-over", action="store_true", help="replace the export that has the database")
    add("--roll-back", action="store_true", help="the same, for an export that had it before")
    add("--snapshot", type=Path, metavar="FILE", help="a state that a new database begins with")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="one that registers your own goal with Keras",
    )
    return parser


def _folder(export: Path) -> Path:
    if not (export / "saved_model.pb").is_file():
        raise ValueError(f"{export} holds no SavedModel. Write one with `export_saved_model`.")
    return Path(os.path.abspath(export))  # a link such as `current` keeps its name, and its ledger


def _settings(given: argparse.Namespace) -> Settings:
    spans = given.period, given.settle_after, given.prune_after
    period, settle_after, prune_after = (one and seconds_in(one) for one in spans)
    if given.timezone and not period:
        raise ValueError(f"--timezone {given.timezone} would have no effect. Pass --period too.")
    if settle_after and prune_after and prune_after < settle_after:
        raise ValueError(
            f"--prune-after {given.prune_after} would delete rows before --settle-after "
            f"{given.settle_after} counts them. Make it the longer one."
        )
    if not given.max_megabytes > 0:
        raise ValueError(f"--max-megabytes must be above 0. Received: {given.max_megabytes:g}.")
    return Settings(
        Period(period, _zone(given.timezone)) if period else None,
        settle_after,
        prune_after,
        store_inputs=given.store_inputs,
        take_over=given.take_over,
        roll_back=given.roll_back,
        snapshot=given.snapshot,
    )


def _zone(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise ValueError(f"--timezone {name} is unknown. Pass one such as Europe/Paris.") from None


def _log_to_stderr() -> None:
    log, handler = logging.getLogger("keras_eum"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
