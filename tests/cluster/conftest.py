import pytest

from support.shards import RunningShards


@pytest.fixture
def server(shards):
    return shards


@pytest.fixture(params=["auto", "unary"], ids=["direct", "forwarded"])
def transport(request):
    return request.param


@pytest.fixture
def start_shards():
    started = []

    def start(*flags, count=3, **options):
        started.append(RunningShards(count, *flags, **options))
        return started[-1]

    yield start
    for running in started:
        running.stop()
