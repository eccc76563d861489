"""An immutable, sparse sequence of tensors. A changed copy shares all but a few small nodes with the original."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.elements import ENTRY_OVERHEAD

_BITS = 5
WIDTH = 1 << _BITS
_MASK = WIDTH - 1
_EMPTY: list[Any] = [None] * WIDTH


class Tensors(NamedTuple):
    """A tree whose nodes have 32 slots. An index or a whole branch that is unset holds None, and costs nothing."""

    length: int = 0
    nbytes: int = 0
    set_count: int = 0
    root: list[Any] | None = None
    # The bits of an index that lie below the root's.
    shift: int = 0

    @property
    def footprint(self) -> int:
        """The bytes that a copy of every tensor would take, with Python's own."""
        return self.nbytes + ENTRY_OVERHEAD * self.set_count

    def get(self, index: int) -> Array | None:
        if index >> self.shift >= WIDTH:
            return None
        node: Any = self.root
        shift = self.shift
        while shift >= 0 and node is not None:
            node = node[index >> shift & _MASK]
            shift -= _BITS
        tensor: Array | None = node
        return tensor

    def items(self) -> Iterator[tuple[int, Array]]:
        """The tensors that are set, after their indices, in order."""
        branches = [(0, self.shift, self.root)] if self.root else []
        while branches:
            start, shift, node = branches.pop()
            children = [(start + (slot << shift), child) for slot, child in enumerate(node) if child is not None]
            if shift:
                branches.extend((index, shift - _BITS, child) for index, child in reversed(children))
            else:
                yield from children

    def updated(self, length: int, changes: Iterable[tuple[int, Array | None]] = ()) -> Tensors:
        """A copy of that length, with these changes. They must unset whatever a shorter length cuts off."""
        root = self.root.copy() if self.root else [None] * WIDTH
        top, nbytes, set_count = self.shift, self.nbytes, self.set_count
        unshared = {id(root)}
        for index, tensor in changes:
            while index >> top >= WIDTH:
                root, top = [root] + [None] * _MASK, top + _BITS
                unshared.add(id(root))
            node: list[Any] = root
            for shift in range(top, 0, -_BITS):
                slot = index >> shift & _MASK
                child = node[slot]
                if id(child) not in unshared:
                    child = node[slot] = child.copy() if child else [None] * WIDTH
                    unshared.add(id(child))
                node = child
            old, node[index & _MASK] = node[index & _MASK], tensor
            nbytes += (0 if tensor is None else size_of(tensor)) - (0 if old is None else size_of(old))
            set_count += (tensor is not None) - (old is not None)
        return Tensors(length, nbytes, set_count, root, top)

    def run_before(self, stop: int) -> list[Any]:
        """What lies before that index in the same leaf."""
        node: Any = self.root if stop - 1 >> self.shift < WIDTH else None
        shift = self.shift
        while shift and node is not None:
            node = node[stop - 1 >> shift & _MASK]
            shift -= _BITS
        run: list[Any] = (node or _EMPTY)[: (stop - 1 & _MASK) + 1]
        return run

    def with_run(self, length: int, start: int, run: Sequence[Array | None], growth: int, added: int) -> Tensors:
        """`updated`, for neighbours in one leaf, which add `growth` to `nbytes` and `added` to `set_count`."""
        node = root = (self.root or _EMPTY).copy()
        shift = top = self.shift
        while start >> top >= WIDTH:
            node = root = [root, *_EMPTY[1:]]
            shift = top = top + _BITS
        while shift:
            parent, slot = node, start >> shift & _MASK
            node = parent[slot] = (parent[slot] or _EMPTY).copy()
            shift -= _BITS
        node[start & _MASK : (start & _MASK) + len(run)] = run
        return Tensors(length, self.nbytes + growth, self.set_count + added, root, top)

    def with_item(self, length: int, index: int, tensor: Array) -> Tensors:
        old = self.get(index)
        growth = size_of(tensor) - (0 if old is None else size_of(old))
        return self.with_run(length, index, (tensor,), growth, old is None)
