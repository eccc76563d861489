import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def folder(files_server):
    """An empty folder within --files-dir."""
    return Path(tempfile.mkdtemp(dir=files_server.directory))


@pytest.fixture(autouse=True)
def fresh_graph():
    with pytest.importorskip("tensorflow").Graph().as_default() as graph:
        yield graph


@pytest.fixture
def connect(files_server):
    """Opens a session of TensorFlow's own client, with variables and tables of its own."""
    tf = pytest.importorskip("tensorflow").compat.v1
    return lambda server=files_server: tf.Session(
        f"grpc://{server.target}", config=tf.ConfigProto(isolate_session_state=True)
    )


@pytest.fixture
def remote(connect):
    with connect() as session:
        yield session


@pytest.fixture
def local():
    with pytest.importorskip("tensorflow").compat.v1.Session() as session:
        yield session


@pytest.fixture
def same(local, remote):
    """Requires that fetches give the same values, or the same status, here as in TensorFlow. Returns them."""
    tensorflow = pytest.importorskip("tensorflow")

    def outcome(session, fetches):
        try:
            values = session.run(fetches)
        except tensorflow.errors.OpError as error:
            return type(error)
        return tensorflow.nest.map_structure(lambda each: each.tolist() if hasattr(each, "tolist") else each, values)

    def compare(fetches):
        expected = outcome(local, fetches)
        assert outcome(remote, fetches) == expected
        return expected

    return compare
