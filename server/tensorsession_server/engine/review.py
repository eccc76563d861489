"""All that would keep a graph from running, found without running it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument, NotFound, Unimplemented
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.graph import Graph, check_input_count
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Node, blame, malformed
from tensorsession_server.engine.planner import Planner
from tensorsession_server.engine.pruning import called_functions, needed_nodes
from tensorsession_server.engine.support import FILE_OPS, is_supported
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.saved_model_file import CHECKPOINT, Manifest


@dataclass
class Review:
    faults: list[str] = field(default_factory=list)
    # By each op that the server lacks or refuses, its nodes.
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    # The same for each op that needs --files-dir.
    file_ops: dict[str, list[str]] = field(default_factory=dict)


def review(proto: graph_pb2.GraphDef, fetches: Sequence[str] = (), feeds: Sequence[str] = ()) -> Review:
    """Looks at the wiring of the whole graph, and at the ops and attributes that `fetches` need: by default, all."""
    found = Review(list(_wiring_faults(proto)))
    needed = needed_nodes(proto, fetches, feeds) if fetches else list(proto.node)
    functions = {function.signature.name for function in proto.library.function}
    called = ((f"{function.signature.name}/", function.node_def) for function in called_functions(proto, needed))
    for scope, body in (("", needed), *called):
        for node in body:
            if node.op and not is_supported(node.op, functions):
                found.unsupported.setdefault(node.op, []).append(scope + node.name)
            elif node.op in FILE_OPS:
                found.file_ops.setdefault(node.op, []).append(scope + node.name)

    limits = Limits()
    graph = Graph(Account("the graph"), limits)
    try:
        # Attributes and functions can be judged even in a graph that is wired wrongly.
        graph.extend(graph_pb2.GraphDef(library=proto.library, versions=proto.versions), skip_identical=False)
        if not found.faults:
            graph.extend(graph_pb2.GraphDef(node=proto.node), skip_identical=False)
    except Error as error:
        found.faults.append(error.message)
    planner = Planner(graph, limits)
    for node in needed:
        if is_supported(node.op, graph.functions):
            try:
                with contextlib.suppress(Unimplemented):  # it calls a function with an op that is listed above
                    planner.bind_alone(Node(node))
            except KERNEL_ERRORS as error:
                found.faults.append(blame(error, node.name, node.op).message)
    found.faults = list(dict.fromkeys(found.faults))
    return found


def review_saved_model(proto: graph_pb2.GraphDef, manifest: Manifest, folder: Path, signature: str | None) -> Review:
    """Looks at what loading the model and calling one signature, or any, would need."""
    faults, fetches, feeds = [], [step.target for step in manifest.steps], list[str]()
    for name in manifest.signature_names if signature is None else [signature]:
        try:
            endpoint = manifest.endpoint(name)
        except InvalidArgument as error:
            faults.append(f"signature {quote(name)}: {error.message}")
        else:
            fetches += endpoint.fetches.values()
            feeds += endpoint.feeds.values()
    paths = {path for step in manifest.steps for path in step.paths.values()}
    for path in sorted(f"{path}.index" if path == CHECKPOINT else path for path in paths):
        if not os.path.exists(folder / path):
            faults.append(f"the model's folder lacks {quote(path)}")
    try:
        found = review(proto, fetches, feeds) if fetches else Review()
    except NotFound as error:
        found = Review([error.message])
    # A model reads its own folder, with no need of --files-dir.
    return Review(faults + found.faults, found.unsupported)


def _wiring_faults(proto: graph_pb2.GraphDef) -> Iterator[str]:
    """The faults of single nodes, of which `Graph.extend` would name only the first."""
    names, seen = {node.name for node in proto.node}, set()
    for definition in proto.node:
        try:
            node = Node(definition)
            if node.name in seen:
                yield malformed(node, "the graph has a node of this name already").message
            seen.add(node.name)
            for source in node.sources():
                if source not in names:
                    yield malformed(node, f"its input {quote(source)} is not in the graph").message
            check_input_count(node)
        except Error as error:
            yield error.message
