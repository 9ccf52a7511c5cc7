"""Another library's tensor on the stand-in for a GPU."""

import numpy as np

from enginetune.device import cuda


class ForeignTensor:
    """Its values arrive only in the order of the stream that it was handed to."""

    def __init__(self, array, device=0):
        self._values, self._device, self.shape, self.dtype = array, device, array.shape, array.dtype

    def __dlpack_device__(self):
        return 2, self._device

    def __dlpack__(self, *, stream):
        memory = np.zeros_like(self._values)
        cuda.runtime.late_work.setdefault(stream, []).append(lambda: np.copyto(memory, self._values))
        return memory.__dlpack__()
