"""Reads the body of a library function as nodes."""

from __future__ import annotations

from tensorsession._protocol.dtypes import FROM_WIRE, DType
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.attributes import Attributes
from tensorsession_server.engine.contracts import contract_of
from tensorsession_server.engine.graph import check_input_count
from tensorsession_server.engine.nodes import KINDS, Kind, Node, Output, check_wiring, malformed, parse_output

_ROUTING_OUTPUTS = {Kind.SWITCH: ("output_false", "output_true"), Kind.MERGE: ("output", "value_index")}


class Body:
    """A function, with the caller's `attributes` in place of the placeholders for them."""

    def __init__(self, name: str, library: dict[str, bytes], attributes: Attributes) -> None:
        proto = graph_pb2.FunctionDef.FromString(library[name])
        self._name = name
        self._library = library
        self._definitions = {node.name: node for node in proto.node_def}
        self._output_names: dict[str, tuple[str, ...]] = {}
        inputs = proto.signature.input_arg
        self.arguments = [(argument.name, 0) for argument in inputs]
        self.argument_dtypes = tuple(_dtype_of(argument, attributes) for argument in inputs)
        names = {argument.name for argument in inputs}
        if len(names) < len(inputs):
            raise self._malformed("two of its arguments have one name")

        self.nodes: dict[str, Node] = {}
        for node_proto in proto.node_def:
            _substitute(node_proto.attr, attributes)
        for node_proto in proto.node_def:
            node = Node(node_proto, self._parse)
            if node.name in self.nodes or node.name in names:
                raise malformed(node, f"function {quote(name)} has a node or an argument of this name already")
            check_input_count(node)
            self.nodes[node.name] = node
        check_wiring(self.nodes, names)

        self.results = [self._parse(proto.ret.get(output.name, "")) for output in proto.signature.output_arg]
        self.targets = sorted(proto.control_ret.values())
        for source in (*(source for source, _ in self.results), *self.targets):
            if source not in self.nodes and source not in names:
                raise self._malformed(f"it returns {quote(source)}, which is not in its body")

    def _malformed(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"function {quote(self._name)}: {problem}", "MALFORMED_GRAPH")

    def _parse(self, text: str) -> Output:
        """Reads "argument", "node:output_name" or "node:output_name:index"."""
        name, _, rest = text.partition(":")
        output_name, _, index = rest.partition(":")
        if name not in self._definitions:
            if rest not in ("", "0"):
                raise self._malformed(f"{quote(text)} is no argument, and no output of a node in its body")
            return name, 0
        if not rest or rest.isdigit():
            return parse_output(text)
        port = parse_output(f"{name}:{index or 0}")[1]
        source = self._definitions[name]
        names = self._outputs_of(source.op)
        if len(names) < 2:
            return name, port
        if output_name not in names:
            raise self._malformed(f"node {quote(name)} has no output named {quote(output_name)}")
        if contract := contract_of(source.op):
            input_count = sum(not text.startswith("^") for text in source.input)
            return name, contract.first_port(output_name, source.attr, input_count) + port
        return name, names.index(output_name) + port

    def _outputs_of(self, op: str) -> tuple[str, ...]:
        if op in KINDS:
            return _ROUTING_OUTPUTS.get(KINDS[op], ())
        if contract := contract_of(op):
            return contract.kernel.output_names
        if op in self._library and op not in self._output_names:
            signature = graph_pb2.FunctionDef.FromString(self._library[op]).signature
            self._output_names[op] = tuple(output.name for output in signature.output_arg)
        return self._output_names.get(op, ())


def _dtype_of(argument: graph_pb2.OpDef.ArgDef, attributes: Attributes) -> DType | None:
    return FROM_WIRE.get(attributes[argument.type_attr].type if argument.type_attr in attributes else argument.type)


def _substitute(attributes: Attributes, given: Attributes) -> None:
    if not given:
        return
    for value in attributes.values():
        if value.WhichOneof("value") == "placeholder":
            if value.placeholder in given:
                value.CopyFrom(given[value.placeholder])
        else:
            for function in (value.func, *value.list.func):
                _substitute(function.attr, given)
