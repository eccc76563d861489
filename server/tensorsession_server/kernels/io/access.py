"""What the kernels that touch files share."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.kernels.strings.texts import require_strings
from tensorsession_server.memory.values import size_of

T = TypeVar("T")


def one_string(tensor: Array, name: str) -> bytes:
    """For the operands that TensorFlow takes as a scalar or as any tensor of one element."""
    require_strings(tensor, name)
    if tensor.size != 1:
        raise InvalidArgument(f"{name} must be one string, but has shape {tensor.shape}")
    text: bytes = tensor.item()
    return text


async def with_files(context: Context, function: Callable[[Files], T], inputs: Iterable[Array] = ()) -> T:
    """Runs `function` on the pool. `inputs` are charged meanwhile, as a run does not count a stateful op's."""
    files, account = context.session.files, context.session.account
    files.require()
    size = sum(tensor.nbytes for tensor in inputs if not account.holds(tensor))

    def charged() -> T:
        work.reserve_bytes(size)
        return function(files)

    return await work.in_pool(account, charged)


def _charge_strings(context: Context, strings: Array, size: int) -> None:
    """Counts what was read until it is freed or the run ends. The run itself sees only an array's pointers."""
    if size >= work.LARGE_BYTES:
        account = context.session.account
        account.charge(size)
        freed = weakref.finalize(strings, asyncio.get_running_loop().call_soon_threadsafe, account.refund, size)
        context.at_exit(lambda: account.refund(size if freed.detach() else 0))


async def read_tensors(context: Context, read: Callable[[Files], list[Array]]) -> list[Array]:
    """`with_files`, for a kernel's outputs."""

    def measured(files: Files) -> list[tuple[Array, int]]:
        return [(tensor, size_of(tensor) if tensor.dtype == STRING else 0) for tensor in read(files)]

    outputs = await with_files(context, measured)
    for tensor, size in outputs:
        _charge_strings(context, tensor, size)
    return [tensor for tensor, _ in outputs]
