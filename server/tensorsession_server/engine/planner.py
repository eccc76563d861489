"""Binds the nodes that a run needs, and the functions that they call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, NotFound, ResourceExhausted, Unimplemented
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine import calls
from tensorsession_server.engine.attributes import FUNCTION, FUNCTIONS
from tensorsession_server.engine.contracts import contract_of
from tensorsession_server.engine.functions import Body
from tensorsession_server.engine.graph import Graph
from tensorsession_server.engine.layout import Layout, too_deep
from tensorsession_server.engine.nodes import KERNEL_ERRORS, KINDS, Kind, Node, Output, blame
from tensorsession_server.engine.operations import KernelCall, Operation, Routing
from tensorsession_server.engine.program import Function, Program
from tensorsession_server.engine.support import is_supported, unimplemented
from tensorsession_server.limits import DEEPEST_NESTING, Limits

# What Python spends on a node of a function, each time that the function is bound.
_BODY_NODE_BYTES = 2000
# Planning holds up the event loop, so a few functions that each call the next twice must not unfold without end.
_EXPANSION_FACTOR = 10
_EXPANSION_ALLOWANCE = 20_000

# A node's name, with the outputs that are needed if only some are.
_Key: TypeAlias = str | tuple[str, tuple[int, ...]]


class _Call(NamedTuple):
    """A place where a function is called."""

    reference: graph_pb2.NameAttrList
    # What the names of its nodes start with.
    scope: str
    # The results that are needed. None is all of them, and all of its effects too.
    ports: tuple[int, ...] | None = None


class Planner:
    """Keeps each binding, so that plans share them, and a constant is decoded once."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph = graph
        self._max_depth = min(limits.max_nesting, DEEPEST_NESTING)
        self._operations: dict[_Key, Operation] = {}
        # Those that keep no state by node name, and so can serve every call site.
        self._shared_functions: dict[tuple[bytes, tuple[int, ...] | None], Function] = {}
        self._named_nodes = 0
        # While a plan is made: the functions being bound, the nodes that they may yet add, and the ops that we lack.
        self._callers: list[str] = []
        self._room = 0
        self._missing: dict[str, str] = {}

    def checkpoint(self) -> tuple[int, int, int]:
        return len(self._operations), len(self._shared_functions), self._graph.size

    def roll_back(self, checkpoint: tuple[int, int, int]) -> None:
        """Forgets what was bound since the checkpoint, and refunds all that the graph was charged since."""
        operations, functions, size = checkpoint
        while len(self._operations) > operations:
            self._operations.popitem()
        while len(self._shared_functions) > functions:
            self._shared_functions.popitem()
        self._graph.shrink_to(size)

    def program(
        self, nodes: Mapping[str, Node], feeds: Sequence[Output], fetches: Sequence[Output], targets: Sequence[str]
    ) -> Program:
        self._missing = {}
        self._room = _EXPANSION_ALLOWANCE + _EXPANSION_FACTOR * self._graph.node_count
        try:
            return self._lay_out(Layout(nodes, feeds, fetches, targets), "", self._operations)
        except Unimplemented:
            raise unimplemented(self._missing) from None

    def bind_alone(self, node: Node) -> None:
        """Raises what a plan would for this node's attributes, and for the functions that it calls."""
        self._room = _EXPANSION_ALLOWANCE + _EXPANSION_FACTOR * self._graph.node_count
        self._bind(node, node.name, None)

    def _lay_out(self, layout: Layout, scope: str, bound: dict[_Key, Operation]) -> Program:
        operations: dict[str, Operation] = {}
        complete = True
        failure = None
        # It goes on past an error, so as to report all missing ops together, and before anything else.
        for node in layout.needed:
            ports = layout.used_ports(node.name) if _is_pruned_by_output(node) else None
            key = node.name if ports is None else (node.name, ports)
            if key in bound:
                operations[node.name] = bound[key]
            elif not is_supported(node.op, self._graph.functions):
                self._missing.setdefault(node.op, scope + node.name)
                self._find_missing_within(node, scope + node.name)
                complete = False
            elif failure is None:
                try:
                    operations[node.name] = bound[key] = self._bind(node, scope + node.name, ports)
                except Unimplemented:
                    complete = False
                except KERNEL_ERRORS as error:
                    failure = blame(error, scope + node.name, node.op)
        if not complete:
            raise Unimplemented
        if failure is not None:
            raise failure
        return layout.program(operations, self._max_depth)

    def _find_missing_within(self, node: Node, name: str) -> None:
        """Notes what the functions of an op that we lack would need."""
        for role, value in node.proto().attr.items():
            for reference in (value.func, *value.list.func):
                if reference.name:
                    with contextlib.suppress(*KERNEL_ERRORS):
                        self._function(_Call(reference, f"{name}/{role}/"))

    def _bind(self, node: Node, name: str, ports: tuple[int, ...] | None) -> Operation:
        attributes, op, input_count = node.proto().attr, node.op, len(node.inputs)
        if contract := contract_of(op):
            self._named_nodes += "node_name" in contract.supplied
            operation = KernelCall(name, contract, attributes, input_count, self._graph)
            if keywords := contract.function_attributes:
                given = self._functions(
                    [_Call(FUNCTION.read(attributes, each), f"{name}/{each}/") for each in keywords]
                )
                callbacks = dict(zip(keywords, map(calls.Callback, given), strict=True))
                operation.function = functools.partial(operation.function, **callbacks)
                operation.depth = 1 + max(function.program.depth for function in given)
            return operation
        kind = KINDS.get(op)
        if kind is None or kind is Kind.CALL:
            reference = FUNCTION.read(attributes, "f") if kind else graph_pb2.NameAttrList(name=op, attr=attributes)
            return calls.Call(name, op, self._function(_Call(reference, f"{name}/")), input_count)
        if kind is not Kind.WHILE and kind is not Kind.BRANCH:
            return Routing(name, op, attributes)
        if op.endswith("Case"):
            references = {f"branch{index}": each for index, each in enumerate(FUNCTIONS.read(attributes, "branches"))}
        else:
            roles = ("cond", "body") if kind is Kind.WHILE else ("then_branch", "else_branch")
            references = {role: FUNCTION.read(attributes, role) for role in roles}
        functions = self._functions([_Call(each, f"{name}/{role}/", ports) for role, each in references.items()])
        if kind is Kind.WHILE:
            return calls.While(name, op, functions[0], functions[1], input_count)
        return calls.Branch(name, op, functions, input_count, ports)

    def _functions(self, sites: list[_Call]) -> list[Function]:
        functions = []
        for call in sites:
            with contextlib.suppress(Unimplemented):  # so that the others' missing ops are found too
                functions.append(self._function(call))
        if len(functions) < len(sites):
            raise Unimplemented
        return functions

    def _function(self, call: _Call) -> Function:
        name = call.reference.name
        if name not in self._graph.functions:
            raise NotFound(f"function {quote(name)} is not in the graph's library", "UNKNOWN_FUNCTION")
        if name in self._callers:
            raise InvalidArgument(
                f"function {quote(name)} is recursive, which is not supported; use a loop", "MALFORMED_GRAPH"
            )
        if len(self._callers) >= self._max_depth:
            raise too_deep(self._max_depth)
        key = call.reference.SerializeToString(deterministic=True), call.ports
        function = self._shared_functions.get(key)
        if function is None:
            named_before = self._named_nodes
            function = self._instantiate(call)
            if self._named_nodes == named_before:
                self._shared_functions[key] = function
        return function

    def _instantiate(self, call: _Call) -> Function:
        name = call.reference.name
        body = Body(name, self._graph.functions, call.reference.attr)
        self._room -= len(body.nodes)
        if self._room < 0:
            raise ResourceExhausted(
                f"the run's function calls expand to over {_EXPANSION_FACTOR} times the graph's nodes, since each call "
                "of a function with state has a copy of its own; call it in a loop",
                "GRAPH_LIMIT",
            )
        self._graph.grow(sum(_BODY_NODE_BYTES + len(call.scope) + len(node.encoded) for node in body.nodes.values()))
        if call.ports is None:
            results = body.results
            targets = body.targets + [node.name for node in body.nodes.values() if _has_effects(node.op)]
        elif max(call.ports) < len(body.results):
            results, targets = [body.results[port] for port in call.ports], []
        else:
            raise InvalidArgument(f"function {quote(name)} has no result {max(call.ports)}", "MALFORMED_GRAPH")
        self._callers.append(name)
        try:
            program = self._lay_out(Layout(body.nodes, body.arguments, results, targets), call.scope, {})
        finally:
            self._callers.pop()
        return Function(name, program, body.argument_dtypes)


def _is_pruned_by_output(node: Node) -> bool:
    """TensorFlow turns such a node into Switches and Merges, of which only those that are needed run."""
    if KINDS.get(node.op) is not Kind.BRANCH:
        return False
    attributes = node.proto().attr
    return "_lower_using_switch_merge" in attributes and attributes["_lower_using_switch_merge"].b


def _has_effects(op: str) -> bool:
    """Whether a node in a function runs though nothing needs it."""
    contract = contract_of(op)
    return contract.stateful if contract else op in ("StatefulPartitionedCall", "If", "Case", "While")
