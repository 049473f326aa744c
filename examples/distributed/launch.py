"""Starts two workers of train.py on this machine, and both again if one is lost.

Arguments that it does not know go to train.py.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path


def free_addresses(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def run_once(command, count):
    """Whether all workers finished. The loss of one ends the others."""
    cluster = {"worker": free_addresses(count)}
    workers = []
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            workers.append(subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}))
            print(f"Worker {index} has process id {workers[-1].pid}", flush=True)
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.2)
        return not any(codes)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--script", default=Path(__file__).with_name("train.py"))
    arguments, rest = parser.parse_known_args()
    command = [sys.executable, arguments.script, *rest]
    attempts = (run_once(command, arguments.workers) for _ in range(1 + arguments.restarts))
    sys.exit(0 if any(attempts) else "The job kept losing workers; see their errors above.")
