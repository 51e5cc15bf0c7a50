import sys

import pytest

from remat.testing import assert_compiles


@pytest.fixture
def compiles():
    """A list that grows by one each time that XLA compiles anything."""
    with assert_compiles(sys.maxsize) as seen:
        yield seen
