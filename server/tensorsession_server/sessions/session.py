"""A session: its graph, what it holds, and the calls in progress on it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from tensorsession._protocol.dtypes import Array, DType
from tensorsession._protocol.messages import ClientInfo
from tensorsession._protocol.text import quote
from tensorsession.errors import DeadlineExceeded, InvalidArgument
from tensorsession_server import jobs
from tensorsession_server.engine.runner import Runner
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.table import ModelTable
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.handles import HandleTable, new_handle
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.tensor_array import TensorArray
from tensorsession_server.resources.waiting import cancelled_waits
from tensorsession_server.sessions.takes import Takes

T = TypeVar("T")

_SESSION_OVERHEAD = 16 * 1024
_TENSOR_ARRAY_OVERHEAD = 1024


class Running(Protocol):
    """A call that waits."""

    atomic: bool

    def cancel(self) -> None: ...


class Session:
    def __init__(
        self,
        session_id: str,
        containers: Containers,
        files: Files,
        limits: Limits,
        lease: float,
        renew_interval: float | None,
    ) -> None:
        self.id = session_id
        self.lease = lease
        self.renew_interval = renew_interval
        self.client: ClientInfo | None = None
        self.created = time.time()
        self.last_used = time.monotonic()
        self.closed = False
        # Whether it came back from a crash, and its client has yet to be told.
        self.restored = False
        self.account = Account("the session", limits.max_session_memory, "--max-session-memory", containers.account)
        self.account.charge(_SESSION_OVERHEAD)
        self.handles = HandleTable(self.account)
        self.state = SessionState(self.account, self.handles, containers, ModelTable(self.account), files)
        self.runner = Runner(self.state, limits)
        self.tensor_arrays: dict[str, TensorArray] = {}
        self.private_map: StagingMap | None = None
        self.takes = Takes()
        # The calls that wait. Each holds the lease.
        self.calls: set[Running] = set()
        self._limits = limits
        self._gradient_names: dict[TensorArray, str] = {}

    @property
    def label(self) -> str:
        """Enough of the id to tell sessions apart in a log or a list, and too little to use one."""
        return self.id[-8:]

    @property
    def tensor_array_count(self) -> int:
        """Those that are open. One that a graph op has closed stays in `tensor_arrays` until a call names it."""
        return sum(not array.closed for array in self.tensor_arrays.values())

    def end_call(self, call: Running) -> None:
        self.calls.discard(call)
        self.last_used = time.monotonic()

    def with_deadline(
        self, run: Coroutine[Any, Any, T], timeout: float | None, what: str = "run"
    ) -> Coroutine[Any, Any, T]:
        limit = self._limits.max_run_time
        if timeout is None and not limit:
            return run
        cancelled_waits.set(waits := list[str]())

        def expired(message: str, reason: str = "") -> DeadlineExceeded:
            waiting = f" while it waited on {', '.join(list(dict.fromkeys(waits))[:5])}" if waits else ""
            return DeadlineExceeded(message.format(waiting), reason)

        if timeout is None or (limit and timeout > limit):
            message = f"the {what} took over {limit:g} s, the server's limit{{}}; raise --max-run-time"
            return jobs.within(limit, run, lambda: expired(message, "RUN_TIME_LIMIT"))
        return jobs.within(timeout, run, lambda: expired(f"the {what} passed its timeout of {timeout:.3g} s{{}}"))

    def keep(self, tensors: Sequence[Array]) -> list[str]:
        handles = {new_handle(): tensor for tensor in tensors}
        self.handles.add_all(handles)
        return list(handles)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.handles:
                self.handles.delete(name)
            elif name in self.tensor_arrays:
                self.close_tensor_array(name)
            elif name in self.state.models:
                self.state.models.delete(name)

    def open_private_map(self) -> StagingMap:
        if self.private_map is None:
            self.private_map = StagingMap("the session's private map", self.account, self.state.containers.waiting_room)
        return self.private_map

    def delete_private_map(self) -> bool:
        staging, self.private_map = self.private_map, None
        if staging is not None:
            staging.destroy()
        return staging is not None

    def create_tensor_array(self, dtype: DType, size: int, **options: Any) -> str:
        name = f"array-{secrets.token_hex(12)}"
        self.add_tensor_array(name, TensorArray(self.account, dtype, size, name=name, **options))
        return name

    def add_tensor_array(self, name: str, array: TensorArray) -> None:
        self.account.charge(_TENSOR_ARRAY_OVERHEAD)
        self.tensor_arrays[name] = array
        if array.is_gradient:
            self._gradient_names[array] = name

    def tensor_array(self, name: str) -> TensorArray:
        array = self.tensor_arrays.get(name)
        if array is not None and array.closed:  # by a graph op
            self._forget_tensor_array(name)
        if array is None or array.closed:
            raise InvalidArgument(
                f"TensorArray {quote(name)} has already been closed, or belongs to another session",
                "TENSOR_ARRAY_CLOSED",
            )
        return array

    def tensor_array_gradient(self, name: str, source: str) -> str:
        gradient = self.tensor_array(name).gradient(source)
        gradient_name = self._gradient_names.get(gradient)
        if gradient_name is None:
            gradient_name = f"array-{secrets.token_hex(12)}"
            self.add_tensor_array(gradient_name, gradient)
        return gradient_name

    def close_tensor_array(self, name: str) -> None:
        self.tensor_arrays[name].close()
        self._forget_tensor_array(name)

    def _forget_tensor_array(self, name: str) -> None:
        array = self.tensor_arrays.pop(name)
        self._gradient_names.pop(array, None)
        self.account.refund(_TENSOR_ARRAY_OVERHEAD)
        for gradient in array.gradients.values():
            if gradient not in self._gradient_names:  # a graph op made it, and nothing can name it now
                gradient.destroy()

    def close(self) -> None:
        self.closed = True
        for call in list(self.calls):
            call.cancel()
        self.takes.give_back_all()
        self.delete_private_map()
        self.release(list(self.tensor_arrays))
        self.runner.close()
        self.state.destroy()
        self.account.refund(_SESSION_OVERHEAD)
