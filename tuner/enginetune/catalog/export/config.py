"""An engine's config.pbtxt, and what to know when serving it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from enginetune.api.domain import size_range
from enginetune.api.engine import StoredEngine
from enginetune.api.errors import BadInputError
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import USE_PYTHON, Translation
from enginetune.backends.options.shared import PIN_DIMENSIONS, STREAMS
from enginetune.backends.registry import backend
from enginetune.catalog.export.pbtxt import Message, Word, entries, to_text
from enginetune.catalog.export.tensors import ANY_SIZE, Interface, full_shape, is_compiled, largest_bytes, shape_of
from enginetune.catalog.rules.regression import sizes_at
from enginetune.runtime.loading import candidate_of

HEADER = "# From the engine "
_MIB = 2**20
_DEFAULT_CUDA_POOL = 64 * _MIB
_DEFAULT_PINNED_POOL = 256 * _MIB


@dataclass(frozen=True)
class Config:
    """A config.pbtxt, with the server's flags and the warnings that go with it."""

    text: str
    server_flags: list[str]
    warnings: list[str]
    pool_bytes: int | None
    """On a GPU: what the tensors of the calls in flight need of Triton's CUDA memory pool."""


def translate(record: StoredEngine) -> Translation:
    result = backend(record.backend).for_triton(record)
    if STREAMS.is_set_in(record.options):
        result.cannot(
            STREAMS.name,
            STREAMS.value_in(record.options),
            "Each part of the batch becomes a call to an instance of its own",
        )
    for name, values in record.domain.values.items():
        ends = " to ".join("any" if end is None else f"{end:.4g}" for end in (values.min, values.max))
        result.warnings.append(f"Triton has no guard, so keep {name} within what was checked: {ends}.")
    if result.cuda_graphs and record.calls.variants and record.calls.padding:
        axes = ", ".join(record.calls.padding)
        result.warnings.append(f"Triton does not pad {axes}, so only calls of a graph_spec's size get a CUDA graph.")
    return result


def configure(name: str, record: StoredEngine, interface: Interface, files_by_gpu: Mapping[str, str]) -> Config:
    candidate, options = candidate_of(record), translate(record)
    rows, instances = candidate.rows_per_run, candidate.concurrency * candidate.streams
    on_gpu, batched = record.device.kind is DeviceKind.CUDA, interface.batched
    _check_shapes(record, interface, options)
    message = {
        "name": name,
        "backend": str(record.backend),
        "default_model_filename": options.model_filename,
        "max_batch_size": rows if batched else 0,
        "input": [tensor.message(batched) for tensor in interface.inputs],
        "output": [tensor.message(batched) for tensor in interface.outputs],
        "instance_group": {"count": instances, "kind": Word("KIND_GPU" if on_gpu else "KIND_CPU")},
        "dynamic_batching": {"preferred_batch_size": [rows]} if batched and rows > 1 else None,
        "cc_model_filenames": entries(files_by_gpu),
        "optimization": _optimization(record, interface, options) or None,
        "parameters": entries({key: {"string_value": value} for key, value in options.parameters.items()}),
    }
    warnings, flags, pool = [*options.warnings, *_interface_warnings(record, interface)], options.server_flags, None
    if on_gpu:
        # Each instance has one call running, while the tensors of the next are gathered.
        pool = _MIB * math.ceil(2 * instances * sum(largest_bytes(t, record) for t in interface.tensors) / _MIB)
        flags = [*flags, f"--cuda-memory-pool-byte-size=0:{max(pool, _DEFAULT_CUDA_POOL)}"]
        flags += [f"--pinned-memory-pool-byte-size={pool}"] if pool > _DEFAULT_PINNED_POOL else []
        if unknown := [t.spec.name for t in interface.outputs if ANY_SIZE in shape_of(t.spec, record, "max")]:
            warnings.append(f"The size of {', '.join(unknown)} is not known in advance: add it to the memory pool.")
    return Config(f"{HEADER}{record.name}.\n{to_text(message)}", flags, warnings, pool)


def _check_shapes(record: StoredEngine, interface: Interface, options: Translation) -> None:
    title = backend(record.backend).title
    for tensor in interface.tensors:
        if 0 in tensor.dims or not (tensor.dims or options.takes_scalars):
            what = "has an axis of size 0" if tensor.dims else "has no axes"
            raise BadInputError(f"Triton's back end for {title} refuses {tensor.spec.name}, which {what}. {USE_PYTHON}")


def _optimization(record: StoredEngine, interface: Interface, options: Translation) -> Message:
    found: dict[str, object] = {}
    if options.level is not None:
        found["graph"] = {"level": options.level}
    if options.provider:
        accelerator = {"name": "cuda", "parameters": entries(options.provider)}
        found["execution_accelerators"] = {"gpu_execution_accelerator": accelerator}
    if options.cuda_graphs:
        found["cuda"] = {"graphs": True, "graph_spec": _graph_specs(record, interface)}
    return found


def _graph_specs(record: StoredEngine, interface: Interface) -> list[Message]:
    """Returns the calls to capture. Triton replays a graph only for the very shapes that it was captured with."""
    batched, full = interface.batched, candidate_of(record).rows_per_run
    calls = [(full, sizes_at(record, shape)) for shape in ("opt", "min", "max")]
    calls += [(min(each.rows, full) if batched else full, each.dims) for each in record.calls.variants or []]
    specs: list[Message] = []
    for rows, sizes in calls:
        inputs = {t.spec.name: {"dim": full_shape(t.spec, record, sizes)[batched:]} for t in interface.inputs}
        if (spec := {"batch_size": rows if batched else 0, "input": entries(inputs)}) not in specs:
            specs.append(spec)
    return specs


def _interface_warnings(record: StoredEngine, interface: Interface) -> list[str]:
    warnings, rows = [*interface.warnings], candidate_of(record).rows_per_run
    if record.signature.batch_dim and not interface.batched:
        if not interface.rows_are_independent:
            warnings.append("No dynamic batching: values decide an output's shape, so a neighbour could change it.")
        elif is_compiled(record) and rows == 1:
            warnings.append("No dynamic batching: the plan was tuned for batches of one.")
        elif PIN_DIMENSIONS.is_set_in(record.options):
            warnings.append(
                f"No dynamic batching: {PIN_DIMENSIONS.name}=1 fixed the batch at {rows}, and Triton cannot pad. "
                f"To get it, tune with --option {record.backend}.{PIN_DIMENSIONS.name}=0."
            )
        else:
            warnings.append(f"No dynamic batching: not every tensor has the batch first. Send {rows} rows a call.")
    changed = [tensor for tensor in interface.tensors if tensor.dtype != tensor.spec.dtype]
    if narrowed := [tensor.spec.name for tensor in changed if tensor.spec.dtype != "float64"]:
        verb = "may be" if is_compiled(record) else "are"
        warnings.append(f"These {verb} FP16 where the original has FP32, so clients convert: {', '.join(narrowed)}.")
    if doubles := [tensor.spec.name for tensor in changed if tensor.spec.dtype == "float64"]:
        warnings.append(f"These are FP32 where the original has FP64, so clients convert: {', '.join(doubles)}.")
    for axis, sizes in record.domain.sizes.items():
        if sizes.needs_original:
            warnings.append(
                f"Triton takes {axis} only at {size_range(sizes.tuned_min, sizes.tuned_max)}, as it was built."
            )
    if record.calls.index_limits and record.device.kind is DeviceKind.CUDA:
        limits = ", ".join(f"{name} below {limit}" for name, limit in record.calls.index_limits.items())
        warnings.append(
            f"Triton checks no indices, and a GPU answers even one out of range. Clients must keep {limits}."
        )
    if values := record.signature.values:
        given = ", ".join(f"{name}={value}" for name, value in values.items())
        warnings.append(f"Triton cannot express fixed inputs, so clients have to send {given}.")
    return warnings
