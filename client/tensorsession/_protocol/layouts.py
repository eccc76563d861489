"""An item as Python has it, and as a form with named fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsession._protocol.arguments import text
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


def assemble(form: int, names: Sequence[str], values: Sequence[Any]) -> Any:
    if form == pb.ITEM_FORM_ARRAY:
        return values[0]
    if form == pb.ITEM_FORM_TUPLE:
        return tuple(values)
    if "/" not in "".join(names):
        return dict(zip(names, values, strict=False))
    item: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        *parents, leaf = name.split("/")
        level = item
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return item
