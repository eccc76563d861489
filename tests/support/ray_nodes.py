"""A Ray of several nodes on this machine, each with a loopback address of its own, and the cluster's commands."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from support.servers import run_cli

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    # A node whose port is closed counts as dead after 5 s, and not 15. One that is only slow has as long as ever.
    "RAY_health_check_period_ms": "1000",
}
HEAD = "127.0.0.2:6379"


def cluster(*arguments, code=0):
    """The command's JSON, or if it is to fail and has none, its one line of error."""
    done = run_cli("cluster", *arguments, "--json")
    assert done.returncode == code, done.stderr
    if done.stdout:
        return json.loads(done.stdout)
    assert "Traceback" not in done.stderr, done.stderr
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]  # Ray may add warnings
    return line


def listener(port):
    """The process that listens on this port, once one does."""
    while True:
        for found in psutil.net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port and found.pid:
                return psutil.Process(found.pid)
        time.sleep(0.05)


class Node:
    """`private` is a folder, and another that this node alone sees in its place."""

    def __init__(self, *flags, private=None):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += ["--object-store-memory", str(80 * 2**20), "--min-worker-port", "0", "--max-worker-port", "0"]
        command += ["--dashboard-agent-listen-port", "0"]
        if private:
            mount = 'mount --bind "$2" "$1" && shift 2 && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", mount, "sh", *private, *command]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        self._process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert any("--block" in line for line in self._process.stdout), "the node did not start"

    def has(self, process):
        return self._process.pid in [parent.pid for parent in process.parents()]

    def kill(self):
        """All of its processes at once, as when a machine dies."""
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self._process, *self._process.children(recursive=True)]
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        end(process)
        self._process.wait()
        self._process.stdout.close()


class Nodes:
    def __init__(self):
        self.workers = []
        self._addresses = (("--node-ip-address", f"127.0.0.{last}") for last in range(2, 255))
        flags = "--head", "--num-cpus", "0", "--include-dashboard", "false"
        self._head = Node(*flags, *next(self._addresses))

    def add(self, *privates):
        for private in privates:  # one at a time, or they would choose the same names for their sockets
            self.workers.append(Node("--address", HEAD, "--num-cpus", "1", *next(self._addresses), private=private))

    def kill_node_of(self, process):
        (node,) = [node for node in self.workers if node.has(process)]
        self.workers.remove(node)
        node.kill()

    def close(self):
        for node in (*self.workers, self._head):
            node.kill()
