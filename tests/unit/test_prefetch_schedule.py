"""Which memory is fetched ahead, given the addresses in each kernel's arguments."""

from enginetune.runtime.cuda.prefetch import MOST_SPANS, schedule

CACHE = 32_000
ACTIVATIONS = {900_000: 10**6, 950_000: 10**6}


def layers(count, size):
    """A first two kernels without weights, then one for each weight. The weights fill one allocation."""
    return [ACTIVATIONS] * 2 + [ACTIVATIONS | {index * size: count * size} for index in range(count)]


def test_weights_are_fetched_once_in_groups_that_set_off_before_their_readers():
    assert schedule(layers(5, 600), CACHE) == [
        (0, [range(600), range(600, 1200)]),
        (2, [range(1200, 1800), range(1800, 2400)]),
        (4, [range(2400, 3000)]),
    ]


def test_a_span_ends_with_its_allocation():
    assert schedule([{}, {}, {0: 100}, {500: 550}], CACHE) == [(0, [range(100), range(500, 550)])]


def test_what_the_cache_cannot_hold_is_left_out():
    assert schedule([{}, {}, {0: CACHE}, {CACHE: CACHE + 10}], CACHE) == [(1, [range(CACHE, CACHE + 10)])]


def test_a_group_has_no_more_spans_than_the_kernel_takes():
    assert [len(spans) for _, spans in schedule(layers(MOST_SPANS + 3, 1), CACHE)] == [MOST_SPANS, 3]


def test_a_graph_without_weights_fetches_nothing():
    assert schedule([], CACHE) == schedule([ACTIVATIONS] * 9, CACHE) == []
