import pytest

from tests.preparing import Preparer


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
