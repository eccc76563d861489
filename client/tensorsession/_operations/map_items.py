"""Map items, between their Python forms and their messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsession._arguments import integer, text
from tensorsession._codec import PAYLOAD_BYTES, Payloads
from tensorsession._operations.tensors import read_tensor, write_tensor
from tensorsession._transport.link import Answer
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb

_MAX_DEPTH = 32


def flatten(item: object) -> tuple[pb.ItemForm, tuple[str, ...], Sequence[Any]]:
    """An item's form, and the names and values of its fields."""
    if isinstance(item, np.ndarray):
        return pb.ITEM_FORM_ARRAY, ("",), (item,)
    if isinstance(item, tuple):
        if not item:
            raise InvalidArgument("an item needs at least one tensor, but the tuple is empty")
        return pb.ITEM_FORM_TUPLE, ("",) * len(item), item
    if isinstance(item, Mapping):
        fields: dict[str, object] = {}
        _flatten_dict(item, "", fields)
        return pb.ITEM_FORM_DICT, tuple(fields), tuple(fields.values())
    return pb.ITEM_FORM_ARRAY, ("",), (item,)


def _flatten_dict(item: Mapping[Any, object], prefix: str, fields: dict[str, object]) -> None:
    if not item or prefix.count("/") > _MAX_DEPTH:
        raise InvalidArgument(f"a dict in an item needs at least one tensor, and nests {_MAX_DEPTH} deep at most")
    for name, value in item.items():
        if not text(name, "each key of an item") or "/" in name:
            raise InvalidArgument(f"the keys of an item are not empty, and have no '/', which is for nesting: {name!r}")
        if isinstance(value, Mapping):
            _flatten_dict(value, f"{prefix}{name}/", fields)
        else:
            fields[prefix + name] = value


def assemble(form: pb.ItemForm, names: Sequence[str], values: Sequence[Any]) -> Any:
    if form == pb.ITEM_FORM_ARRAY:
        return values[0]
    if form == pb.ITEM_FORM_TUPLE:
        return tuple(values)
    item: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        *parents, leaf = name.split("/")
        level = item
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return item


def _write_fields(names: Sequence[str], values: Sequence[object], fields: Any, payloads: Payloads | None) -> None:
    for position, name in enumerate(names):
        try:
            write_tensor(values[position], fields.add(name=name).tensor, payloads)
        except InvalidArgument as error:
            field = f"field {name or position!r} of the item" if name or len(names) > 1 else "the item"
            raise InvalidArgument(f"{field}: {error.message}", error.reason) from None


def write_item(key: int | None, item: object, proto: pb.MapItem, payloads: Payloads | None) -> None:
    if key is not None:
        proto.key = integer(key, "key")
    proto.form, names, values = flatten(item)
    _write_fields(names, values, proto.fields, payloads)


def write_items(pairs: Sequence[Any], request: pb.MapPutManyRequest, payloads: Payloads | None) -> None:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidArgument("put_many takes (key, item) pairs; with the key None, the server chooses one")
    if not _write_stack(pairs, request, payloads):
        for key, item in pairs:
            write_item(key, item, request.items.add(), payloads)


def _write_stack(pairs: Sequence[Any], request: pb.MapPutManyRequest, payloads: Payloads | None) -> bool:
    """Sends small items that are all alike as one tensor for each field."""
    keys = [key for key, _ in pairs if key is not None]
    if len(pairs) < 2 or 0 < len(keys) < len(pairs):
        return False
    flat = [flatten(item) for _, item in pairs]
    form, names, _ = flat[0]
    if any(each[0] != form or each[1] != names for each in flat):
        return False
    columns = list(zip(*[values for _, _, values in flat], strict=True))
    for column in columns:
        if not all(isinstance(value, np.ndarray | np.generic) for value in column):
            return False
        first = column[0]
        alike = len({(value.dtype, value.shape) for value in column}) == 1
        if not alike or first.dtype.kind in "OSUT" or first.nbytes >= PAYLOAD_BYTES or first.ndim >= 32:
            return False
    request.stack.form = form
    request.stack.keys.extend([integer(key, "key") for key in keys])
    _write_fields(names, [np.array(column, column[0].dtype) for column in columns], request.stack.fields, payloads)
    return True


def read_item(proto: pb.MapItem, answer: Answer) -> tuple[int, Any]:
    fields = proto.fields[:]
    if proto.form == pb.ITEM_FORM_ARRAY:
        return proto.key, read_tensor(fields[0].tensor, answer)
    values = [read_tensor(field.tensor, answer) for field in fields]
    return proto.key, assemble(proto.form, [field.name for field in fields], values)


def read_items(answer: Answer) -> list[tuple[int, Any]]:
    if not answer.message.HasField("stack"):
        return [read_item(item, answer) for item in answer.message.items]
    stack = answer.message.stack
    keys, form, names = stack.keys[:], stack.form, [field.name for field in stack.fields]
    tensors = [read_tensor(field.tensor, answer) for field in stack.fields]
    # Copies, so that an item which is kept does not keep its whole batch.
    columns = [[tensor[row, ...].copy() for row in range(len(keys))] for tensor in tensors]
    if form == pb.ITEM_FORM_ARRAY:
        return list(zip(keys, columns[0], strict=True))
    return [(key, assemble(form, names, values)) for key, *values in zip(keys, *columns, strict=True)]
