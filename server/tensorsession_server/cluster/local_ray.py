"""The Ray that `cluster up` starts when it is given none: on loopback, with a token, and kept by one process."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tensorsession.errors import Unavailable

# Ray reads these as it is imported. Without the first, it would listen on every interface.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}

_OBJECT_STORE_BYTES = 80 * 1024**2  # near the least that Ray allows; tensors do not pass through it
_POLL_SECONDS = 0.05


class LocalRay(NamedTuple):
    address: str
    pid: int


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tensorsession")


def find() -> LocalRay | None:
    """The keeper locks its record for as long as it lives, so a stale one names no process."""
    with contextlib.suppress(FileNotFoundError), (_folder() / "ray.json").open() as record:
        while True:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (line := record.readline()).endswith("\n"):
                    return LocalRay(**json.loads(line))
                record.seek(0)
                time.sleep(_POLL_SECONDS)  # it is starting
    return None


def start() -> LocalRay:
    folder = _folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with (folder / "ray.json").open("a") as record, contextlib.suppress(BlockingIOError):  # another was first
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            record.truncate(0)
            with (folder / "ray.log").open("w") as log:
                subprocess.Popen(
                    [sys.executable, "-m", __name__, str(record.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    env=os.environ | ENVIRONMENT,
                    pass_fds=[record.fileno()],
                    start_new_session=True,
                )
    except OSError as error:
        raise Unavailable(f"cannot use {folder}: {error.strerror}; set XDG_STATE_HOME") from None
    found = find()
    if found is None:
        raise Unavailable(f"Ray did not start; {folder / 'ray.log'} says why")
    return found


def stop(running: LocalRay) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(running.pid, signal.SIGTERM)
    while find() == running:
        time.sleep(_POLL_SECONDS)


def _keep(record: int) -> None:
    os.set_inheritable(record, False)
    import ray

    options = {"num_cpus": 1, "object_store_memory": _OBJECT_STORE_BYTES}
    started = ray.init(address="local", include_dashboard=False, log_to_driver=False, **options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray stops its processes at exit
    os.write(record, json.dumps({"address": started.address_info["gcs_address"], "pid": os.getpid()}).encode() + b"\n")
    while True:
        signal.pause()


if __name__ == "__main__":
    _keep(int(sys.argv[1]))
