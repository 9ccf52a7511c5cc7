"""Copies caches between the model's tensors and the lines of their blocks, on the GPU."""

from collections.abc import Sequence

import torch

from enginetune.backends.caches import Slot
from enginetune.backends.inductor.tensors import from_device
from enginetune.device.tensor import DeviceTensor


def copy_caches(
    tensors: Sequence[tuple[Slot, DeviceTensor]], blocks: Sequence[DeviceTensor], *, pads_left: bool, back: bool
) -> None:
    lines = list(map(from_device, blocks))
    for slot, tensor in tensors:
        whole = from_device(tensor)
        if back and any(len(block) < tensor.shape[slot.token_axis] for block in lines):
            whole.zero_()
        if slot.batch_axis is None:
            rows = whole.movedim(slot.token_axis, 0)[None]
        else:
            rows = whole.movedim((slot.batch_axis, slot.token_axis), (0, 1))
        for row, block in zip(rows, lines, strict=True):
            own = row[len(row) - len(block) :] if pads_left else row[: len(block)]
            stored = block[:, slot.offset : slot.offset + slot.width].view(own.shape)
            (own if back else stored).copy_(stored if back else own)
    if lines[0].is_cuda:
        torch.cuda.current_stream().synchronize()
