"""A SavedModel, run by the engine as if in a session of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession.errors import NotFound
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession_server.engine.pruning import pruned
from tensorsession_server.engine.runner import Runner
from tensorsession_server.kernels import work
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models import saved_model_file
from tensorsession_server.models.saved_model_file import CHECKPOINT, Endpoint, Manifest, graph_file_in, malformed
from tensorsession_server.models.signature import Signature
from tensorsession_server.models.table import ModelTable
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.handles import HandleTable

# Beside the file's bytes, reading it takes this many copies: parsed, and pruned for each of two uses.
_COPIES_IN_A_LOAD = 3
_NO_LIMIT = 2**62


class SavedModel:
    """A `LoadedModel`. It sees no variable or map of the tenant's, and can only read its own folder."""

    restarts = 0

    def __init__(self, folder: Path, manifest: Manifest, parent: Account, limits: Limits) -> None:
        account = self._account = Account("the model", _NO_LIMIT, "--max-model-memory", parent)
        files = Files(str(folder), "the model's folder", writable=False)
        self._state = SessionState(
            account, HandleTable(account), Containers(account, limits), ModelTable(account), files
        )
        self._runner = Runner(self._state, limits)
        self._manifest = manifest
        self._assets = _as_tensors(manifest.assets)
        self._endpoints: dict[str, Endpoint] = {}

    @staticmethod
    async def load(folder: Path, account: Account, limits: Limits, working_bytes: int) -> SavedModel:
        manifest, set_up, serving = await work.in_pool(account, lambda: _read(folder))
        model = SavedModel(folder, manifest, account, limits)
        # A runner of its own, so that the nodes and plans that only set the model up are not kept.
        runner = Runner(model._state, limits)
        try:
            await runner.extend(set_up)
            for target, paths in manifest.steps:
                await runner.run(_as_tensors(paths), (), (target,))
            await model._runner.extend(serving)
        except BaseException:
            model.close()
            raise
        finally:
            runner.close()
        if working_bytes:
            model._account.limit = model.nbytes + working_bytes
        return model

    @property
    def nbytes(self) -> int:
        return self._account.used

    def is_outdated(self) -> bool:
        return False

    async def signature(self, name: str) -> Signature:
        if name not in self._endpoints:
            endpoint = self._manifest.endpoint(name)
            fetches = (endpoint.fetches[output] for output in endpoint.signature.outputs)
            await self._runner.check({**self._assets, **dict.fromkeys(sorted(endpoint.feeds.values()))}, fetches, ())
            self._endpoints[name] = endpoint
        return self._endpoints[name].signature

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        await self.signature(signature)  # which an update may have passed by
        endpoint = self._endpoints[signature]
        fed = {endpoint.feeds[name]: feeds[name] for name in sorted(feeds, key=endpoint.feeds.__getitem__)}
        outcome = await self._runner.run({**self._assets, **fed}, tuple(endpoint.fetches[name] for name in outputs))
        return outcome.outputs

    def close(self) -> None:
        self._runner.close()
        self._state.destroy()
        for container in {container for container, _, _ in self._state.containers}:
            self._state.containers.reset(container)


def _as_tensors(paths: Mapping[str, str]) -> dict[str, Array]:
    return {tensor: np.array(path.encode(), STRING) for tensor, path in paths.items()}


def _read(folder: Path) -> tuple[Manifest, GraphDef, GraphDef]:
    """With the graph that sets the model up, and the one that its signatures need. A file has much besides."""
    files, path = Files(str(folder), "the model's folder"), graph_file_in(folder)
    if path is None:
        raise malformed("its folder has no saved_model.pb")
    content = files.read(path.name)
    work.reserve_bytes(_COPIES_IN_A_LOAD * len(content))
    meta = saved_model_file.parse(content, as_text=path.suffix == ".pbtxt")
    manifest = Manifest(meta, has_checkpoint=files.exists(f"{CHECKPOINT}.index"))
    set_up = [name for target, paths in manifest.steps for name in (target, *paths)]
    try:
        return manifest, pruned(meta.graph_def, set_up), pruned(meta.graph_def, manifest.tensors())
    except NotFound as error:
        raise malformed(error.message) from None
