"""Turns expressions into nodes, and remembers which of them a session has.

A node's name is a digest of its op, attributes and inputs, so an expression that is built again has the same nodes.
Hidden feeds, unnamed placeholders and stateful ops are numbered in the order in which the walk meets them.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from tensorsession._graph.value import Node, Value
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import GraphDef


class _Definition(NamedTuple):
    digest: str
    template: bytes
    inputs: list[str]


class Lowered:
    """The nodes that some values need. It keeps none of them alive, so that a handle in one can be collected."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots = [weakref.ref(root) for root in roots]
        self.definitions: dict[str, _Definition] = {}
        self.names: dict[int, str] = {}  # by the node's id
        self.hidden_feeds: list[tuple[str, weakref.ref[Node]]] = []
        self.named: list[weakref.ref[Value]] = []
        self.sent_to: object = None
        self._numbered: set[int] = set()  # nodes whose names depend on the order of the walk
        self._distinct = 0
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            node, inputs_done = stack.pop()
            if id(node) in self.names:
                continue
            if inputs_done:
                self._add(node)
            else:
                stack.append((node, True))
                stack.extend((value._node, False) for value in reversed(node.inputs + node.after))

    def name_of(self, value: Value) -> str | None:
        name = self.names.get(id(value._node))
        return f"{name}:{value._output}" if name and value._output else name

    def _add(self, node: Node) -> None:
        inputs = [str(self.name_of(value)) for value in node.inputs]
        inputs += [f"^{self.names[id(value._node)]}" for value in node.after]
        self._distinct += node.distinct
        described = f"{self._distinct if node.distinct else 0} {' '.join(inputs)} ".encode() + node.template
        digest = hashlib.blake2b(described, digest_size=8).hexdigest()
        numbered = node.distinct or any(id(value._node) in self._numbered for value in node.inputs + node.after)
        if numbered:
            self._numbered.add(id(node))
        name = node.name if node.name and not numbered else f"{node.name or node.op}/{digest}"
        if name in self.definitions and self.definitions[name].digest != digest:
            raise InvalidArgument(f"two different values are named {name!r}; give one of them another name")
        self.names[id(node)] = name
        self.definitions[name] = _Definition(digest, node.template, inputs)
        self.named += [weakref.ref(value) for value in node.inputs if value._node.name]
        if node.feed is not None:
            self.hidden_feeds.append((name, weakref.ref(node)))


def lower(roots: Sequence[Node]) -> Lowered:
    """Costs nothing if these same nodes were the last to be lowered with the first of them."""
    lowered: Lowered | None = roots[0].lowered
    if lowered is None or [root() for root in lowered.roots] != list(roots):
        lowered = roots[0].lowered = Lowered(roots)
    return lowered


class SentNodes:
    """What one session is known to have."""

    def __init__(self) -> None:
        # The values that were given names, so that a run can fetch or feed them by name.
        self.by_name: weakref.WeakValueDictionary[str, Value] = weakref.WeakValueDictionary()
        self.epoch = 0
        self._digests: dict[str, str] = {}
        self._token = object()

    def forget(self, epoch: int) -> None:
        """For a server that has restarted, and may have gone back to a snapshot."""
        self.epoch, self._digests, self._token = epoch, {}, object()

    def missing(self, lowered: Lowered) -> GraphDef | None:
        if lowered.sent_to is self._token:
            return None
        graph = GraphDef()
        for name, definition in lowered.definitions.items():
            if self._digests.get(name) != definition.digest:
                graph.node.add(name=name, input=definition.inputs).MergeFromString(definition.template)
        return graph if graph.node else None

    def mark_sent(self, lowered: Lowered, roots: Sequence[Value]) -> None:
        if lowered.sent_to is self._token:
            return
        self._digests.update({name: definition.digest for name, definition in lowered.definitions.items()})
        for value in (*(reference() for reference in lowered.named), *roots):
            if value is not None and value._node.name:
                self.by_name[f"{value._node.name}:{value._output}"] = value
        lowered.sent_to = self._token

    def resolve(self, name: str) -> Value | str:
        """The value that has this name, if this process still has it. Else the server will know."""
        value = self.by_name.get(name if ":" in name else f"{name}:0") if self.by_name else None
        return name if value is None else value
