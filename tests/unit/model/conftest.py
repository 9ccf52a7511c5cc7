import pytest

from tests.preparing import Preparer


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)
