"""A session's graph. It only grows, and each addition is checked whole before any of it is kept."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.attributes import Attributes
from tensorsession_server.engine.contracts import contract_of
from tensorsession_server.engine.nodes import KINDS, Kind, Node, check_wiring, malformed
from tensorsession_server.kernels import work
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account

# What Python spends on a node and its binding, beside the bytes of its NodeDef.
_NODE_OVERHEAD = 800
_CHARGE_STEP = 1024**2
# The least inputs, whether there may be more, and the outputs if their count is fixed.
_ARITY = {
    Kind.SWITCH: (2, False, 2),
    Kind.MERGE: (1, True, 2),
    Kind.ENTER: (1, False, 1),
    Kind.EXIT: (1, False, 1),
    Kind.NEXT_ITERATION: (1, False, 1),
    Kind.CALL: (0, True, None),
    Kind.BRANCH: (1, True, None),
    Kind.WHILE: (0, True, None),
}


def check_input_count(node: Node) -> None:
    if node.op in KINDS:
        least, variadic, _ = _ARITY[KINDS[node.op]]
    elif contract := contract_of(node.op):
        least, variadic = contract.fixed_inputs, contract.variadic
    else:
        return
    if len(node.inputs) < least or (len(node.inputs) > least and not variadic):
        wanted = f"{least} or more" if variadic else least
        raise malformed(node, f"its number of inputs must be {wanted}, but is {len(node.inputs)}")


def check_port(consumer: Node, source: str, port: int, count: int) -> None:
    if port >= count:
        raise malformed(consumer, f"it reads output {port} of {quote(source)}, whose output count is {count}")


def output_count(node: Node) -> int | None:
    """None if it takes a plan to tell."""
    if node.op in KINDS:
        return _ARITY[KINDS[node.op]][2]
    if contract := contract_of(node.op):
        attributes: Attributes = node.proto().attr if contract.returns_list else {}
        with contextlib.suppress(Error):
            return contract.output_count(attributes, len(node.inputs))
    return None


def _known_fields(function: bytes) -> bytes:
    """TensorFlow's client sends its whole library each time, with the maps that we do not declare in any order."""
    proto = graph_pb2.FunctionDef.FromString(function)
    proto.DiscardUnknownFields()
    return proto.SerializeToString(deterministic=True)


@dataclass
class Addition:
    nodes: dict[str, Node] = field(default_factory=dict)
    functions: dict[str, bytes] = field(default_factory=dict)
    node_count: int = 0


class Graph:
    def __init__(self, account: Account, limits: Limits) -> None:
        self.nodes: dict[str, Node] = {}
        self.functions: dict[str, bytes] = {}  # serialized, like the nodes
        self.node_count = 0
        self.size = 0
        self.producer = 0
        self._charged = 0
        self._account = account
        self._limits = limits

    def extend(self, proto: graph_pb2.GraphDef, *, skip_identical: bool) -> Addition:
        addition = Addition()
        self._read_functions(proto.library, addition)
        self._read_nodes(proto, addition, skip_identical)
        check_wiring(addition.nodes, self.nodes)
        self._check_arity(addition.nodes)
        encoded = [*(node.encoded for node in addition.nodes.values()), *addition.functions.values()]
        self.grow(sum(map(len, encoded)) + _NODE_OVERHEAD * (addition.node_count + len(addition.functions)))
        work.on_loop(lambda: self._add(addition, proto.versions.producer))  # so that a snapshot has all or none
        return addition

    def _add(self, addition: Addition, producer: int) -> None:
        self.nodes.update(addition.nodes)
        self.functions.update(addition.functions)
        self.node_count += addition.node_count
        self.producer = self.producer or producer

    def retract(self, addition: Addition) -> None:
        """Undoes the last `extend`, but for its charge, which `shrink_to` gives back."""
        for name in addition.nodes:
            del self.nodes[name]
        for name in addition.functions:
            del self.functions[name]
        self.node_count -= addition.node_count

    def grow(self, size: int) -> None:
        """Counts more bytes as the graph's, or refuses them."""
        if self.size + size > self._limits.max_graph_size:
            raise ResourceExhausted(
                f"the graph would take {format_bytes(self.size + size)}, and the most is "
                f"{format_bytes(self._limits.max_graph_size)}; feed large constants, or raise --max-graph-size",
                "GRAPH_LIMIT",
            )
        if (lack := self.size + size - self._charged) > 0:
            # A thread takes more than it needs, so as not to ask the event loop for each constant.
            if work.is_off_loop() and self._account.available() > lack + 16 * _CHARGE_STEP:
                lack += _CHARGE_STEP
            work.on_loop(lambda: self._account.charge(lack))
            self._charged += lack
        self.size += size

    def shrink_to(self, size: int) -> None:
        self.size = size
        work.on_loop(self.settle)

    def settle(self) -> None:
        """Refunds what it was charged and does not use."""
        self._account.refund(self._charged - self.size)
        self._charged = self.size

    def clear(self) -> None:
        self.shrink_to(0)
        self.nodes.clear()
        self.functions.clear()
        self.node_count = 0

    def proto(self) -> graph_pb2.GraphDef:
        proto = graph_pb2.GraphDef()
        for node in self.nodes.values():
            proto.node.add().MergeFromString(node.encoded)
        for function in self.functions.values():
            proto.library.function.add().MergeFromString(function)
        if self.producer:
            proto.versions.producer = self.producer
        return proto

    def _read_functions(self, library: graph_pb2.FunctionDefLibrary, addition: Addition) -> None:
        for function in library.function:
            name, encoded = function.signature.name, function.SerializeToString(deterministic=True)
            known = self.functions.get(name) or addition.functions.get(name)
            if not name or name in KINDS or contract_of(name):
                raise InvalidArgument(f"a function needs a name that no op has, not {quote(name)}", "MALFORMED_GRAPH")
            if known is None:
                self._count(addition, len(function.node_def))
                addition.functions[name] = encoded
            elif known != encoded and _known_fields(known) != _known_fields(encoded):
                raise InvalidArgument(f"the graph has a different function named {quote(name)}", "MALFORMED_GRAPH")

    def _read_nodes(self, proto: graph_pb2.GraphDef, addition: Addition, skip_identical: bool) -> None:
        for node in map(Node, proto.node):
            known = self.nodes.get(node.name) or addition.nodes.get(node.name)
            if known is None:
                self._count(addition, 1)
                addition.nodes[node.name] = node
            elif not skip_identical or known.encoded != node.encoded:
                raise malformed(node, "the graph has a node of this name already")

    def _count(self, addition: Addition, nodes: int) -> None:
        addition.node_count += nodes
        if self.node_count + addition.node_count > self._limits.max_graph_nodes:
            raise ResourceExhausted(
                f"the graph would have over {self._limits.max_graph_nodes} nodes; reuse nodes, start a new session, "
                "or raise --max-graph-nodes",
                "GRAPH_LIMIT",
            )

    def _check_arity(self, new: dict[str, Node]) -> None:
        nodes: Mapping[str, Node] = ChainMap(new, self.nodes)
        counts: dict[str, int | None] = {}
        for node in new.values():
            check_input_count(node)
            for source, port in node.inputs:
                if source not in counts:
                    counts[source] = output_count(nodes[source])
                if (count := counts[source]) is not None:
                    check_port(node, source, port, count)
