"""`tensorsession shard`, which a shard's actor runs: `serve`, told by lines of JSON on standard input where it belongs.

The first line is its `Membership`, and each later one is the list of all the shards' addresses.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.serve import serve, settings_from

if TYPE_CHECKING:
    from tensorsession_server.cluster.member import Member

_ORPHAN_SECONDS = 60


@click.command(hidden=True, params=serve.params)
def shard(**flags: Any) -> None:
    from tensorsession_server.app import run_server
    from tensorsession_server.cluster import layout
    from tensorsession_server.cluster.member import Member, Membership

    # Not sys.stdin, whose lock a thread would hold as the interpreter exits.
    lines = open(sys.stdin.fileno(), closefd=False)  # noqa: SIM115
    membership = Membership(**json.loads(lines.readline()))
    member = Member(membership, membership.tls(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"]))
    if flags["state_dir"]:
        label = layout.Label(membership.cluster_id, membership.shard, membership.count)
        flags["state_dir"] = str(layout.own_folder(flags["state_dir"], label))
    threading.Thread(target=_follow_input, args=(lines, member), daemon=True).start()
    run_server(settings_from(flags), member)


def _follow_input(lines: Iterable[str], member: Member) -> None:
    for line in lines:
        member.directory.addresses = json.loads(line)
    os.kill(os.getpid(), signal.SIGTERM)  # the actor has died, and its successor needs the port and the directory
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
