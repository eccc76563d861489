"""A tenant's models, each loaded once however many sessions use it."""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server import jobs
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.loaded import LoadedModel
from tensorsession_server.models.onnx_model import OnnxModel
from tensorsession_server.models.saved_model_file import CHECKPOINT, FILE_NAMES
from tensorsession_server.models.settings import ModelSettings, require_extra

# From a folder, the tenant's account, the limits, and the bytes that calls may use. The engine, above us, has it.
LoadSavedModel: TypeAlias = Callable[[Path, Account, Limits, int], Awaitable[LoadedModel]]

_MAX_CONTENT_BYTES = 2**31 - 1  # protobuf's


class Model:
    """It has a `name` in the operator's directory, or else a client sent its `content`."""

    def __init__(self, library: Library, key: str, name: str, content: Array | None) -> None:
        self.key = key
        self.name = name
        self.content = content
        self.created = time.time()
        self.calls = 0
        self._library = library
        self._users = 0
        self._loaded: LoadedModel | None = None
        self._loading: asyncio.Task[LoadedModel] | None = None

    @property
    def nbytes(self) -> int:
        return self._loaded.nbytes if self._loaded else 0

    def acquire(self) -> Model:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            if self._loading is not None:
                self._loading.cancel()
            self._library.forget(self)
            self._drop_content()
            if self._loaded is not None:
                self._loaded.close()
            self._loaded = None

    async def ready(self) -> LoadedModel:
        """For one who has acquired it. Callers share one load, and after a failure the next one tries again."""
        if self._loaded is not None:
            return self._loaded
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # all may have left
        return await asyncio.shield(self._loading)

    async def _load(self) -> LoadedModel:
        library = self._library
        try:
            loaded = await library.load(self.name, self.content)
        except OSError as error:  # such as a lack of descriptors or of processes
            raise ResourceExhausted(f"the server could not load the model: {error.strerror}; try again") from None
        finally:
            self._loading = None
        if not library.keeps_content:
            self._drop_content()
        self._loaded = loaded
        return loaded

    def _drop_content(self) -> None:
        if self.content is not None:
            self._library.account.release(self.content)
            self.content = None

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        self.acquire()
        try:
            loaded = await self.ready()
            (await loaded.signature(signature)).check(feeds, outputs)
            # A cancelled caller leaves at once, while the call may go on using the model.
            call = jobs.start(self._counted(loaded.call(signature, feeds, outputs)))
        finally:
            self.release()
        try:
            return await asyncio.shield(call)
        finally:
            call.cancel()

    async def _counted(self, call: Awaitable[list[Array]]) -> list[Array]:
        self.acquire()
        self.calls += 1
        try:
            return await call
        finally:
            self.calls -= 1
            self.release()


class Library:
    """Whoever is given a model has acquired it, and must release it."""

    def __init__(
        self, account: Account, limits: Limits, settings: ModelSettings, load_saved_model: LoadSavedModel
    ) -> None:
        self.account = account
        self._limits = limits
        self._settings = settings
        self._load_saved_model = load_saved_model
        self._working_bytes = limits.max_model_memory or account.tightest_limit // 8
        # Whether a snapshot may need the bytes that clients sent.
        self.keeps_content = False
        self._one_load_at_a_time = asyncio.Lock()
        self._models: dict[str, Model] = {}

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    async def load(self, name: str, content: Array | None) -> LoadedModel:
        if content is not None:
            self._settings.require_client_models()
        source = self._settings.find(name) if content is None else content
        async with self._one_load_at_a_time:
            if isinstance(source, Path) and source.is_dir():
                return await self._load_saved_model(source, self.account, self._limits, self._working_bytes)
            return await OnnxModel.load(source, self._settings, self.account, self._working_bytes)

    async def of_content(self, content: Array) -> Model:
        self._settings.require_client_models()
        require_extra()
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
        path = self._settings.find(name)
        parts = [path / each for each in (*FILE_NAMES, f"{CHECKPOINT}.index")] if path.is_dir() else [path]
        found = [part.stat() for part in parts if os.path.exists(part)]
        identity = f"{path} {[(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]}"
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
