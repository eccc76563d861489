"""Finding a server, and what a person types and reads."""

import os
import pickle
import select
import socket
import subprocess
import sys

import numpy as np
import pytest

import tensorsession as ts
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
        process = session._client._embedded._process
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


def test_a_server_with_no_lane_is_reached_by_the_stream_unless_the_lane_was_demanded(start_server):
    target = start_server("--no-local-lane").target
    with ts.connect(target) as session:
        assert session.transport == "stream"
    with pytest.raises(errors.FailedPrecondition, match="transport='auto'"):
        ts.connect(target, transport="local")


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
    for thing in (session, session.staging_map(), session.tensor_array("float32")):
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
