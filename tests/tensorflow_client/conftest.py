import pytest


@pytest.fixture
def address(server):
    return f"grpc://{server.target}"


@pytest.fixture
def fresh_graph():
    with pytest.importorskip("tensorflow").Graph().as_default() as graph:
        yield graph


@pytest.fixture
def remote(address, fresh_graph):
    """TensorFlow's own client, with its graph as the default."""
    with pytest.importorskip("tensorflow").compat.v1.Session(address, fresh_graph) as session:
        yield session


@pytest.fixture(params=["frames", "functions"])
def control_flow(request):
    """Has loops and conditionals built each way: of Switch and Merge, and of While and If."""
    tf = pytest.importorskip("tensorflow").compat.v1
    if request.param == "frames":
        tf.disable_control_flow_v2()
    yield
    tf.enable_control_flow_v2()


@pytest.fixture
def both(remote):
    from support.beside_tensorflow import beside

    with beside(remote) as pair:
        yield pair
