import ctypes

import numpy as np
import pytest
from cuda.bindings import driver

from enginetune.device import cuda
from enginetune.runtime.cuda import capture
from enginetune.runtime.cuda.capture import overlap_launches
from enginetune.runtime.cuda.driver import call, compiled
from enginetune.runtime.cuda.transfer import download, upload

# It lets the next kernel start at once, and takes a millisecond between reading and writing.
SLOW_COUNTER = """
.version 7.8
.target sm_90
.address_size 64
.visible .entry count(.param .u64 target) {
    .reg .u64 address;
    .reg .u32 value;
    griddepcontrol.wait;
    griddepcontrol.launch_dependents;
    ld.param.u64 address, [target];
    ld.global.u32 value, [address];
    nanosleep.u32 1000000;
    add.u32 value, value, 1;
    st.global.u32 [address], value;
    ret;
}
"""


@pytest.mark.parametrize(("waiting", "overlapped"), [("count", 4), ("another", 0)])
def test_only_named_kernels_start_early_and_they_keep_their_order(monkeypatch, gpu, waiting, overlapped):
    if gpu.capability < (9, 0):
        pytest.skip("needs compute capability 9.0")
    stream, total, counts = cuda.Stream(), cuda.Buffer.holding((1,), np.dtype(np.uint32)), []
    monkeypatch.setattr(capture, "overlap_launches", lambda *given: counts.append(overlap_launches(*given)))
    kernel, arguments = compiled(SLOW_COUNTER, "count"), ((total.pointer,), (ctypes.c_uint64,))

    def enqueue():
        for _ in range(5):
            call(driver.cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream.handle, arguments, 0)

    replay = capture.capture(stream, enqueue, overlap={waiting})
    upload(np.zeros(1, np.uint32), total, stream)
    for _ in range(10):
        replay()
    download(total, total, stream)
    stream.wait()
    assert (counts, total.host.tolist()) == ([overlapped], [50])
