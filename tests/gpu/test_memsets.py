import ctypes

import numpy as np
import pytest
from cuda.bindings import driver, runtime

from enginetune.device import cuda
from enginetune.runtime.cuda import capture
from enginetune.runtime.cuda.capture import replace_memsets
from enginetune.runtime.cuda.driver import call, compiled
from enginetune.runtime.cuda.transfer import download, upload


@pytest.mark.parametrize(
    ("value", "size", "allocates", "replaced"),
    [*((0, size, False, 2) for size in (1, 4, 257, 4096)), (0, 5000, False, 0), (7, 4, False, 0), (0, 4, True, 0)],
)
def test_a_replayed_memset_keeps_its_bytes_and_its_place_in_the_order(monkeypatch, value, size, allocates, replaced):
    stream, counts = cuda.Stream(), []
    source, target = (cuda.Buffer.holding((2**24,), np.dtype(np.uint8)) for _ in range(2))
    expected = np.full(source.shape, 255, np.uint8)
    upload(expected, source, stream)
    stream.wait()
    monkeypatch.setattr(capture, "replace_memsets", lambda graph: counts.append(replace_memsets(graph)))
    last = len(expected) - size - 8

    def enqueue():
        if allocates:
            runtime.cudaFreeAsync(runtime.cudaMallocAsync(256, stream.handle)[1], stream.handle)
        runtime.cudaMemsetAsync(source.pointer + 3, value, size, stream.handle)
        stream.copy(target.pointer, source.pointer, source.nbytes)
        runtime.cudaMemsetAsync(target.pointer + last, value, size, stream.handle)

    capture.capture(stream, enqueue)()
    download(target, target, stream)
    stream.wait()

    expected[3 : 3 + size] = expected[last : last + size] = value
    assert counts == [replaced]
    assert np.array_equal(target.host, expected)


SLOW_WRITER = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry slow(.param .u64 target) {
    .reg .u64 address;
    nanosleep.u32 1000000;
    ld.param.u64 address, [target];
    st.u16 [address], 0xffff;
    ret;
}
"""


def test_a_memset_that_starts_early_waits_for_the_kernel_before_it():
    stream, target = cuda.Stream(), cuda.Buffer.holding((2,), np.dtype(np.uint8))
    slow, arguments = compiled(SLOW_WRITER, "slow"), ((target.pointer,), (ctypes.c_uint64,))

    def enqueue():
        call(driver.cuLaunchKernel, slow, 1, 1, 1, 1, 1, 1, 0, stream.handle, arguments, 0)
        runtime.cudaMemsetAsync(target.pointer, 0, 1, stream.handle)

    replay = capture.capture(stream, enqueue)
    for _ in range(20):
        replay()
        download(target, target, stream)
        stream.wait()
        assert target.host.tolist() == [0, 255]
