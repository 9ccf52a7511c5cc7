"""The contract of a fixed cache, with compiled programs and the real kernels."""

import pytest

from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.messages import Profile
from tests.builders import candidate
from tests.integration import test_fixed_cache

pytestmark = pytest.mark.usefixtures("shared_programs")


class TestCompiled(test_fixed_cache.FixedCacheContract):
    options = test_fixed_cache.FIXED | {"overlap_launches": "1"}

    @pytest.fixture
    def device(self, gpu, torch):
        return gpu

    def test_a_profile_has_the_steps_that_read_a_cache(self, tmp_path, device):
        context = test_fixed_cache.decoder_context(test_fixed_cache.FORMS["grouped, in a window"], tmp_path, device)
        layers = (
            Evaluator(context).profile(Profile(candidate=candidate("fp32", 3, 1, "inductor", **self.options))).layers
        )
        assert any("Attention" in layer.operator for layer in layers)
