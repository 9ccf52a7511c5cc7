"""Runs the original model in true fp32: ONNX Runtime's CPU provider, with no rewriting of the graph.

A model that rounds its activations to int8 is the exception. There the last bit of a sum decides a step, and the layers
after it spread that. So its answers are those of the runtime's default rewrites, with which its users run it.
"""

import json
import re
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from enginetune.api.errors import InvalidModelError
from enginetune.model import limits
from enginetune.model.loading.tidy import all_nodes
from enginetune.model.prepared import Arrays, arrays_digest

_ANSWERS_KEPT = 3
_SOURCE_PLACE = re.compile(r"\S*/onnxruntime/\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?")
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:|Non-zero status code returned "
)


class RunError(Exception):
    """The model does not run on these inputs. The caller knows where they came from, and so what to advise."""


class Reference:
    """A session that runs the original model in true fp32."""

    def __init__(self, model: onnx.ModelProto, path: Path, scratch: Path) -> None:
        """Saves `model` at `path`, beside its weights, and loads it."""
        self.model, self._path, self._scratch = model, path, scratch
        path.write_bytes(model.SerializeToString())
        options = ort.SessionOptions()
        if not _rounds_to_int8(model):
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_mem_reuse = False  # It would take axes of one name for equal, which the probes must find out.
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / "profile")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without VNNI, the faster int8 kernels overflow.
        options.add_session_config_entry("session.x64quantprecision", "1")
        # Random operators then draw the same numbers each time that the model is prepared.
        ort.set_seed(0)
        try:
            self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:  # The runtime's errors have no common base.
            raise InvalidModelError(_why_not_loaded(_plain(error), model)) from None
        self._outputs = [value.name for value in model.graph.output]
        self._answers: dict[bytes, Arrays] = {}
        self.bytes_written = 0
        """The bytes that the nodes wrote in the first run: a measure of cost that, unlike time, never varies."""

    def of_graph(self, other: onnx.ModelProto) -> "Reference":
        """Returns a session for another graph that reads the same weights, such as some of the model's nodes."""
        path = self._path.with_name("other.onnx")
        try:
            return Reference(other, path, self._scratch)
        finally:
            path.unlink()

    def run(self, inputs: Arrays) -> Arrays:
        """Runs the model. The answers to the first few calls are kept, since several checks start from those."""
        key = arrays_digest(inputs)
        outputs = self._answers.get(key) or self.run_again(inputs)
        if len(self._answers) < _ANSWERS_KEPT:
            self._answers[key] = outputs
        return outputs

    def run_again(self, inputs: Arrays) -> Arrays:
        options = ort.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(limits.MAX_RUN_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            outputs = self._session.run(self._outputs, inputs, options)
        except Exception as error:
            too_long = f"one call took longer than the limit of {limits.MAX_RUN_SECONDS} s"
            raise RunError(too_long if options.terminate else _plain(error)) from None
        finally:
            timer.cancel()
        if not self.bytes_written:
            events = json.loads(Path(self._session.end_profiling()).read_text("latin-1"), strict=False)
            self.bytes_written = 1 + sum(int(event.get("args", {}).get("output_size", 0)) for event in events)
        return {name: np.asarray(output) for name, output in zip(self._outputs, outputs, strict=True)}


def _rounds_to_int8(model: onnx.ModelProto) -> bool:
    types = {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in model.graph.initializer}
    quantizes = any(node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") for node in all_nodes(model))
    return quantizes and not any(name.startswith("FLOAT8") for name in types)


def _plain(error: Exception) -> str:
    text = _SOURCE_PLACE.sub("", _BOILERPLATE.sub("", " ".join(str(error).split())))
    text = re.sub(r"while running (\w+) node. Name:'(.*?)' Status Message:", r"the \1 node \2 reports:", text)
    return text.strip().rstrip(".")[:600]


def _why_not_loaded(cause: str, model: onnx.ModelProto) -> str:
    runtime = f"ONNX Runtime {ort.__version__}"
    if match := re.search(r"IR version: (\d+), max supported IR version: (\d+)", cause):
        return (
            f"The model has IR version {match[1]}, but {runtime} supports up to {match[2]}. "
            f"Export it with an older onnx package, or set its ir_version to {match[2]}."
        )
    if match := re.search(r"Opset (\d+) is under development.* domain (\S+) is till opset (\d+)", cause):
        return (
            f"The model has opset {match[1]} of {match[2]}, but {runtime} supports up to {match[3]}. "
            f"Export it with opset {match[3]} or lower."
        )
    if match := re.search(r"(\S*):(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)", cause):
        operator = match[2] or match[3]
        if node := next((node for node in all_nodes(model) if node.op_type == operator), None):
            return (
                f"The node {node.name} uses the custom operator {node.domain or 'ai.onnx'}::{operator}, which "
                f"{runtime} lacks, so there is nothing to check an engine against. Export it with standard operators."
            )
    lacks_kernel = "Could not find an implementation" in cause
    advice = "Export it in fp32, or with an earlier opset" if lacks_kernel else "Check it with onnx.checker.check_model"
    return f"{runtime} cannot load the model on a CPU: {cause}. {advice}."
