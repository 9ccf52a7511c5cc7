"""A model for Triton's Python back end, which loads the engine with enginetune and so keeps every tuned setting."""

from pathlib import Path

from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import BadInputError
from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.spec import DeviceKind
from enginetune.catalog.export.config import HEADER, Config
from enginetune.catalog.export.pbtxt import Word, entries, to_text
from enginetune.catalog.export.tensors import ANY_SIZE, TritonTensor
from enginetune.runtime.stored import LocalEngine
from enginetune.serve.batch_queue import can_batch

ENGINE_FOLDER = "engine"
DIGEST_PARAMETER = "ENGINE_DIGEST"
_ENTRY_POINT = Path(__file__).with_name("model.py")


def python_model(name: str, engines: list[LocalEngine]) -> tuple[Config, dict[str, Path]]:
    """Returns the configuration, and the files by their names in the version's folder."""
    if len(engines) > 1:
        raise BadInputError("--backend python takes one engine. Export each with its --name.")
    engine, record = engines[0], engines[0].record
    signature = record.signature
    obstacle = _why_not_batched(signature)
    batched, rows = obstacle is None, record.batch_size
    # A model that Triton batches can have no input without rows. The engine fills in those that the job fixed.
    inputs = [spec for spec in signature.inputs if not (batched and spec.name in signature.values)]
    message = {
        "name": name,
        "backend": "python",
        "max_batch_size": rows if batched else 0,
        "input": [
            {**_tensor(spec).message(batched), "optional": spec.name in signature.values or None} for spec in inputs
        ],
        "output": [_tensor(spec).message(batched) for spec in signature.outputs],
        # An instance is a process, and processes take turns on a GPU. So one runs all the engine's concurrent calls.
        "instance_group": {
            "count": 1,
            "kind": Word("KIND_MODEL" if record.device.kind is DeviceKind.CUDA else "KIND_CPU"),
        },
        "dynamic_batching": {"preferred_batch_size": [rows]} if batched and rows > 1 else None,
        "parameters": entries({DIGEST_PARAMETER: {"string_value": engine.digest}}),
    }
    warnings = [f"No dynamic batching: {obstacle}. Send {rows} rows a call."] if obstacle and rows > 1 else []
    files = {f"{ENGINE_FOLDER}/{file}": engine.folder / file for file in (*record.files, ENGINE_FILE)}
    config = Config(f"{HEADER}{record.name}.\n{to_text(message)}", [], warnings, None)
    return config, files | {_ENTRY_POINT.name: _ENTRY_POINT}


def _why_not_batched(signature: Signature) -> str | None:
    if not can_batch(signature):
        return "an answer could depend on the other rows of its batch"
    sent = [spec for spec in signature.inputs if spec.name not in signature.values]
    if others := [spec.name for spec in (*sent, *signature.outputs) if spec.batch_axis != 0]:
        return f"Triton needs rows on the first axis of {', '.join(others)}"
    return None


def _tensor(spec: TensorSpec) -> TritonTensor:
    return TritonTensor(
        spec, spec.dtype, tuple(axis if isinstance(axis, int) and axis else ANY_SIZE for axis in spec.shape)
    )
