"""Binds the nodes that a run needs, and the functions that they call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from tensorsession._text import quote
from tensorsession.errors import Error, InvalidArgument, NotFound, ResourceExhausted, Unimplemented
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine import calls
from tensorsession_server.engine.attributes import FUNCTION, FUNCTIONS, Attributes
from tensorsession_server.engine.contracts import contract_of
from tensorsession_server.engine.functions import Body
from tensorsession_server.engine.graph import Graph
from tensorsession_server.engine.layout import Layout, too_deep
from tensorsession_server.engine.nodes import KINDS, Kind, Node, Output, blame
from tensorsession_server.engine.operations import KernelCall, Operation, Routing
from tensorsession_server.engine.program import Function, Program
from tensorsession_server.engine.support import is_supported, unimplemented
from tensorsession_server.limits import Limits

# What Python spends on a node of a function, each time that the function is bound.
_BODY_NODE_BYTES = 2000
# Planning and running recurse by function, so Python's stack bounds the depth, whatever the flag says.
_MAX_DEPTH = 100


class Planner:
    """Keeps each binding, so that plans share them, and a constant is decoded once."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph = graph
        self._limits = limits
        self._max_depth = min(limits.max_nesting, _MAX_DEPTH)
        self._operations: dict[str, Operation] = {}
        # With its height, each function that keeps no state by node name, and so can serve every call site.
        self._shared_functions: dict[bytes, tuple[Function, int]] = {}
        self._body_nodes = 0
        self._named_nodes = 0
        self._callers: list[str] = []
        self._deepest = 0
        self._missing: dict[str, str] = {}

    def checkpoint(self) -> tuple[int, int, int, int]:
        return len(self._operations), len(self._shared_functions), self._body_nodes, self._graph.size

    def roll_back(self, checkpoint: tuple[int, int, int, int]) -> None:
        """Forgets what was bound since the checkpoint, and refunds all that the graph was charged since."""
        operations, functions, self._body_nodes, size = checkpoint
        while len(self._operations) > operations:
            self._operations.popitem()
        while len(self._shared_functions) > functions:
            self._shared_functions.popitem()
        self._graph.shrink_to(size)

    def program(self, feeds: Sequence[Output], fetches: Sequence[Output], targets: Sequence[str]) -> Program:
        self._missing = {}
        try:
            return self._lay_out(Layout(self._graph.nodes, feeds, fetches, targets), "")
        except Unimplemented:
            raise unimplemented(self._missing) from None

    def _lay_out(self, layout: Layout, scope: str) -> Program:
        operations: dict[str, Operation] = {} if scope else self._operations
        complete = True
        failure = None
        # It goes on past an error, so as to report all missing ops together, and before anything else.
        for node in layout.needed:
            if node.name in operations:
                continue
            if not is_supported(node.op, self._graph.functions):
                self._missing.setdefault(node.op, scope + node.name)
                complete = False
            elif failure is None:
                try:
                    operations[node.name] = self._bind(node, scope + node.name)
                except Unimplemented:
                    complete = False
                except Error as error:
                    failure = blame(error, scope + node.name, node.op)
        if not complete:
            raise Unimplemented
        if failure is not None:
            raise failure
        return layout.program(operations, len(self._callers), self._max_depth)

    def _bind(self, node: Node, name: str) -> Operation:
        attributes, op, input_count = node.proto().attr, node.op, len(node.inputs)
        if contract := contract_of(op):
            self._named_nodes += "node_name" in contract.supplied
            return KernelCall(name, contract, attributes, input_count, self._graph)
        if op not in KINDS:
            function = self._function(graph_pb2.NameAttrList(name=op, attr=attributes), f"{name}/")
            return calls.Call(name, op, function, input_count)
        functions = functools.partial(self._functions, name, attributes)
        if KINDS[op] is Kind.CALL:
            return calls.Call(name, op, self._function(FUNCTION.read(attributes, "f"), f"{name}/"), input_count)
        if KINDS[op] is Kind.WHILE:
            condition, body = functions("cond", "body")
            return calls.While(name, op, condition, body, input_count)
        if op.endswith("If"):
            return calls.Branch(name, op, functions("then_branch", "else_branch"), input_count)
        if op.endswith("Case"):
            return calls.Branch(name, op, functions(), input_count)
        return Routing(name, op, attributes)

    def _functions(self, caller: str, attributes: Attributes, *names: str) -> list[Function]:
        """The functions in these attributes, or with none given, the branches of a Case."""
        references = {name: FUNCTION.read(attributes, name) for name in names} or {
            f"branch{index}": reference for index, reference in enumerate(FUNCTIONS.read(attributes, "branches"))
        }
        functions = []
        for role, reference in references.items():
            with contextlib.suppress(Unimplemented):  # so that the others' missing ops are found too
                functions.append(self._function(reference, f"{caller}/{role}/"))
        if len(functions) < len(references):
            raise Unimplemented
        return functions

    def _function(self, reference: graph_pb2.NameAttrList, scope: str) -> Function:
        name = reference.name
        if name not in self._graph.functions:
            raise NotFound(f"function {quote(name)} is not in the graph's library", "UNKNOWN_FUNCTION")
        if name in self._callers:
            raise InvalidArgument(
                f"function {quote(name)} is recursive, which is not supported; use a loop", "MALFORMED_GRAPH"
            )
        key = reference.SerializeToString(deterministic=True)
        function, height = self._shared_functions.get(key, (None, 1))
        depth = len(self._callers)
        if depth + height > self._max_depth:
            raise too_deep(self._max_depth)
        if function is None:
            named_before, deepest_before, self._deepest = self._named_nodes, self._deepest, depth + 1
            function = self._instantiate(reference, scope)
            height, self._deepest = self._deepest - depth, deepest_before
            if self._named_nodes == named_before:
                self._shared_functions[key] = function, height
        self._deepest = max(self._deepest, depth + height)
        return function

    def _instantiate(self, reference: graph_pb2.NameAttrList, scope: str) -> Function:
        body = Body(reference.name, self._graph.functions, reference.attr)
        self._body_nodes += len(body.nodes)
        if self._body_nodes > self._limits.max_graph_nodes:
            raise ResourceExhausted(
                f"the graph's function calls expand to over {self._limits.max_graph_nodes} nodes; make fewer calls, "
                "or raise --max-graph-nodes",
                "GRAPH_LIMIT",
            )
        self._graph.grow(sum(_BODY_NODE_BYTES + len(scope) + len(node.encoded) for node in body.nodes.values()))
        effects = [node.name for node in body.nodes.values() if _has_effects(node.op)]
        self._callers.append(reference.name)
        try:
            program = self._lay_out(Layout(body.nodes, body.arguments, body.results, body.targets + effects), scope)
        finally:
            self._callers.pop()
        return Function(reference.name, program, body.argument_dtypes)


def _has_effects(op: str) -> bool:
    """Whether a node in a function runs though nothing needs it."""
    contract = contract_of(op)
    return contract.stateful if contract else op in ("StatefulPartitionedCall", "If", "Case", "While")
