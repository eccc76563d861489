"""A tenant's models, each loaded once however many sessions use it."""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models import loading
from tensorsession_server.models.settings import ModelSettings, require_extra
from tensorsession_server.models.signature import Signature

if TYPE_CHECKING:
    from tensorsession_server.models.runtime import Runtime

_MAX_CONTENT_BYTES = 2**31 - 1  # protobuf's
# Apart from the kernels' pool, so that a model which never ends holds up no other op.
_callers = ThreadPoolExecutor(max(4, os.cpu_count() or 1), "model")


class Model:
    """It has a `name` in the operator's directory, or else a client sent its `content`."""

    def __init__(self, library: Library, key: str, name: str, content: Array | None) -> None:
        self.key = key
        self.name = name
        self.content = content
        self.created = time.time()
        self.nbytes = 0
        self.calls = 0
        self._library = library
        self._users = 0
        self._loaded: tuple[Runtime, Signature] | None = None
        self._loading: asyncio.Task[tuple[Runtime, Signature]] | None = None

    def acquire(self) -> Model:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            if self._loading is not None:
                self._loading.cancel()
            self._library.forget(self)
            self._library.account.refund(self.nbytes)
            self._drop_content()
            self._loaded = None

    async def ready(self) -> tuple[Runtime, Signature]:
        """For one who has acquired it. Callers share one load, and after a failure the next one tries again."""
        if self._loaded is not None:
            return self._loaded
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # all may have left
        return await asyncio.shield(self._loading)

    async def _load(self) -> tuple[Runtime, Signature]:
        library = self._library
        try:
            library.admit(sent=self.content is not None)
            source = library.settings.find(self.name) if self.content is None else self.content
            async with library.one_load_at_a_time:
                runtime, signature, self.nbytes = await loading.load(
                    source, library.settings, library.account, library.working_bytes
                )
        except OSError as error:  # such as a lack of descriptors or of processes
            raise ResourceExhausted(f"the server could not load the model: {error.strerror}; try again") from None
        finally:
            self._loading = None
        if not library.keeps_content:
            self._drop_content()
        self._loaded = runtime, signature
        return self._loaded

    def _drop_content(self) -> None:
        if self.content is not None:
            self._library.account.release(self.content)
            self.content = None

    async def call(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        self.acquire()
        try:
            runtime, signature = await self.ready()
            signature.check(feeds, outputs)
            self._begin_call()
        except BaseException:
            self.release()
            raise
        run, loop = runtime.new_run(), asyncio.get_running_loop()
        work = _callers.submit(runtime.call, feeds, outputs, run, self._library.working_bytes)
        # Not at a cancellation, but when the thread is done with the memory.
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(self._end_call))
        try:
            return await asyncio.wrap_future(work)
        finally:
            run.terminate = True

    def _begin_call(self) -> None:
        """Calls in progress share the model's arena, so together they are charged for all that it may grow to."""
        size = self._library.working_bytes
        try:
            self._library.account.charge(0 if self.calls else size)
        except ResourceExhausted as error:
            message = f"a running model sets aside --max-model-memory, which could be lowered: {error.message}"
            raise ResourceExhausted(message, error.reason) from None
        self.calls += 1

    def _end_call(self) -> None:
        self.calls -= 1
        if not self.calls:
            self._library.account.refund(self._library.working_bytes)
        self.release()


class Library:
    """Whoever is given a model has acquired it, and must release it."""

    def __init__(self, account: Account, limits: Limits, settings: ModelSettings) -> None:
        self.account = account
        self.settings = settings
        self.working_bytes = limits.max_model_memory or account.tightest_limit // 8
        # Whether a snapshot may need the bytes that clients sent.
        self.keeps_content = False
        self.one_load_at_a_time = asyncio.Lock()
        self._models: dict[str, Model] = {}

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def admit(self, *, sent: bool) -> None:
        if sent:
            self.settings.require_client_models()
        require_extra()

    async def of_content(self, content: Array) -> Model:
        self.admit(sent=True)
        if content.dtype != np.uint8 or content.ndim != 1:
            raise InvalidArgument(f"content must be a uint8 vector, but is {dtype_name(content.dtype)} {content.shape}")
        if content.nbytes > _MAX_CONTENT_BYTES:
            raise InvalidArgument(
                f"an ONNX file is under 2 GiB, but this has {format_bytes(content.nbytes)}", "MALFORMED_MODEL"
            )
        content = np.ascontiguousarray(content)
        self.account.hold(content)
        try:
            digest = await asyncio.to_thread(hashlib.sha256, content.data)
            return self.acquire(digest.hexdigest(), "", content)
        finally:
            self.account.release(content)

    def of_name(self, name: str) -> Model:
        """A file that has been written anew is another model, also where only its external data differ."""
        self.admit(sent=False)
        path = self.settings.find(name)
        found = path.stat()
        identity = f"{path} {found.st_ino} {found.st_size} {found.st_mtime_ns}"
        return self.acquire(hashlib.sha256(os.fsencode(identity)).hexdigest(), name, None)

    def acquire(self, key: str, name: str, content: Array | None) -> Model:
        """The model is loaded when it is first needed."""
        if key not in self._models:
            if content is not None:
                self.account.hold(content)
            self._models[key] = Model(self, key, name, content)
        return self._models[key].acquire()

    def forget(self, model: Model) -> None:
        del self._models[model.key]
