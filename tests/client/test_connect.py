"""Finding a server, and what a person types and reads."""

import contextlib
import os
import pickle
import select
import socket
import subprocess
import sys

import numpy as np
import pytest

import tensorsession as ts
from support.proxy import Proxy
from support.servers import run_cli
from tensorsession import errors


@pytest.fixture
def vacant():
    """The port of a socket of the test's own, which does not listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_with_no_server_the_error_says_how_to_start_one(vacant):
    with pytest.raises(errors.Unavailable, match=rf"127.0.0.1:{vacant}.*`tensorsession serve`") as caught:
        ts.connect(f"127.0.0.1:{vacant}", timeout=0.1)
    assert caught.value.reason == "NO_SERVER"


def test_the_embedded_server_dies_with_a_killed_parent():
    program = "import tensorsession as ts; s = ts.connect(); print(s.get(s.put(7)), flush=True); s.staging_map().pop()"
    # The server inherits standard error, so that pipe ends only when both processes have.
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline().strip() == b"7"
        finally:
            parent.kill()
        while True:
            assert select.select([parent.stderr], [], [], 30)[0], "the server outlived its parent"
            if not os.read(parent.stderr.fileno(), 4096):
                break


def test_the_embedded_server_ends_when_its_session_is_closed():
    with ts.connect() as session:
        process = session._client.lifetime._embedded._process
        assert session.stats().sessions == 1
    assert process.poll() == 0
    with pytest.raises(errors.NotFound, match="closed"):
        session.stats()


@pytest.mark.parametrize("typed", ["{}", ":{}", " LocalHost:{}\r\n", "grpc://127.0.0.1:{}/", "TCP://localhost:{}"])
def test_an_address_is_read_as_typed(server, typed):
    with ts.connect(typed.format(server.target.rpartition(":")[2])) as session:
        assert session.stats().sessions >= 1


@pytest.mark.parametrize("typed", ["", "localhost:", "localhost:port", "localhost:65536", "http://localhost:1", "a b"])
def test_what_is_no_address_is_refused_with_an_example(typed):
    with pytest.raises(errors.InvalidArgument, match="localhost:8470"):
        ts.connect(typed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transport": "pigeon"}, "transport"),
        ({"lease": "1h"}, "lease"),
        ({"lease": 0}, "lease"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_option_is_named(server, options, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        ts.connect(server.target, **options)


@pytest.mark.parametrize(
    ("flags", "best", "missing"),
    [
        (["--no-local-lane"], "tcp", {"local": "NO_LOCAL_LANE"}),
        (["--no-direct"], "local", {"tcp": "NO_DIRECT_PORT"}),
        (["--no-local-lane", "--no-direct"], "stream", {"local": "NO_LOCAL_LANE", "tcp": "NO_DIRECT_PORT"}),
    ],
)
def test_auto_takes_the_best_transport_that_there_is_and_another_insists(start_server, flags, best, missing):
    server = start_server(*flags)
    assert ("direct" in server.announcement) == ("tcp" not in missing)
    with ts.connect(server.target) as session:
        assert session.transport == best
    for transport, reason in missing.items():
        with pytest.raises(errors.FailedPrecondition, match="transport='auto'") as caught:
            ts.connect(server.target, transport=transport)
        assert caught.value.reason == reason


@pytest.mark.parametrize("port", ["refuses", "drops", "is silent", "is another server's"])
def test_auto_uses_the_stream_if_only_the_grpc_port_can_be_reached(start_server, server, port):
    hidden = start_server("--no-local-lane")
    direct = "127.0.0.2", int(hidden.announcement["direct"].rpartition(":")[2])
    with Proxy(hidden.target, direct=server.announcement["direct"]) as proxy, contextlib.ExitStack() as stack:
        if port == "is another server's":
            proxy._listen(direct[1], lambda: server.announcement["direct"])
        elif port != "refuses":
            stack.enter_context(socket.create_server(direct, backlog=0 if port == "drops" else 8))
        if port == "drops":  # as a full backlog does
            stack.enter_context(socket.create_connection(direct))
        with ts.connect(proxy.target, timeout=None) as session:  # a wait for the port would have no end
            assert (session.transport, session.get(session.put(3))) == ("stream", 3)
        with pytest.raises(errors.FailedPrecondition, match=f"{direct[1]}"):
            ts.connect(proxy.target, transport="tcp", timeout=0)


def test_the_direct_port_is_where_it_is_asked_to_be_and_is_guarded_like_the_other(start_server):
    server = start_server("--direct-listen", "127.0.0.3:0")
    assert server.announcement["direct"].startswith("127.0.0.3:")
    with ts.connect(server.target, transport="tcp") as session:
        assert session.transport == "tcp"
    in_use = run_cli("serve", "--listen", "127.0.0.1:0", "--direct-listen", server.announcement["direct"])
    assert in_use.returncode == 1 and "choose another with --direct-listen" in in_use.stderr
    exposed = run_cli("serve", "--listen", "127.0.0.1:0", "--direct-listen", "0.0.0.0:0")
    assert exposed.returncode == 2 and "--allow-unauthenticated" in exposed.stderr


@pytest.mark.parametrize(
    ("typed", "size"),
    [("2GiB", 2 << 30), (" 1.5 gb ", 15 * 10**8), ("4k", 4000), ("1_000", 1000), ("1\xa0MiB", 1 << 20), (1e6, 10**6)],
)
def test_a_size_is_read_as_typed(session, typed, size):
    assert session.staging_map(memory_limit=typed).stats().memory_limit == size


@pytest.mark.parametrize("typed", ["", "lots", "1,5GB", "-1MB", "2 GiBs", "99999999TiB", -1, 0.5])
def test_what_is_no_size_is_refused(session, typed):
    with pytest.raises(errors.InvalidArgument, match=r"is not a size|memory_limit"):
        session.staging_map(memory_limit=typed)


@pytest.mark.parametrize("name", errors.__all__)
def test_an_error_pickles_whole(name):
    for error in (getattr(errors, name)("it failed", "SOME_REASON"), getattr(errors, name)()):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.reason, copy.code) == (type(error), error.message, error.reason, error.code)


def test_what_cannot_be_pickled_says_what_to_pass(session):
    for thing in (session, session.tensor_array("float32")):
        with pytest.raises(TypeError, match="session_id"):
            pickle.dumps(thing)


def test_a_repr_says_what_and_where_but_not_the_whole_session_id(session):
    handle = session.put(np.zeros((2, 3), np.float32))
    expected = [
        (session, ["ts.Session", session.target, session.transport]),
        (handle, ["ts.Handle", "float32", "(2, 3)", session.target]),
        (session.staging_map(shared_name="jobs", capacity=4), ["ts.StagingMap", "'jobs'", "capacity=4"]),
        (session.tensor_array("int8"), ["ts.TensorArray", "int8"]),
        (ts.placeholder("string", name="words"), ["ts.Value", "Placeholder", "'words'", "string"]),
        (ts.Tensor.allocate("bfloat16", [2]), ["ts.Tensor", "bfloat16", "(2,)"]),
        (session.run([handle + 1], trace=True), ["RunResult", "outputs"]),
    ]
    for thing, parts in expected:
        assert all(part in repr(thing) for part in parts), repr(thing)
        assert session.id not in repr(thing)
    session.close()
    assert "closed" in repr(session)
