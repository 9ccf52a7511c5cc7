"""The choice of the size at which a call runs, and the timing of a mix of sizes."""

from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginetune.api.signature import Size
from enginetune.api.spec import Goal
from enginetune.runtime.dispatch import Dispatcher
from enginetune.tuning.measure import timing


def size(rows, seq):
    return Size(rows=rows, dims={"seq": seq})


VARIANTS = [size(32, 512), size(8, 64), size(1, 64), size(1, 16)]


@pytest.mark.parametrize(
    ("dispatcher", "call", "expected"),
    [
        (Dispatcher(None, VARIANTS, {"seq"}), size(1, 3), size(1, 16)),
        (Dispatcher(None, VARIANTS, {"seq"}), size(1, 40), size(1, 64)),
        (Dispatcher(None, VARIANTS, {"seq"}), size(5, 50), size(8, 64)),
        (Dispatcher(None, VARIANTS, {"seq"}), size(1, 512), size(1, 512)),
        (Dispatcher(None, VARIANTS), size(1, 40), size(1, 40)),
        (Dispatcher(None, VARIANTS), size(5, 64), size(8, 64)),
        (Dispatcher(8, VARIANTS[1:2], {"seq"}), size(1, 40), size(8, 64)),
        (Dispatcher(8), size(1, 40), size(8, 40)),
    ],
)
def test_a_call_gets_the_smallest_variant_that_wastes_little_or_else_its_own_size(dispatcher, call, expected):
    assert dispatcher.dispatch(call) == expected


SIZES = st.builds(size, st.integers(1, 32), st.integers(0, 512))


@given(SIZES, st.lists(SIZES, max_size=8), st.booleans())
def test_no_call_is_cut_and_no_axis_is_padded_without_leave(call, variants, may_pad):
    chosen = Dispatcher(None, variants, {"seq"} if may_pad else ()).dispatch(call)
    assert chosen in (call, *variants)
    assert chosen.rows >= call.rows
    assert chosen.dims["seq"] >= call.dims["seq"] if may_pad else chosen.dims == call.dims


@pytest.mark.parametrize(("goal", "rare", "cost", "p99"), [("latency", 0.1, 3, 21), ("throughput", 0.005, 1.062, 1)])
def test_a_mix_weighs_each_size_by_its_share(monkeypatch, goal, rare, cost, p99):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(ms, rows, **fields):
        def call():
            now[0] += ms / 1000

        return timing.Workload(lambda: nullcontext([call]), rows, **fields)

    mix = taking(1, 1, share=1 - rare, others=[taking(21, 8, share=rare)], decides_p99=True)
    result = timing.measure(mix, Goal(goal), seconds=1)
    assert (result.cost(Goal(goal)), result.p99, result.latency_ms.p50) == pytest.approx((cost, p99, 1), rel=0.002)
