"""How `tensorsession run` calls a SavedModel: in its own process, since a server cannot see the model's files."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorsession._protocol.dtypes import Array, cast_within_kind
from tensorsession.errors import DeadlineExceeded, InvalidArgument
from tensorsession_server import jobs
from tensorsession_server.cli.graph_file import GraphFile
from tensorsession_server.limits import Limits, default_max_memory
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.signature import DEFAULT_SIGNATURE


def implied_signature(file: GraphFile, feeds: Sequence[str], fetches: Sequence[str]) -> str | None:
    """The default one, unless the names that were given are those of the graph's nodes."""
    if file.manifest is None:
        return None
    if not fetches:
        return DEFAULT_SIGNATURE
    if DEFAULT_SIGNATURE not in file.manifest.signature_names:
        return None
    try:
        endpoint = file.manifest.endpoint(DEFAULT_SIGNATURE)
    except InvalidArgument:
        return None
    nodes = {node.name for node in file.graph.node}
    for names, tensors in ((feeds, endpoint.feeds), (fetches, endpoint.fetches)):
        if any(name.partition(":")[0] in nodes and tensors.get(name) != f"{name}:0" for name in names):
            return None
    return None if {*fetches} <= nodes and {*feeds} != {*endpoint.feeds} else DEFAULT_SIGNATURE


def call(
    folder: Path, signature_name: str, feeds: dict[str, Array], fetches: Sequence[str], timeout: float | None
) -> dict[str, Array]:
    """With no `fetches`, gives every output."""
    from tensorsession_server.engine.saved_model import SavedModel

    async def load_and_call() -> dict[str, Array]:
        model = await SavedModel.load(folder, Account("this process", default_max_memory(), "its memory"), Limits(), 0)
        signature = await model.signature(signature_name)
        names = fetches or list(signature.outputs)
        cast = {
            name: cast_within_kind(feeds[name], spec.dtype) for name, spec in signature.inputs.items() if name in feeds
        }
        signature.check(feeds | cast, names)
        running = model.call(signature_name, cast, names)
        if timeout is not None:
            running = jobs.within(
                timeout, running, lambda: DeadlineExceeded(f"the call passed its timeout of {timeout:g} s")
            )
        return dict(zip(names, await running, strict=True))

    with np.errstate(all="ignore"):
        return asyncio.run(load_and_call())
