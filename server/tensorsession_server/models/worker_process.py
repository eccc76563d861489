"""A worker, as the server sees it: starting it, calling it, and noticing that it has crashed or hangs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic
from typing import Any

from tensorsession_server.models.blocks import Block
from tensorsession_server.models.channel import Channel
from tensorsession_server.models.settings import CPU_PROVIDER, ModelSettings, worker_command, worker_environment
from tensorsession_server.models.worker import memory, wire

log = logging.getLogger(__name__)

# A cancelled call that has not ended after this long, plus the time that loading the model takes, is stuck in a kernel.
_STOP_SECONDS = 2
# A worker that has calls, and uses no processor for so many seconds, hangs.
_STILL_SECONDS = 10
_LOG_BYTES = 1024**2


class WorkerEnded(Exception):
    """`alone`: no other call was under way. `blameless`: this call cannot have been the cause."""

    def __init__(self, cause: str, *, alone: bool, blameless: bool) -> None:
        self.cause = cause
        self.alone = alone
        self.blameless = blameless


class Worker:
    """`ended` is called if it ends unasked."""

    def __init__(self, settings: ModelSettings, descriptors: Iterable[int], ended: Callable[[Worker], None]) -> None:
        self.alive = True
        self.runs = 0
        self.cause = ""
        self._ended: Callable[[Worker], None] | None = ended
        self._loop = asyncio.get_running_loop()
        self._stop_seconds = _STOP_SECONDS - monotonic()
        self._stuck: Channel | None = None
        self._asked: set[Channel] = set()
        self._watching = settings.model_provider != CPU_PROVIDER  # a device may work while no processor does
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            self._log = undo.enter_context(open(memory.new_file(), "wb"))  # a container may have no /tmp
            ours, inherited = [], []
            for _ in range(1 + settings.calls_at_once):
                one, other = socket.socketpair()
                ours.append(undo.enter_context(one))
                inherited.append(theirs.enter_context(other).fileno())
            # Not the loop's own subprocesses: uvloop forks, which is unsafe beside gRPC's threads.
            self._process = subprocess.Popen(
                worker_command(*map(str, inherited)),
                env=worker_environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[*inherited, *descriptors],
                process_group=0,  # Ctrl-C is for the server, which lets its calls finish
            )
            undo.pop_all()
        self.pid = self._process.pid
        self._control, *self._channels = (Channel(n - 1, each, self._kill) for n, each in enumerate(ours))
        self.idle = self._channels[::-1]

    async def load(self, request: wire.Load) -> wire.Loaded | wire.Failed:
        self._control.send(request)
        reply: wire.Loaded | wire.Failed = await self._reply(self._control)
        self._stop_seconds += monotonic()
        return reply

    def log(self) -> str:
        """The end of what it has printed."""
        if not self._log.closed:
            size = os.fstat(self._log.fileno()).st_size
            self._printed = os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES))
        return self._printed.decode(errors="replace")

    def share(self, channel: Channel, block: Block) -> int:
        """The number by which a request on that channel names the block."""
        if block not in channel.mapped and self.alive:
            channel.mapped.add(block)
            block.unmappers.add(self._unmap)
            channel.send(wire.Map(block.number, block.size), block)
        return block.number

    async def ask(self, channel: Channel, request: wire.Run | wire.Store) -> wire.Outputs | wire.Failed:
        """Even if it is cancelled, it ends only once the worker has stopped using the request's blocks."""
        if not self.alive:
            raise WorkerEnded(self.cause, alone=False, blameless=True)
        self.runs += 1
        number = self.runs
        if type(request) is wire.Run:
            request.number = number
        channel.send(request)
        if not self._watching:
            self._watching = True
            self._loop.call_later(1, self._watch, None, 0)
        try:
            reply: wire.Outputs | wire.Failed = await self._reply(channel)
            return reply
        except asyncio.CancelledError:
            self._control.send(wire.Stop(channel.index, number))
            timer = self._loop.call_later(self._stop_seconds, self._give_up_on, channel)
            while channel in self._asked:
                with contextlib.suppress(asyncio.CancelledError, WorkerEnded):
                    await self._reply(channel)
            timer.cancel()
            raise

    def close(self) -> None:
        self._ended = None
        self._kill()

    async def _reply(self, channel: Channel) -> Any:
        self._asked.add(channel)
        reply = await channel.receive()
        self._asked.discard(channel)
        if type(reply) is WorkerEnded:
            raise reply
        return reply

    def _unmap(self, block: Block) -> None:
        for channel in self._channels:
            channel.mapped.discard(block)
        self._control.send(wire.Unmap(block.number))

    def _give_up_on(self, channel: Channel) -> None:
        if self.alive:
            self._stuck = channel
            self._kill("did not stop a call that had been cancelled")

    def _watch(self, before: object, still: int) -> None:
        self._watching = bool(self._asked) and self.alive
        if self._watching:
            now: object = object()
            with contextlib.suppress(OSError):  # there is no /proc
                now = self.runs, Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            if still >= _STILL_SECONDS:
                self._kill(f"hung: it did nothing for {_STILL_SECONDS} s")
            else:
                self._loop.call_later(1, self._watch, now, still + 1 if now == before else 0)

    def _kill(self, cause: str = "") -> None:
        if self.alive:
            self.alive, self.cause = False, cause
            self._process.kill()
            self._loop.run_in_executor(None, self._process.wait).add_done_callback(self._bury)

    def _bury(self, _: object) -> None:
        """Only now can it write to no block."""
        status, last_words = self._process.returncode, self.log().strip().rpartition("\n")[2][:200]
        self._log.close()
        if not self.cause:
            how = f"{signal.strsignal(-status)} (signal {-status})" if status < 0 else f"status {status}"
            self.cause = f"ended with {how} {last_words}".strip()
        for channel in (self._control, *self._channels):
            channel.close()
            for block in channel.mapped:
                block.unmappers.discard(self._unmap)
            channel.mapped.clear()
        unanswered = [channel for channel in self._asked if not channel.has_reply]
        for channel in unanswered:
            blameless = channel.unread or self._stuck is not None
            channel.deliver(WorkerEnded(self.cause, alone=len(unanswered) == 1, blameless=blameless))
        ended, self._ended = self._ended, None
        if ended is not None:
            log.warning("a model's worker %s", self.cause, extra={"pid": self.pid})
            ended(self)
