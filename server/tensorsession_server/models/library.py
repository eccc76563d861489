"""A tenant's models, each loaded once however many sessions use it."""

from __future__ import annotations

import asyncio
import hashlib
import os
import secrets
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import InvalidArgument
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.blocks import BlockPool
from tensorsession_server.models.loaded import LoadedModel
from tensorsession_server.models.model import Model
from tensorsession_server.models.onnx_model import OnnxModel
from tensorsession_server.models.saved_model_file import CHECKPOINT, FILE_NAMES
from tensorsession_server.models.settings import ModelSettings, require_extra
from tensorsession_server.models.version import Source, Version

# From a folder, the tenant's account, the limits, and the bytes that calls may use. The engine, above us, has it.
LoadSavedModel: TypeAlias = Callable[[Path, Account, Limits, int], Awaitable[LoadedModel]]

_MAX_CONTENT_BYTES = 2**31 - 1  # protobuf's


class Library:
    """Whoever is given a model or a version has acquired it, and must release it."""

    def __init__(
        self, account: Account, limits: Limits, settings: ModelSettings, load_saved_model: LoadSavedModel
    ) -> None:
        self.account = account
        # Whether a snapshot may need the bytes that clients sent.
        self.keeps_content = False
        self._limits = limits
        self._settings = settings
        self._load_saved_model = load_saved_model
        self._working_bytes = limits.max_model_memory or account.tightest_limit // 8
        self._blocks = BlockPool(account)
        self._one_load_at_a_time = asyncio.Lock()
        self._models: dict[str, Model] = {}  # by id

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    async def source(self, name: str | None, content: Array | None) -> Source:
        if name is not None:
            return self._named(name)
        if content is None:
            raise InvalidArgument("a model needs content, its bytes, or name, a file in --model-dir")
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
            return Source((await asyncio.to_thread(hashlib.sha256, content.data)).hexdigest(), "", content)
        finally:
            self.account.release(content)

    def with_shared_name(self, shared_name: str) -> Model | None:
        return next((model.acquire() for model in self if model.shared_name == shared_name), None)

    def with_source(self, source: Source) -> Model | None:
        """One that has no shared_name, and has those weights now."""
        for model in self:
            loaded = model.version.loaded
            if (
                not model.shared_name
                and model.version.source.key == source.key
                and not (loaded and loaded.is_outdated())
            ):
                return model.acquire()
        return None

    def with_id(self, model_id: str) -> Model | None:
        return self._models[model_id].acquire() if model_id in self._models else None

    def add(self, source: Source, shared_name: str = "", number: int = 1, model_id: str = "") -> Model:
        version, model_id = self.new_version(source), model_id or f"{source.key[:8]}-{secrets.token_hex(12)}"
        version.number = number
        model = Model(model_id, shared_name, version, self.account, self._settings.max_model_queue, self._forget)
        self._models[model_id] = model
        return model

    def new_version(self, source: Source) -> Version:
        return Version(source, self._load, self.account, stored=self.keeps_content)

    def _forget(self, model: Model) -> None:
        del self._models[model.id]

    def _named(self, name: str) -> Source:
        """A file that has been written anew is another source."""
        path = self._settings.find(name)
        parts = [path / each for each in (*FILE_NAMES, f"{CHECKPOINT}.index")] if path.is_dir() else [path]
        found = [part.stat() for part in parts if os.path.exists(part)]
        identity = f"{path} {[(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]}"
        return Source(hashlib.sha256(os.fsencode(identity)).hexdigest(), name, None)

    async def _load(self, source: Source) -> LoadedModel:
        if source.content is not None:
            self._settings.require_client_models()
        found = self._settings.find(source.name) if source.content is None else source.content
        async with self._one_load_at_a_time:
            if isinstance(found, Path) and found.is_dir():
                return await self._load_saved_model(found, self.account, self._limits, self._working_bytes)
            return await OnnxModel.load(found, self._settings, self.account, self._blocks, self._working_bytes)
