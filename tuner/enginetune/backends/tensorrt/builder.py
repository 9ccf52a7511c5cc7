"""Builds a plan from a graph, once for each set of options. A build shows its progress, and can be stopped."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import SupportsInt

from enginetune.api.base import fingerprint
from enginetune.api.errors import CandidateError, OutOfTimeError
from enginetune.api.spec import Precision
from enginetune.api.units import to_bytes
from enginetune.backends import shared_cache
from enginetune.backends.base import BuildRequest
from enginetune.backends.tensorrt import PLAN_FILE, PROFILES_FILE, library, options
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import LOG, failure
from enginetune.backends.tensorrt.network import Network
from enginetune.backends.tensorrt.parts import check_static
from enginetune.backends.tensorrt.profiles import optimization_profiles, profiles_in_words
from enginetune.backends.tensorrt.refit import save_originals, with_named_statistics
from enginetune.graph.cache import StepCache

_TACTIC_SOURCES = {
    "none": 0,
    "edge_mask_convolutions": 1 << int(trt.TacticSource.EDGE_MASK_CONVOLUTIONS),
    "jit_convolutions": 1 << int(trt.TacticSource.JIT_CONVOLUTIONS),
}
_TILING = {
    "fast": trt.TilingOptimizationLevel.FAST,
    "moderate": trt.TilingOptimizationLevel.MODERATE,
    "full": trt.TilingOptimizationLevel.FULL,
}
_HARDWARE = {
    "same_compute_capability": trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY,
    "ampere_plus": trt.HardwareCompatibilityLevel.AMPERE_PLUS,
}
_REPORT_SECONDS = 0.5


def build(request: BuildRequest) -> Path:
    """Returns the folder of a plan. It is cached, as a second build could choose other kernels than those timed."""
    graph, candidate, refittable = request.graph, request.candidate, request.refittable
    chosen = options.for_build(candidate.options)
    if ignored := sorted(chosen.keys() & options.unsupported()):
        raise CandidateError(f"{library.TITLE} does not support {', '.join(ignored)}")
    tf32, rows = candidate.precision is not Precision.FP32, candidate.rows_per_run

    def write(folder: Path) -> None:
        if request.is_part:
            check_static(graph.path)
        with with_named_statistics(graph.path, refittable, request.folder) as path:
            build_from(Network(path), folder)

    def build_from(network: Network, folder: Path) -> None:
        config = configure(network, chosen, tf32=tf32)
        library.aim(config, request.device)
        for profile in optimization_profiles(network, request):
            config.add_optimization_profile(profile)
        # They cannot be read from the plan without a GPU. One profile for the job's own ranges tells nothing new.
        if len(sizes := profiles_in_words(network, request)) > 1 or request.is_part:
            (folder / PROFILES_FILE).write_text(json.dumps(sizes))
        if refittable:
            config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
            network.mark_refittable(refittable)
            save_originals(graph.path, refittable, folder)
        # The cache also holds compiled code, which must not stand in for that of another build route.
        shares = library.HAS_TIMING_CACHE and options.BUILD_ROUTE.name not in chosen
        level = int(options.LEVEL.value_in(chosen))
        # NVIDIA ties a cache to these two flags of the builder.
        tactics = {**options.for_tactics(chosen), "tf32": str(tf32), "refit": str(bool(refittable))}
        with timing_cache(config, request.shared, level, tactics) if shares else nullcontext():
            plan = run_build(network, config, request.report, request.seconds)
        (folder / PLAN_FILE).write_bytes(memoryview(plan))

    # A rewritten graph's path is named after all that decides its content.
    source = (request.model.info, str(graph.path))
    key = fingerprint(source, request.device, library.VERSION, tf32, rows, chosen, sorted(refittable))
    # Twice the room that graphs get: a plan takes minutes to make again.
    return StepCache(request.folder / "plans", 2 * request.model.info.facts.weight_bytes).get(key, write)


def configure(network: Network, chosen: Mapping[str, str], *, tf32: bool) -> trt.IBuilderConfig:
    """Returns the builder's configuration. `chosen` has the options that differ from TensorRT's defaults."""
    config = network.builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Records the kind of each layer.
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    for name, value in chosen.items():
        match name:
            case options.LEVEL.name:
                config.builder_optimization_level = int(value)
            case options.WORKSPACE.name:
                config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, to_bytes(value))
            case options.TACTIC_SOURCES.name:
                config.set_tactic_sources(_TACTIC_SOURCES[value])
            case options.TILING.name:
                config.tiling_optimization_level = _TILING[value]
            case options.AUX_STREAMS.name:
                config.max_aux_streams = int(value)
            case options.SPARSITY.name:
                config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
            case options.BUILD_ROUTE.name:
                library.set_build_route(config, value)
            case options.VERSION_COMPATIBLE.name:
                library.load_lean_runtime()
                config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
                config.plugins_to_serialize = network.plugin_libraries
            case options.HARDWARE_COMPATIBILITY.name:
                config.hardware_compatibility_level = _HARDWARE[value]
    return config


@contextmanager
def timing_cache(config: trt.IBuilderConfig, folder: Path, level: int, tactics: Mapping[str, str]) -> Iterator[None]:
    """Give a build all timings in the folder, and afterwards leave them there with its own, as one file.

    It holds only the kernel that won for each layer. So each level, and each set of options that decides the `tactics`
    on offer, has its own: a build could otherwise be handed the choices of a hastier or a narrower one.
    """
    kind = f"level{level}+{fingerprint(tactics)}"
    merged = config.create_timing_cache(b"")
    sources = shared_cache.read(folder, kind, ".timing")
    for content in sources.values():
        # A file from another GPU or version is left out, and is removed with the rest.
        if (cache := config.create_timing_cache(content)) is not None:
            merged.combine(cache, False)
    config.set_timing_cache(merged, False)
    try:
        yield
    finally:  # What a failed or stopped build has timed is as good as any.
        shared_cache.write(folder, kind, ".timing", bytes(memoryview(merged.serialize())), replaces=sources)


class _Monitor(trt.IProgressMonitor):  # type: ignore[misc]
    def __init__(self, seconds: float) -> None:
        trt.IProgressMonitor.__init__(self)
        self.deadline = time.monotonic() + seconds
        self.stopped = False
        self._phases: dict[str, tuple[int, int]] = {}

    def __str__(self) -> str:
        phases = [f"{name} {done}/{steps}" for name, (done, steps) in self._phases.copy().items()]
        return f"TensorRT: {', '.join(phases[:2]) or 'building'}"

    def phase_start(self, phase_name: str, parent_phase: str, num_steps: SupportsInt) -> None:
        self._phases[phase_name] = (0, int(num_steps))

    def step_complete(self, phase_name: str, step: SupportsInt) -> bool:
        if phase_name in self._phases:
            self._phases[phase_name] = (int(step) + 1, self._phases[phase_name][1])
        self.stopped = time.monotonic() >= self.deadline
        return not self.stopped

    def phase_finish(self, phase_name: str) -> None:
        self._phases.pop(phase_name, None)


def run_build(
    network: Network, config: trt.IBuilderConfig, report: Callable[[str], None], seconds: float
) -> trt.IHostMemory:
    """Returns the plan. Ctrl-C, or any error from `report`, stops the build at its next step and is raised."""
    config.progress_monitor = monitor = _Monitor(seconds)
    LOG.errors.clear()
    # On a thread of its own, because TensorRT swallows what is raised in its callbacks, KeyboardInterrupt included.
    with ThreadPoolExecutor(1, thread_name_prefix="enginetune-build") as pool:
        try:
            build, shown = pool.submit(network.builder.build_serialized_network, network.definition, config), ""
            while not shown or not wait([build], _REPORT_SECONDS).done:
                if (progress := str(monitor)) != shown:
                    report(shown := progress)
        except BaseException:
            monitor.deadline = 0
            raise
    plan = build.result()
    if plan is not None:
        return plan
    if monitor.stopped:
        raise OutOfTimeError(f"TensorRT's build was stopped at its limit of {seconds:.0f} s")
    raise failure("build the model")
