"""The contract of a fixed cache, with compiled programs and the real kernels."""

import pytest

from tests.integration import test_fixed_cache

pytestmark = pytest.mark.usefixtures("shared_programs")


class TestCompiled(test_fixed_cache.FixedCacheContract):
    options = test_fixed_cache.FIXED | {"overlap_launches": "1"}

    @pytest.fixture
    def device(self, gpu, torch):
        return gpu
