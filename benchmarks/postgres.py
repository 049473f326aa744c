"""A PostgreSQL server of our own, on loopback, for a benchmark or a test that may crash it."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from pathlib import Path

import psycopg


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, programs: Path, folder: str) -> None:
        self._programs, self._folder, self._port = programs, folder, free_port()
        # It refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--auth=trust", "--username=tests", "--no-sync", "--encoding=UTF8")

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def crash(self) -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self, name: str) -> str:
        url = f"postgresql://tests@127.0.0.1:{self._port}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{url}/{name}"

    def _run(self, program: str, *arguments: str) -> None:
        command = [self._programs / program, "-D", "data", *arguments]
        options = {"cwd": self._folder, "user": self._user, "stdout": subprocess.DEVNULL}
        subprocess.run(command, check=True, **options)


def programs() -> Path | None:
    """Debian keeps them off the PATH."""
    found = shutil.which("pg_ctl") or max(glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
    return Path(found).parent if found else None


@contextmanager
def cluster() -> Iterator[Cluster]:
    if not (found := programs()):
        raise FileNotFoundError("PostgreSQL's `pg_ctl` is not installed.")
    with tempfile.TemporaryDirectory() as folder:
        running = Cluster(found, folder)
        running.start()
        try:
            yield running
        finally:
            running.crash()
