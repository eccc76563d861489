"""One run of an ONNX model: its tensors' way to the worker and back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.strings import string_array
from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models import blocks
from tensorsession_server.models.blocks import BlockPool, Lease
from tensorsession_server.models.copying import copy
from tensorsession_server.models.messages import is_out_of_memory, readable
from tensorsession_server.models.worker import wire
from tensorsession_server.models.worker_process import Worker, WorkerEnded


def size_of(tensor: wire.Tensor) -> int:
    return math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize


class OnnxCall:
    """It has one of the worker's channels, and the blocks that the worker may be using, until `close`."""

    def __init__(self, worker: Worker, pool: BlockPool, account: Account, working_bytes: int) -> None:
        self._worker = worker
        self._channel = worker.idle.pop()
        self._pool = pool
        self._account = account
        self._working_bytes = working_bytes
        self._leases: dict[int, Lease] = {}
        self._charged = 0
        self._collected = False

    async def run(
        self, feeds: Mapping[str, Array], names: Sequence[str], expected: dict[str, wire.Tensor]
    ) -> dict[str, Array]:
        inputs = {}
        for name, feed in feeds.items():
            if feed.dtype == STRING:
                inputs[name] = wire.Tensor("O", feed.shape, await copy(64 * feed.size, _texts, name, feed))
            elif feed.nbytes < wire.SHARED_BYTES:
                inputs[name] = wire.Tensor(feed.dtype.str, feed.shape, feed.tobytes())
            else:
                inputs[name] = await self._shared(feed)
        for tensor in expected.values():
            tensor.block = self._new_block(size_of(tensor))
        tensors = await self._ask(wire.Run(0, inputs, list(dict.fromkeys(names)), expected))
        if waiting := {name: size_of(each) for name, each in tensors.items() if each.data is None and not each.block}:
            self._account.require(sum(waiting.values()))
            tensors |= await self._ask(wire.Store({name: self._new_block(size) for name, size in waiting.items()}))
        self._collected = True
        try:
            outputs = {name: self._array(tensor) for name, tensor in tensors.items()}
        except (KeyError, TypeError, ValueError):
            self._worker.close()
            raise WorkerEnded("gave an answer that makes no sense", alone=True, blameless=False) from None
        if self._leases and blocks.are_scarce():
            return {name: await copy(output.nbytes, output.copy) for name, output in outputs.items()}
        return outputs

    def close(self) -> None:
        if not self._collected:
            self._channel.send(wire.Store({}))
        self._worker.idle.append(self._channel)
        self._leases.clear()
        self._account.refund(self._charged)

    async def _shared(self, feed: Array) -> wire.Tensor:
        if place := blocks.place_of(feed):
            return wire.Tensor(feed.dtype.str, feed.shape, None, self._worker.share(self._channel, place[0]), place[1])
        block = self._new_block(feed.nbytes)
        self._account.charge(feed.nbytes)
        self._charged += feed.nbytes
        await copy(feed.nbytes, np.copyto, self._leases[block].array(feed.dtype.str, feed.shape, writable=True), feed)
        return wire.Tensor(feed.dtype.str, feed.shape, None, block)

    def _new_block(self, size: int) -> int:
        lease = self._pool.lease(size)
        self._leases[lease.block.number] = lease
        return self._worker.share(self._channel, lease.block)

    async def _ask(self, request: wire.Run | wire.Store) -> dict[str, wire.Tensor]:
        reply = await self._worker.ask(self._channel, request)
        if isinstance(reply, wire.Outputs):
            return reply.tensors
        if is_out_of_memory(reply.text):
            raise ResourceExhausted(
                f"the model's calls need more than their {format_bytes(self._working_bytes)}; use smaller inputs or "
                "fewer calls at once, or raise --max-model-memory",
                "MEMORY_LIMIT",
            )
        raise InvalidArgument(f"the model failed on these inputs: {readable(reply.text)}", "MODEL_FAILED")

    def _array(self, tensor: wire.Tensor) -> Array:
        if isinstance(tensor.data, list):
            return string_array(tensor.data).reshape(tensor.shape)
        if np.dtype(tensor.dtype).hasobject:
            raise ValueError
        if tensor.data is not None:
            return np.ndarray(tensor.shape, tensor.dtype, tensor.data)
        lease = self._leases[tensor.block]
        if size_of(tensor) > lease.block.size:
            raise ValueError
        return lease.array(tensor.dtype, tensor.shape)


def _texts(name: str, feed: Array) -> list[bytes]:
    texts: list[bytes] = feed.ravel().tolist()
    try:
        for each in texts:
            each.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"input {quote(name)} has a string that is not UTF-8, as ONNX requires") from None
    return texts
