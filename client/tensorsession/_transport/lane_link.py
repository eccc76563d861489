"""The local lane, from the client's side."""

from __future__ import annotations

import contextlib
import hmac
import select
import socket
import threading
import time
from collections.abc import Sequence

from tensorsession._dtypes import Array
from tensorsession._transport.link import Deliver, Inbox, Link, LinkBroken, cancellation, hello
from tensorsession._wire import lane, memory
from tensorsession._wire.lane import Frame, Offer
from tensorsession._wire.methods import MAX_MESSAGE_BYTES, Method, envelope
from tensorsession._wire.transfer import Outbox, copy_to_file

_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_NO_WAIT = _NO_SIGNAL | int(socket.MSG_DONTWAIT)
_COPIED_BYTES = 16 * 1024  # less is quicker to copy than to send in parts


def _file_for(payload: Array) -> int | None:
    if payload.nbytes < memory.FILE_BYTES:
        return None
    descriptor = memory.file_of(payload)
    return copy_to_file(payload) if descriptor is None else descriptor


class LaneLink(Link):
    """A caller that may block writes its own frames. For one that may not, a thread writes what the socket refused."""

    transport = "local"

    def __init__(self, offer: Offer, client: str, deliver: Deliver, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._reader = lane.FrameReader(Inbox(self, deliver), MAX_MESSAGE_BYTES)
        self._writing = threading.Lock()  # held for the length of a frame
        self._outbox: Outbox[Frame] = Outbox()
        self._unfinished: Frame | None = None  # partly written, so it goes before any other
        self._queueing = threading.Condition()  # guards the outbox and the writer
        self._writer: threading.Thread | None = None
        self._backlog = False  # whether the writer has messages, which later ones must not pass
        self._closed = False
        self._spins = False  # whether the last wait was so short that it is better spent awake
        try:
            self._socket.settimeout(timeout)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, lane.SOCKET_BUFFER_BYTES)
            self._socket.connect(offer.address)
            self._socket.sendall(offer.ticket, _NO_SIGNAL)
            if not hmac.compare_digest(self._socket.recv(lane.SECRET_BYTES), offer.proof):
                raise ConnectionError("it is not that of the server")
            self._socket.sendall(offer.secret + lane.framed(hello(client)), _NO_SIGNAL)
            while not self.epoch:
                self._reader.read(self._socket)
            self._socket.settimeout(None)
        except OSError as error:
            self._socket.close()
            raise LinkBroken(f"the local lane cannot be reached: {error}") from None
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, call: int, method: Method, body: bytes, payloads: Sequence[Array], *, may_block: bool) -> None:
        message = lane.framed(envelope(call, method, body, payloads))
        frames = lane.payload_frames(call, payloads, _file_for) if payloads else None
        if may_block and not self._backlog:
            self._write(message)
            for frame in frames or ():
                self._write(frame)
            return
        self._post(message)
        if frames is not None:
            with self._queueing:
                self._outbox.add_transfer(call, frames)
                self._wake_writer()

    def send_message(self, parts: list[bytes | memoryview], *, may_block: bool) -> None:
        if may_block and not self._backlog:
            self._write(lane.framed(b"".join(parts)) if len(parts[-1]) < _COPIED_BYTES else lane.message_frame(parts))
        else:
            self._post(lane.framed(b"".join(parts)))

    def stop_payloads(self, call: int) -> None:
        with self._queueing:
            self._outbox.drop(call)

    def cancel(self, call: int) -> None:
        self.stop_payloads(call)
        with contextlib.suppress(LinkBroken):
            self._post(lane.framed(cancellation(call)))

    def receive(self) -> bool:
        if not self._closed and not self._wait_for_bytes():  # Ctrl-C nearly always lands here, where it harms nothing
            return False
        try:
            if self._closed:
                raise ConnectionError("the connection was closed")
            self._reader.read(self._socket)
        except BaseException as error:
            self.close()  # bytes may have been lost, so the framing cannot be trusted
            self._reader.close()
            if isinstance(error, OSError):
                raise LinkBroken(str(error)) from None
            raise
        return True

    def close(self) -> None:
        self._closed = True
        # The descriptor goes with this object: another thread may be using it now, and its number could be reused.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._queueing:
            self._outbox.clear()
            self._queueing.notify()

    def disown(self) -> None:
        self._socket.close()

    def __del__(self) -> None:
        self._socket.close()

    def _wait_for_bytes(self) -> bool:
        poll, give_up = self._poll.poll, time.perf_counter() + lane.SPIN_SECONDS
        while self._spins and time.perf_counter() < give_up:
            if poll(0):
                return True
        ready = poll(1000)
        self._spins = time.perf_counter() < give_up
        return bool(ready)

    def _write(self, frame: bytes | Frame | None) -> None:
        with self._writing:
            try:
                while self._unfinished is not None and not self._unfinished.send(self._socket, _NO_SIGNAL):
                    pass
                self._unfinished = None
                if isinstance(frame, bytes):
                    self._socket.sendall(frame, _NO_SIGNAL)
                while isinstance(frame, Frame) and not frame.send(self._socket, _NO_SIGNAL):
                    pass
            except BaseException as error:
                self.close()
                if isinstance(error, OSError):
                    raise LinkBroken(str(error)) from None
                raise

    def _post(self, message: bytes) -> None:
        with self._queueing:
            if not self._backlog and self._writing.acquire(blocking=False):
                try:
                    frame = Frame([message])
                    if frame.send(self._socket, _NO_WAIT):
                        return
                    self._unfinished, message = frame, b""
                except BlockingIOError:
                    pass
                except OSError as error:
                    raise LinkBroken(str(error)) from None
                finally:
                    self._writing.release()
            self._outbox.add_message(message)
            self._backlog = True
            self._wake_writer()

    def _wake_writer(self) -> None:
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_queued, name="tensorsession-writer", daemon=True)
            self._writer.start()
        self._queueing.notify()

    def _write_queued(self) -> None:
        try:
            while self._write_next():
                pass
        except LinkBroken:
            pass
        finally:
            self.close()

    def _write_next(self) -> bool:
        with self._queueing:
            self._backlog = bool(self._outbox.messages)
            self._queueing.wait_for(lambda: self._outbox or self._closed)
            if self._closed:
                return False
            messages = [self._outbox.pop_message() for _ in range(len(self._outbox.messages))]
            if not messages:
                call, frames = self._outbox.next_transfer()
        if messages:
            self._write(b"".join(messages))
        elif (frame := next(frames, None)) is None:  # outside the lock, as it may copy a whole tensor to a file
            self.stop_payloads(call)
        else:
            self._write(frame)
        return True
