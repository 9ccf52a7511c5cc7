"""Arrays in GPU memory, on the stand-in for it. tests/gpu has the engines' side of them on a real one."""

import gc
import os

import numpy as np
import pytest

from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.device import cuda
from enginetune.runtime.cuda import array, dlpack, transfer
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.dlpack import GpuTensor, borrow
from enginetune.runtime.refit.weight_map import Weight, WeightMap
from enginetune.runtime.refit.weights import checked
from tests.doubles.foreign_tensor import ForeignTensor
from tests.doubles.host_cuda import HostCuda, install

VALUES = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    array.free_spare_memory()
    install(monkeypatch.setattr, host := HostCuda())
    return host


def placed(values):
    result = GpuArray.empty(values.shape, values.dtype)
    result[()] = values
    return result


class OnHost:
    """Hands a tensor to PyTorch as what it really is here."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **named):
        capsule = self.tensor.__dlpack__(**named)
        assert dlpack.header_of(capsule).device_type == 2
        dlpack.header_of(capsule).device_type = 1
        return capsule


class AsGpu:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        return self.tensor.__dlpack__()


def test_any_view_is_copied_whole():
    random = np.random.default_rng(0)
    cuts = [slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(1), slice(0)]
    for _ in range(300):
        view = VALUES[tuple(cuts[i] for i in random.integers(0, 6, 4))].transpose(random.permutation(4))
        if random.random() < 0.2:
            view = np.broadcast_to(view[:, :1], (view.shape[0], 3 * bool(view.shape[1]), *view.shape[2:]))
        np.testing.assert_array_equal(GpuArray(view.ctypes.data, view.shape, view.dtype, view.strides), view)


def test_cropping_an_axis_takes_one_copy(runtime, monkeypatch):
    whole, copies = placed(VALUES), []
    monkeypatch.setattr(runtime, "cudaMemcpy2DAsync", lambda *given: copies.append(given[4:6]) or (0,))
    whole[:, :, :3].copy()
    assert copies == [(3 * 5 * 4, 2 * 3)]


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[:, np.arange(8) % 3],
        lambda x: np.concatenate([x[:, :, 1:], x[:, :, :0], x], 2),
        lambda x: np.full_like(x, 0, order="C", shape=[3, 7]),
        lambda x: np.full_like(x, 5, order="C", shape=[3, 7]),
    ],
)
def test_it_answers_like_numpy_and_stays_on_the_gpu(operation):
    result = operation(placed(VALUES))
    assert isinstance(result, GpuArray)
    np.testing.assert_array_equal(np.asarray(result), operation(VALUES), strict=True)


def test_pytorch_reads_and_writes_the_same_capsules():
    import torch

    whole = torch.from_numpy(VALUES)
    views = [whole, whole[1, 1:].transpose(0, 2), whole[:, :0], whole[1, 2, 3, 4], whole > 7]
    for view in [*views, whole.half(), whole.to(torch.uint8), whole.long()]:
        borrowed = borrow(AsGpu(view))
        np.testing.assert_array_equal(np.asarray(borrowed), view.numpy(), strict=True)
        torch.testing.assert_close(torch.from_dlpack(OnHost(GpuTensor(borrowed.copy()))), view)
    np.testing.assert_array_equal(np.asarray(borrow(AsGpu(whole.bfloat16())), np.float32), VALUES)


def test_a_tensor_on_another_gpu_is_refused():
    with pytest.raises(BufferError, match=r"on GPU 1, .* CUDA_VISIBLE_DEVICES"):
        borrow(ForeignTensor(VALUES, device=1))


def test_memory_is_used_again_only_after_its_last_reader(runtime):
    output, read = placed(VALUES), []
    pointer, capsule = output.pointer, GpuTensor(output).__dlpack__(stream=77)
    del output
    assert (other := placed(-VALUES)).pointer != pointer
    runtime.late_work[77] = [lambda: read.append(cuda.bytes_at(pointer, VALUES.nbytes, None).tobytes())]
    del capsule
    assert placed(-VALUES).pointer == pointer != other.pointer
    assert read == [VALUES.tobytes()]


def test_memory_that_was_dropped_in_a_reference_cycle_is_whole_when_it_is_used_again(runtime):
    cycle = [placed(VALUES)]
    cycle.append(cycle)
    in_use, pointer = cuda.memory_in_use(), cycle[0].pointer
    del cycle
    gc.collect()
    assert (GpuArray.empty(VALUES.shape, VALUES.dtype).pointer, cuda.memory_in_use()) == (pointer, in_use)


def test_spare_memory_is_freed():
    before = cuda.memory_in_use()
    arrays = [placed(VALUES) for _ in range(5)]
    kept = arrays.pop()
    del arrays
    array.free_spare_memory()
    np.testing.assert_array_equal(kept, VALUES)
    del kept
    assert cuda.memory_in_use() == before


def test_a_large_output_is_not_copied_again_and_pinned_memory_is_bounded():
    stream, downloads = cuda.Stream(), transfer.Downloads()
    tensor = cuda.Buffer.holding((1 << 16,), np.dtype(np.float32))

    def output(value):
        transfer.upload(np.full(tensor.shape, value), tensor, stream)
        target, collect = downloads.target(tensor.shape, tensor.dtype)
        target.queue_copy(GpuArray.of(tensor), stream)
        return collect(tensor.dtype)

    kept = [output(value)[1:] for value in range(7)]
    assert [each.base.flags.owndata for each in kept] == [False] * 4 + [True] * 3
    in_use, address = cuda.memory_in_use(), kept.pop(0).ctypes.data
    kept.append(output(7)[1:])
    assert (cuda.memory_in_use(), kept[-1].ctypes.data) == (in_use, address)
    downloads = tensor = None
    gc.collect()
    assert [set(each) for each in kept] == [{value} for value in range(1, 8)]


def test_a_weight_is_complete_and_contiguous_once_it_has_been_checked(runtime):
    for values in (VALUES, VALUES.transpose(1, 0, 2, 3)):
        weights = WeightMap(weights=[Weight(name="w", dtype="float32", shape=values.shape, slots=[])])
        ((_, tensor),) = checked({"w": ForeignTensor(values)}, weights, DeviceKind.CUDA)
        assert not runtime.late_work
        np.testing.assert_array_equal(GpuArray.of(tensor), values)
    late, other_stream = np.zeros_like(values), cuda.Stream()
    runtime.late_work[other_stream.handle] = [lambda: np.copyto(late, values)]
    ((_, tensor),) = checked({"w": ForeignTensor(late)}, weights, DeviceKind.CUDA)
    np.testing.assert_array_equal(GpuArray.of(tensor), values)
    with pytest.raises(InvalidInputsError, match="Weight 'w' cannot be read on the GPU: it is on GPU 1"):
        checked({"w": ForeignTensor(values, device=1)}, weights, DeviceKind.CUDA)


def test_pinned_memory_that_a_forked_child_may_read_is_not_used_again():
    pool = array.BlockPool(lambda: cuda.PinnedMemory(256), most_spare=4)
    held = pool.take()
    inherited = held.pointer
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del held
    pointers = [pool.take().pointer for _ in range(2)]
    assert pointers[0] == pointers[1] != inherited
