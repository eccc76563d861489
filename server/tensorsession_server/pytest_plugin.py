"""The fixture that installing tensorsession gives to pytest.

Every pytest run in the environment loads this module. It lies here because importing anything from the client's
package would load NumPy and gRPC.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tensorsession import Session


@pytest.fixture
def ts_session() -> Iterator[Session]:
    """A tensorsession Session on a new, empty server, which ends with the test. Others can connect to its `target`."""
    import tensorsession

    with tensorsession.connect() as session:
        yield session
