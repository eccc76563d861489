"""Map items, between their Python forms and their messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._handle import as_tensor
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import integer
from tensorsession._protocol.layouts import assemble, flatten
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb


def _fields(names: tuple[str, ...], values: Sequence[object]) -> m.Fields:
    tensors: list[m.Tensor] = []
    try:
        for value in values:
            tensors.append(as_tensor(value))
    except InvalidArgument as error:
        name = names[len(tensors)]
        field = f"field {name or len(tensors)!r} of the item" if name or len(names) > 1 else "the item"
        raise InvalidArgument(f"{field}: {error.message}", error.reason) from None
    return m.Fields(names, tensors)


def item_to_send(key: int | None, item: object) -> m.MapItem:
    form, names, values = flatten(item)
    return m.MapItem(None if key is None else integer(key, "key"), form, _fields(names, values))


def items_to_send(pairs: Sequence[Any]) -> tuple[list[m.MapItem], m.MapItemStack | None]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidArgument("put_many takes (key, item) pairs; with the key None, the server chooses one")
    stack = _stacked(pairs)
    return [] if stack else [item_to_send(key, item) for key, item in pairs], stack


def _stacked(pairs: Sequence[Any]) -> m.MapItemStack | None:
    """Small items that are all alike go as one tensor for each field."""
    keys = [key for key, _ in pairs if key is not None]
    if len(pairs) < 2 or 0 < len(keys) < len(pairs):
        return None
    flat = [flatten(item) for _, item in pairs]
    form, names, _ = flat[0]
    if any(each[0] != form or each[1] != names for each in flat):
        return None
    columns = list(zip(*[values for _, _, values in flat], strict=True))
    for column in columns:
        if not all(isinstance(value, np.ndarray | np.generic) for value in column):
            return None
        first = column[0]
        alike = len({(value.dtype, value.shape) for value in column}) == 1
        if not alike or first.dtype.kind in "OSUT" or first.nbytes >= PAYLOAD_BYTES or first.ndim >= 32:
            return None
    fields = _fields(names, [np.array(column, column[0].dtype) for column in columns])
    return m.MapItemStack([integer(key, "key") for key in keys], form, fields)


def pair_from(item: m.MapItem) -> tuple[int, Any]:
    return item.key, assemble(item.form, item.fields.names, item.fields.tensors)  # type: ignore[return-value]


def pairs_from(response: m.Items) -> list[tuple[int, Any]]:
    if (stack := response.stack) is None:
        return [pair_from(item) for item in response.items]
    keys, form, names = stack.keys, stack.form, stack.fields.names
    tensors: Any = stack.fields.tensors
    # Copies, so that an item which is kept does not keep its whole batch.
    columns = [[tensor[row, ...].copy() for row in range(len(keys))] for tensor in tensors]
    if form == pb.ITEM_FORM_ARRAY:
        return list(zip(keys, columns[0], strict=True))
    return [(key, assemble(form, names, values)) for key, *values in zip(keys, *columns, strict=True)]
