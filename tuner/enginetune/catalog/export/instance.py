"""Answers Triton's requests with an engine. It runs inside Triton's Python back end, and can be imported only there."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from enginetune.api.errors import InvalidInputsError
from enginetune.catalog.export.python import DIGEST_PARAMETER, ENGINE_FOLDER
from enginetune.device.tensor import dense_strides
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.loading import load
from enginetune.runtime.rows import run_joined
from enginetune.serve.warm_up import warm_up


class TritonPythonModel:
    """A model instance: one engine, with a thread for each of its concurrent calls.

    Tensors cross by DLPack, since the NumPy conversions of Triton 2.51 are wrong with NumPy 2.
    """

    def initialize(self, args: dict[str, str]) -> None:
        sys.unraisablehook = _report_unraisable
        digest = json.loads(args["model_config"])["parameters"][DIGEST_PARAMETER]["string_value"]
        self._engine = load(Path(args["model_repository"], args["model_version"], ENGINE_FOLDER), digest=digest)
        self._scalars = {spec.name for spec in self._engine.signature.inputs if not spec.shape}
        try:
            warm_up(self._engine)
        except Exception as error:
            triton.Logger.log_warn(f"{args['model_name']} is not warmed up, since it fails on made-up inputs: {error}")
        self._lanes = ThreadPoolExecutor(self._engine.concurrency)
        self._spare_lanes = threading.Semaphore(self._engine.concurrency - 1)

    def execute(self, requests: list[Any]) -> None:
        """Starts a batch, and returns once a lane is free. Until then Triton goes on filling the next batch."""
        senders = [request.get_response_sender() for request in requests]
        self._lanes.submit(self._answer, [self._inputs(request) for request in requests], senders)
        self._spare_lanes.acquire()

    def finalize(self) -> None:
        self._lanes.shutdown()
        self._engine.close()

    def _inputs(self, request: Any) -> Arrays:
        # Copied, since runtimes count on aligned, writable memory.
        arrays = {tensor.name(): np.from_dlpack(tensor).copy() for tensor in request.inputs()}
        return {name: array.reshape(()) if name in self._scalars else array for name, array in arrays.items()}

    def _answer(self, calls: list[Arrays], senders: list[Any]) -> None:
        try:
            for sender, response in zip(senders, self._responses(calls), strict=True):
                sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        finally:
            self._spare_lanes.release()

    def _responses(self, calls: list[Arrays]) -> list[Any]:
        """Runs a batch. A batch that fails is halved, until the calls at fault are alone."""
        try:
            return [_response(outputs) for outputs in run_joined(self._engine.run, self._engine.signature, calls)]
        except Exception as error:
            if len(calls) == 1:
                is_bad_input = isinstance(error, InvalidInputsError)
                code = triton.TritonError.INVALID_ARG if is_bad_input else triton.TritonError.INTERNAL
                return [triton.InferenceResponse(error=triton.TritonError(str(error), code))]
        half = len(calls) // 2
        return self._responses(calls[:half]) + self._responses(calls[half:])


def _response(outputs: Arrays) -> Any:
    return triton.InferenceResponse([triton.Tensor.from_dlpack(name, _packed(each)) for name, each in outputs.items()])


def _packed(array: Array) -> Array:
    """Returns the array with an axis, and with the strides that Triton expects even of an empty one."""
    array = np.require(np.atleast_1d(array), requirements=["C", "W"])
    strides = dense_strides(array.shape, array.dtype)
    return np.lib.stride_tricks.as_strided(array, strides=strides)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Hides NumPy's complaint, for each output, of the name by which Triton marks a DLPack capsule as used."""
    if "PyCapsule_GetPointer" not in str(event.exc_value):
        sys.__unraisablehook__(event)
