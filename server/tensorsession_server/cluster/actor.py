"""The Ray actor of one shard. It runs the server, ends when that does, and so is restarted by Ray.

The server in turn stops, with a last snapshot, when its input from the actor ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import ray
from ray.experimental import internal_kv

from tensorsession._protocol.address import EVERY_INTERFACE, Address
from tensorsession.errors import Error
from tensorsession_server.cluster import layout
from tensorsession_server.cluster.steps import Steps
from tensorsession_server.limits import default_max_memory

NAMESPACE = "tensorsession"

# Ray would run a worker, and so the server, at nice 15, from which a process cannot come back.
RUNTIME_ENV = {"env_vars": {"RAY_worker_niceness": "0"}}

_RECORD = "shards"
_SECONDS_BETWEEN_STARTS = 2
_REPORT_SECONDS = 2
# How long a drained shard stays stopped, if its node does not stop after all.
_DRAINED_SECONDS = 60
# A worker that ends kills its children and its process group, but neither their children nor another session.
_APART = ["/bin/sh", "-c", '"$@"; exit $?', "tensorsession"]


def actor_name(shard: int, first_count: int) -> str:
    return f"shard-{shard}-of-{first_count}"


def note_record(members: int, sizes: Sequence[int]) -> None:
    """Ray keeps how many shards run, and the cluster's sizes, for a shard that starts later."""
    internal_kv._internal_kv_put(_RECORD, json.dumps([members, sizes]), namespace=NAMESPACE)


def read_record() -> tuple[int, list[int]]:
    """0 and no sizes, if an earlier release started the cluster."""
    members, sizes = json.loads(internal_kv._internal_kv_get(_RECORD, namespace=NAMESPACE) or "[0, []]")
    return members, sizes


@dataclass(frozen=True)
class Plan:
    """What all shards of a cluster are started with. Each address is shard 0's, and the others' ports follow."""

    cluster_id: str
    # How many shards it began with.
    count: int
    listen: Address
    advertise: Address | None
    direct_listen: Address | None
    metrics_listen: Address | None
    state_dir: str | None
    tls_ca: str | None
    tls_server_name: str | None
    # The rest of the flags of `serve`, and the directory that their paths start from.
    flags: list[str]
    working_directory: str
    shards_per_node: int
    fence_seconds: float | None
    secret: str = field(repr=False)

    def membership(self, shard: int, members: int, sizes: Sequence[int]) -> dict[str, Any]:
        names = "cluster_id", "secret", "fence_seconds", "tls_ca", "tls_server_name"
        return {"shard": shard, "count": members, "sizes": sizes, **{name: getattr(self, name) for name in names}}

    def addresses(self) -> dict[str, Address | None]:
        return {"--listen": self.listen, "--direct-listen": self.direct_listen, "--metrics-listen": self.metrics_listen}


def _for_shard(address: Address, shard: int) -> Address:
    return address._replace(port=address.port and address.port + shard)


class ShardActor:
    def __init__(self, plan: Plan, shard: int) -> None:
        self._plan = plan
        self._shard = shard
        self._addresses = [""] * max(shard + 1, read_record()[0])
        self._steps: Steps | None = None
        self._process: subprocess.Popen[str] | None = None
        self._announced: dict[str, Any] = {}
        self._error = self._last_line = ""
        self._stopping = False
        self._lock = threading.RLock()
        context = ray.get_runtime_context()
        self._node, self._restarted = context.get_node_id(), context.was_current_actor_reconstructed
        threading.Thread(target=self._keep_serving, daemon=True).start()

    def plan(self) -> Plan:
        return self._plan

    def report(self) -> dict[str, Any]:
        address = "" if self._stopping else self._addresses[self._shard]
        state = "stopped" if self._stopping else "serving" if address else "failing" if self._error else "starting"
        if address and self._steps is not None:
            with contextlib.suppress(Error, TimeoutError):
                told = self._steps.ask({"step": "report"}, _REPORT_SECONDS)
                state = "resizing" if told["resizing"] else "leaving" if self._shard >= told["sizes"][-1] else state
        return {
            "state": state,
            "address": address or None,
            "status_page": self._announced.get("status_page"),
            "node": self._node,
            "pid": self._announced.get("pid") if address else None,
            "restarted": self._restarted,
            "known": len(self._addresses) if all(self._addresses) else 0,
            "error": None if address or self._stopping else self._error or None,
        }

    def address(self, newcomer: int | None = None) -> str:
        """A shard that has just started gives its number. It is asked in turn, as its own word could come late."""
        if newcomer is not None:
            self._ask(newcomer, None)
        return self._addresses[self._shard]

    def count_members(self, members: int) -> None:
        with self._lock:
            self._addresses = (self._addresses + [""] * members)[:members]
            self._tell(self._addresses)
        for other in [other for other, address in enumerate(self._addresses) if not address]:
            self._ask(other, None)

    def step(self, step: dict[str, Any]) -> dict[str, Any] | Error | None:
        """Of a resize. None if the server is not up yet."""
        try:
            return None if self._steps is None else self._steps.ask(step)
        except Error as error:
            return error

    def stop(self) -> bool:
        """Returns whether the server saved its state."""
        with self._lock:
            self._stopping, process = True, self._process
            if process is None or process.stdin is None:
                return True
            with contextlib.suppress(OSError):
                process.stdin.close()
        return process.wait() == 0 or not self._announced

    def drain(self) -> bool:
        """As `stop`, for a node that is about to stop, after which Ray starts the shard on another."""
        saved = self.stop()
        threading.Timer(_DRAINED_SECONDS, os._exit, [1]).start()
        return saved

    def leave(self) -> None:
        """It ends itself, so that it is gone even if its caller is."""
        self.stop()
        if self._plan.state_dir:
            layout.remove_folder(self._plan.state_dir, self._shard)
        ray.kill(ray.get_runtime_context().current_actor)

    def _keep_serving(self) -> None:
        """A start that fails is tried again: a port or the state directory may still be the last server's."""
        while not (self._stopping or self._announced):
            try:
                self._serve()
            except Exception as error:
                self._error = str(error)
            if not self._announced:
                time.sleep(_SECONDS_BETWEEN_STARTS)
        if not self._stopping:
            os._exit(1)

    def _serve(self) -> None:
        plan, pipe = self._plan, subprocess.PIPE
        directory = plan.working_directory if os.path.isdir(plan.working_directory) else None
        with self._lock:
            if self._stopping:
                return
            process = self._process = subprocess.Popen(
                [*_APART, *self._command()],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                text=True,
                errors="replace",
                cwd=directory,
                env=_undo_worker_settings(),
                start_new_session=True,
            )
            self._tell(plan.membership(self._shard, len(self._addresses), read_record()[1]))
            self._tell(self._addresses)
        assert process.stdout is not None
        logging = threading.Thread(target=self._pass_log_on, args=(process.stderr,), daemon=True)
        logging.start()
        if line := process.stdout.readline():
            self._announced = json.loads(line)
            self._note(self._shard, str(self._reachable_at(Address.parse(self._announced["listening"]))))
            for other in set(range(len(self._addresses))) - {self._shard}:
                self._ask(other, self._shard)
            self._steps = Steps(self._tell)
            self._steps.follow(process.stdout)
        process.wait()
        logging.join(1)
        self._error = self._last_line.strip().removeprefix("Error: ") or f"it ended with code {process.returncode}"

    def _command(self) -> list[str]:
        plan, shard = self._plan, self._shard
        own = ["--json", "--listen", str(_for_shard(plan.listen, shard))]
        own += ["--direct-listen", str(_for_shard(plan.direct_listen, shard))] if plan.direct_listen else []
        own += ["--metrics-listen", str(_for_shard(plan.metrics_listen, shard))] if plan.metrics_listen else []
        own += ["--state-dir", plan.state_dir] if plan.state_dir else []
        share = ["--max-memory", str(default_max_memory() // plan.shards_per_node)]  # unless a later flag says
        # Not `-m`, which would let a file in the working directory stand in for a module.
        program = "import sys; sys.path[:] = filter(None, sys.path); from tensorsession_server.cli import main; main()"
        return [sys.executable, "-c", program, "shard", *share, *plan.flags, *own]

    def _reachable_at(self, bound: Address) -> Address:
        if self._plan.advertise is not None:
            return _for_shard(self._plan.advertise, self._shard)
        return bound._replace(host=ray.util.get_node_ip_address()) if bound.host in EVERY_INTERFACE else bound

    def _pass_log_on(self, log: IO[str]) -> None:
        for self._last_line in log:
            print(self._last_line, end="", file=sys.stderr, flush=True)

    def _ask(self, other: int, newcomer: int | None) -> None:
        """One that is not there now will ask this one when it is."""

        def note(reply: Future[str]) -> None:
            if reply.exception() is None and reply.result():
                self._note(other, reply.result())

        with contextlib.suppress(ValueError):
            actor = ray.get_actor(actor_name(other, self._plan.count), NAMESPACE)
            actor.address.options(max_task_retries=-1).remote(newcomer).future().add_done_callback(note)

    def _note(self, shard: int, address: str) -> None:
        with self._lock:
            if shard < len(self._addresses):
                self._addresses[shard] = address
                self._tell(self._addresses)

    def _tell(self, news: object) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):  # it has ended
            if self._process is not None:
                print(json.dumps(news), file=self._process.stdin, flush=True)


def _undo_worker_settings() -> dict[str, str]:
    """Ray makes a worker the first that the kernel kills for memory, and gives it one thread for arithmetic.

    The server is to have what the node's Ray was started with. Returns its environment.
    """
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with contextlib.suppress(OSError):  # only Linux has these
        for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
            name, _, value = os.fsdecode(entry).partition("=")
            environment |= {name: value} if name == "OMP_NUM_THREADS" else {}
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{os.getppid()}/oom_score_adj").read_text())
    return environment
