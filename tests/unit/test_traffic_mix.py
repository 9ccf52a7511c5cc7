"""Counted calls become a mix, which has moved only when tuning would pay."""

import random

import pytest

from enginetune.api.domain import ServedSizes
from enginetune.api.spec import Goal, Inputs, Traffic
from enginetune.api.traffic import has_moved, mix_of


def call(share=1, rows=1, **dims):
    return Traffic(rows=rows, dims=dims, share=share)


@pytest.mark.parametrize("seed", range(5))
def test_a_mix_has_few_sizes_that_were_all_seen_and_another_draw_has_not_moved(seed):
    def draw(dice):
        sizes = [(2 ** dice.randint(0, 3), 32 * dice.randint(2, 40), 32 * dice.randint(2, 40)) for _ in range(3000)]
        return [call(rows=rows, height=height, width=width) for rows, height, width in sizes]

    mix = mix_of(calls := draw(random.Random(seed)), Goal.LATENCY)
    assert len(Inputs(traffic=mix).traffic) <= 8
    assert all(each.replace(share=1) in calls for each in mix)
    assert sum(each.share for each in mix) == pytest.approx(1, abs=0.03)
    assert not has_moved(mix_of(draw(random.Random(seed + 9)), Goal.LATENCY), mix, {})


def test_for_throughput_each_row_counts():
    mix = mix_of([call(1, rows=30, seq=8), call(10, seq=100)], Goal.THROUGHPUT)
    assert mix == [call(0.75, rows=None, seq=8), call(0.25, rows=None, seq=100)]


@pytest.mark.parametrize(
    ("mix", "moved"),
    [
        ([call(seq=24)], False),
        ([call(seq=2)], False),
        ([call(0.9, seq=16), call(0.1, seq=500)], True),
        ([call(rows=16, seq=16)], True),
        ([call(0.9, seq=16), call(0.1, seq=33)], True),
        ([call(0.98, seq=16), call(0.02, seq=33)], False),
    ],
)
def test_what_counts_is_where_the_work_is_and_what_the_original_answers(mix, moved):
    sizes = {"seq": ServedSizes(min=1, tuned_min=1, tuned_max=32)}
    assert has_moved(mix, [call(seq=16)], sizes) is moved
