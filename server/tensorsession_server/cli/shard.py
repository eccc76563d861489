"""`tensorsession shard`, which a shard's actor runs: `serve`, told by lines of JSON on standard input where it belongs.

The first line is its `Membership`. Each later one is the list of all the shards' addresses, or a step of a resize,
whose outcome it prints. It stops in good order when the input ends.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.serve import serve, settings_from

if TYPE_CHECKING:
    from tensorsession_server.cluster.member import Member

_STOP_SECONDS = 600


@click.command(hidden=True, params=serve.params)
def shard(**flags: Any) -> None:
    from tensorsession_server.app import run_server
    from tensorsession_server.cluster import layout
    from tensorsession_server.cluster.member import Member, Membership

    # Not sys.stdin, whose lock a thread would hold as the interpreter exits.
    lines = open(sys.stdin.fileno(), closefd=False)  # noqa: SIM115
    membership = Membership(**json.loads(lines.readline()))
    tls = membership.tls(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"])
    member = Member(membership, tls, flags["state_dir"])
    if flags["state_dir"]:
        flags["state_dir"] = str(layout.folder_of(flags["state_dir"], membership.shard))
    threading.Thread(target=_follow_input, args=(lines, member), daemon=True).start()
    run_server(settings_from(flags), member)


def _follow_input(lines: Iterable[str], member: Member) -> None:
    for news in map(json.loads, lines):
        if isinstance(news, list):
            member.directory.addresses = news
        else:
            member.perform(news["step"]).add_done_callback(functools.partial(_answer, news["number"]))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)  # its successor needs the port and the directory
    os._exit(1)


def _answer(number: int, outcome: Future[dict[str, Any]]) -> None:
    from tensorsession.errors import Error

    answer: dict[str, Any] = {"number": number}
    try:
        answer["report"] = outcome.result()
    except Error as error:
        answer["error"] = type(error).__name__, error.message
    except Exception as error:
        logging.getLogger(__name__).exception("a step of a resize failed")
        answer["error"] = "Internal", repr(error)
    with contextlib.suppress(OSError):  # the actor has died
        os.write(sys.stdout.fileno(), json.dumps(answer).encode() + b"\n")
