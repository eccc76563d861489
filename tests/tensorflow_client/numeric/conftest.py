import pytest


@pytest.fixture
def both(remote):
    from support.beside_tensorflow import beside

    with beside(remote) as pair:
        yield pair
