"""The contract of a fixed cache, with compiled programs and the real kernels."""

import pytest

from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.cuda import exchange
from enginetune.runtime.inspector import Inspector
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from tests.integration import test_fixed_cache

pytestmark = pytest.mark.usefixtures("shared_programs")


class TestCompiled(test_fixed_cache.FixedCacheContract):
    options = test_fixed_cache.FIXED | {"overlap_launches": "1"}

    @pytest.fixture
    def device(self, gpu, torch):
        return gpu

    def test_a_profile_repeats_a_call_whose_caches_are_still_there(self, tmp_path, device):
        with self.opened(test_fixed_cache.FORMS["grouped, in a window"], tmp_path, device) as (engine, model):
            engine.run(AccuracyCheck(model, Purpose.SEARCH).batches(ShapePoint.OPT, 3)[0].inputs)
            exchange.free_spare_memory()
            layers = Inspector(engine).session.layer_times()
        assert any("Attention" in layer.operator for layer in layers)
