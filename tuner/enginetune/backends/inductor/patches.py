"""What we change in AOTInductor while it compiles, where it has no setting."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config, cpp_builder
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import CodeCacheFuture
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import ReadWrites, StarDep
from torch._inductor.ir import AssertScalar, TensorBox
from torch._inductor.runtime.benchmarking import InductorBenchmarker
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from enginetune.backends.inductor.layer_times import marker
from enginetune.backends.inductor.library import can_overlap
from enginetune.backends.inductor.manifest import WAITING_KERNELS
from enginetune.backends.inductor.program import STEP
from enginetune.device.host import usable_cores

_TIMED_LAUNCHES = 20
_LONGEST_HELD_ROW = 8192
_FEWEST_LOOPED_COLUMNS = 16384
# How the tensors that our Triton kernels write are named. To find them, a kernel would be half compiled many times.
_RESULT = "result"
_OPENING = "    tl.extra.cuda.gdc_wait()\n    tl.extra.cuda.gdc_launch_dependents()\n"


@contextlib.contextmanager
def patched(*, on_gpu: bool) -> Iterator[None]:
    """Applies the patches, each of which is given the function that it replaces. One without a target is skipped."""
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches_for(on_gpu=on_gpu):
            if usual := getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, _in_place_of(usual, replacement)))
        stack.enter_context(V.set_choices_handler(_Choices()))
        yield


class _Choices(InductorChoices):
    @staticmethod
    def should_use_persistent_reduction(features: SIMDKernelFeatures, cooperative_reduction: bool) -> bool:
        """Holds a long row in registers while it is rounded to 8 bits. A loop would write it out and read it again."""
        if _only_sums_many_columns(features):  # Holding whole columns reads few neighbours, and is five times slower.
            return False
        types = (each.node.get_dtype() for node in features.scheduler_nodes() for each in node.get_outputs())
        return InductorChoices.should_use_persistent_reduction(features, cooperative_reduction) or (
            any(dtype in (torch.int8, torch.float8_e4m3fn) for dtype in types)
            and features.get_reduction_hint() == ReductionHint.INNER
            and V.graph.sizevars.statically_known_leq(features.reduction_numel, _LONGEST_HELD_ROW)
        )


def _only_sums_many_columns(features: SIMDKernelFeatures) -> bool:
    """True for the first sums of a group norm, and false for a kernel that goes on to use its sums."""
    nodes = list(features.scheduler_nodes())
    sums = {name for node in nodes if node.is_reduction() for name in node.get_buffer_names()}
    return (
        features.get_reduction_hint() != ReductionHint.INNER
        and not V.graph.sizevars.statically_known_lt(features.numel, _FEWEST_LOOPED_COLUMNS)
        and sums.isdisjoint(read.name for node in nodes for read in node.read_writes.reads)
    )


def patches_for(*, on_gpu: bool) -> list[tuple[object, str, Callable[..., object]]]:
    patches: list[tuple[object, str, Callable[..., object]]] = [
        (Scheduler, "enter_context", _mark_steps),
        (SymPyValueRangeAnalysis, "pow_by_natural", _bound_power),
        (AssertScalar, "codegen", _allow_one),
        (CppWrapperCpu, "generate_input_output_runtime_checks", _skip_input_checks),
        (CppWrapperCpu, "codegen_int_array_var", _declare_anew),
    ]
    if on_gpu:
        patches += [
            (cpp_builder, "_get_optimization_cflags", _for_any_cpu),
            (AsyncCompile, "_wait_futures", _load_side_by_side),
            (InductorBenchmarker, "benchmark_gpu", _time_briefly),
            (PythonWrapperCodegen, "define_kernel", _add_wait),
            (triton_kernel_wrap, "identify_accessed_tensors", _accesses)
            if hasattr(triton_kernel_wrap, "TensorAccesses")
            else (triton_kernel_wrap, "identify_mutated_tensors", _results),
        ]
    return patches


def _in_place_of(usual: Any, replacement: Callable[..., object]) -> object:
    if hasattr(usual, "__self__"):  # A class method.
        return staticmethod(functools.partial(replacement, usual))
    return lambda *arguments, **keywords: replacement(usual, *arguments, **keywords)


def _mark_steps(usual: Any, scheduler: Scheduler, node: BaseSchedulerNode) -> None:
    """Has the program tell PyTorch's profiler, before each kernel, which of our steps that kernel computes."""
    usual(scheduler, node)
    origins = [origin for part in node.get_nodes() if part.node for origin in part.node.get_origins()]
    if steps := {origin.meta["custom"][STEP] for origin in origins if STEP in origin.meta.get("custom", {})}:
        scheduler.flush()  # On a CPU, kernels are held back to be joined with the next.
        V.graph.wrapper_code.writeline(f'{{ RAIIAtenRecordFunctionHandle marker("{marker(steps)}", nullptr); }}')


def _bound_power(usual: Any, base: Any, exponent: Any) -> Any:
    """Leaves a negative power unbounded. PyTorch 2.13 fails to bound a quotient of two symbolic strides."""
    return ValueRanges.unknown() if ValueRanges.wrap(exponent).upper < 0 else usual(base, exponent)


def _allow_one(usual: Any, check: AssertScalar, wrapper: CppWrapperCpu) -> None:
    """Drops the assertion that a size is not 1, which the compiler makes after asking whether a stride matters.

    Code that keeps the stride is right for 1 too, and the accuracy check runs the smallest sizes.
    """
    if not (isinstance(check.scalar, sympy.Ne) and check.scalar.rhs == 1):
        usual(check, wrapper)


def _skip_input_checks(_: Any, wrapper: CppWrapperCpu) -> None:
    """Drops the checks of the inputs, which are four fifths of the C++. The engine checks what a caller gives."""
    wrapper.prefix.writeline("static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}")


def _declare_anew(usual: Any, wrapper: CppWrapperCpu, *arguments: Any, **keywords: Any) -> Any:
    """Reuses no array of sizes. PyTorch 2.11 finds them by an address that may be freed, and then out of scope."""
    wrapper.codegen_int_array_var_cache.clear()
    return usual(wrapper, *arguments, **keywords)


def _for_any_cpu(usual: Any, *arguments: Any, **keywords: Any) -> tuple[list[str], list[str]]:
    compiling, linking = usual(*arguments, **keywords)
    return [flag for flag in compiling if flag != "march=native"], linking


def _load_side_by_side(_: Any, __: AsyncCompile, scope: dict[str, Any]) -> None:
    """Loads Triton kernels in parallel. Each runs a C compiler, which for a large model takes a minute in all."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        loading = {
            name: pool.submit(contextvars.copy_context().run, kernel.result)
            for name, kernel in scope.items()
            if isinstance(kernel, Future | CodeCacheFuture)
        }
    scope.update({name: future.result() for name, future in loading.items()})


def _results(_: Any, __: Any, arguments: dict[str, Any], *___: Any) -> list[str]:
    return [name for name in arguments if name.startswith(_RESULT)]


def _accesses(_: Any, __: Any, arguments: dict[str, Any], *___: Any) -> Any:
    tensors = [name for name, value in arguments.items() if isinstance(value, Tensor | TensorBox)]
    reads = OrderedSet[Any](StarDep(name) for name in tensors if not name.startswith(_RESULT))
    accesses = ReadWrites(reads, OrderedSet(map(StarDep, _results(_, __, arguments))), OrderedSet())
    return triton_kernel_wrap.TensorAccesses(read_writes=accesses, can_fuse_epilogue=False)


def _time_briefly(usual: Any, *arguments: Any, **keywords: Any) -> Any:
    return usual(*arguments, **{"benchmark_iters": _TIMED_LAUNCHES} | keywords)


def _add_wait(usual: Any, wrapper: Any, kernel_name: str, kernel_body: str, *rest: Any, **more: Any) -> Any:
    """Makes each Triton kernel begin by waiting for the kernel before it, so that their launches can overlap.

    The wait costs nothing where they do not. The program's metadata names the kernels that have it.
    """
    defined = re.match(r"async_compile\.triton\('(\w+)'", kernel_body.lstrip())
    header = defined and re.search(rf"^def {defined[1]}\([^#]*?\):( *#.*)?\n", kernel_body, re.MULTILINE)
    if defined and header and can_overlap(torch.device("cuda")):
        if "gdc_wait" not in kernel_body:  # Some of ours first read what no kernel writes, and wait by themselves.
            kernel_body = kernel_body[: header.end()] + _OPENING + kernel_body[header.end() :]
        metadata = config.aot_inductor.metadata
        metadata[WAITING_KERNELS] = f"{metadata.get(WAITING_KERNELS, '')} {defined[1]}"
    return usual(wrapper, kernel_name, kernel_body, *rest, **more)
