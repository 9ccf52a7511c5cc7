"""A stand-in for ONNX Runtime's CUDA provider: its CPU provider, on the memory and the streams of HostCuda."""

import numpy as np

from enginetune.backends.onnxruntime.sessions import CpuSession
from enginetune.device import cuda


def _array(tensor):
    return cuda.bytes_at(tensor.pointer, tensor.nbytes, tensor).view(tensor.dtype).reshape(tensor.shape)


class HostSession:
    def __init__(self, request, stream):
        self._session, self._stream = CpuSession(request), stream
        self.input_types, self.notes = self._session.input_types, []

    def run(self, inputs):
        cuda.runtime.cudaStreamSynchronize(self._stream)
        results = self._session.run({name: _array(tensor) for name, tensor in inputs.items()})
        outputs = {name: cuda.Buffer.holding(array.shape, array.dtype) for name, array in results.items()}
        for name, array in results.items():
            np.copyto(_array(outputs[name]), array)
        return outputs

    def bind(self, inputs, outputs):
        def work():
            for name, array in self._session.run({name: _array(tensor) for name, tensor in inputs.items()}).items():
                np.copyto(_array(outputs[name]), array)

        return lambda: cuda.runtime.launch(work, self._stream)
