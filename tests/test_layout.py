"""What `lint-imports` cannot say of the tree."""

import graphlib
import re

import grimp
import pytest

from support.tools import ROOT
from tensorsession._protocol import protobuf
from tensorsession._protocol.methods import HELLO, METHODS
from tensorsession_server.resources.queue import Queue
from tensorsession_server.resources.registry import Resource


def test_the_server_imports_only_the_protocol_but_where_it_is_a_client():
    private = re.compile(r"from tensorsession\._(?!protocol\b)|from tensorsession import _(?!_version)")
    importers = [path.name for path in (ROOT / "server").rglob("*.py") if private.search(path.read_text())]
    assert importers == ["peers.py"]


def test_no_import_goes_in_a_circle():
    graph = grimp.build_graph(
        "tensorsession", "tensorsession_server", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_method_table_and_the_typed_messages_agree_with_the_protocol():
    elsewhere = {"session_id", "timeout", "call_id", "epoch"}
    unused = {"local_lane", "express_version", "follows_pace"}
    for method in METHODS:
        binding = protobuf.BINDINGS[method]
        fields = binding.request.DESCRIPTOR.fields_by_name
        assert ("call_id" in fields, "timeout" in fields) == (method.changes_state, method.waits), method.name
        for kind, proto in ((method.request, binding.request), (method.response, binding.response)):
            assert set(kind.__struct_fields__) - elsewhere == set(proto.DESCRIPTOR.fields_by_name) - elsewhere - unused
    assert METHODS[0] is HELLO


def test_a_resource_kind_that_lacks_a_part_fails_at_import():
    with pytest.raises(TypeError, match="'half' lacks capture, restore"):

        class Half(Resource, kind="half"):
            usage = destroy = print

    with pytest.raises(TypeError, match="registered already"):

        class Twin(Queue, kind="queue"):
            pass
