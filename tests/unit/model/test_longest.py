"""The probe for a model's longest input."""

import pytest

from enginetune.model.loading.longest import longest_size


@pytest.mark.parametrize(("limit", "most_runs"), [(12, 2), (77, 12), (512, 8), (514, 18), (1500, 19), (10**6, 9)])
def test_a_limit_is_found_in_few_runs_and_none_far_beyond_it(limit, most_runs):
    tried = []
    found = longest_size(lambda size: tried.append(size) or size <= limit, 12, 3000)
    assert found == min(limit, 3000)
    assert len(tried) <= most_runs
    assert max(tried) <= 2 * found
