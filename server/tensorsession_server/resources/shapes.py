"""Shapes that are known in part. None is any rank, and a None within is any length."""

from __future__ import annotations

from typing import TypeAlias, TypeGuard

from tensorsession.errors import InvalidArgument

PartialShape: TypeAlias = tuple[int | None, ...] | None


def is_known(shape: PartialShape) -> TypeGuard[tuple[int, ...]]:
    return shape is not None and None not in shape


def compatible(first: PartialShape, second: PartialShape) -> bool:
    if first is None or second is None or first == second:
        return True
    return len(first) == len(second) and all(
        one is None or other is None or one == other for one, other in zip(first, second, strict=True)
    )


def merge(first: PartialShape, second: PartialShape) -> PartialShape:
    """All that two descriptions of the same elements say about their shape."""
    if first is None or first == second:
        return second
    if second is None:
        return first
    if not compatible(first, second):
        raise InvalidArgument(f"the element shapes {describe(first)} and {describe(second)} disagree")
    return tuple(other if one is None else one for one, other in zip(first, second, strict=True))


def describe(shape: PartialShape) -> str:
    return "unknown" if shape is None else str(shape)
