"""docs/protocol.md stays true."""

import ast
import re
import shutil
import struct
from collections import defaultdict

import grpc
import pytest
from google.protobuf import json_format
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from support.tools import ROOT, require, run_tool
from tensorsession import errors
from tensorsession.v1 import session_pb2
from tensorsession.v1.service_pb2_grpc import SessionServiceStub

PAGE = (ROOT / "docs/protocol.md").read_text()
STATUS_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def candidates(node):
    """A reason follows a message in a call, or has a name of its own."""
    if isinstance(node, ast.Call):
        callee = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        if callee not in ("getattr", "hasattr"):
            for argument in [*node.args[1:], *(each.value for each in node.keywords if each.arg == "reason")]:
                yield callee, argument
    elif isinstance(node, ast.Assign):
        yield "", node.value


def reasons_in_source():
    """Each reason, with the statuses that it is plainly raised with."""
    found = defaultdict(set)
    for path in [*(ROOT / "client").rglob("*.py"), *(ROOT / "server").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            for callee, value in candidates(node):
                text = value.value if isinstance(value, ast.Constant) else None
                if isinstance(text, str) and re.fullmatch(r"(?!TENSORSESSION)[A-Z]+(_[A-Z]+)+", text):
                    found[text] |= {STATUS_NAMES[getattr(errors, callee).code]} if callee in errors.__all__ else set()
    return found


def test_the_tables_have_every_reason_and_its_statuses():
    rows = re.findall(r"(?m)^\| `([A-Z_]+)` \| ([A-Z_, ]+) \|", PAGE.partition("\n## Errors")[2])
    listed = {reason: set(statuses.split(", ")) for reason, statuses in rows}
    found = reasons_in_source()

    assert set(listed) == set(found) - set(STATUS_NAMES.values())
    assert {reason: found[reason] - listed[reason] for reason in listed if found[reason] - listed[reason]} == {}


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:
        yield SessionServiceStub(channel)


def test_the_json_graph_runs_with_no_type_attributes(stub, session):
    request = json_format.Parse(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1], session_pb2.RunRequest())
    request.session_id = session.id
    assert stub.Run(request).outputs[0].tensor_content == struct.pack("<q", 25)


def test_a_reason_is_where_the_page_says(stub, session):
    with pytest.raises(grpc.RpcError) as raised:
        stub.DeleteSessionTensor(session_pb2.DeleteSessionTensorRequest(session_id=session.id, handle="none"))

    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(raised.value).details[0].Unpack(info)
    epoch = stub.GetServerInfo(session_pb2.GetServerInfoRequest()).epoch
    assert (info.domain, info.reason, info.metadata["epoch"]) == ("tensorsession", "UNKNOWN_HANDLE", str(epoch))


def test_the_protocol_check_refuses_a_renumbered_field(tmp_path):
    require("buf")
    for folder in ("protos", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    check, proto = tmp_path / "scripts/check-protocol", tmp_path / "protos/tensorsession/v1/call.proto"
    run_tool(check)
    proto.write_text(proto.read_text().replace("sequence = 2;", "sequence = 22;"))

    for flags in ([], ["--refresh"]):
        refused = run_tool(check, *flags, check=False)
        assert refused.returncode != 0 and "sequence" in refused.stdout
