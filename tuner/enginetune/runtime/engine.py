"""A loaded engine."""

import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from enginetune.api.domain import Domain
from enginetune.api.engine import StoredEngine
from enginetune.api.errors import CallFailedError, EnginetuneError, InvalidInputsError, OutsideDomainError, in_one_line
from enginetune.api.messages import spec_field
from enginetune.api.signature import CallRules, Signature, TensorSpec
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.shared import FIXED_CACHE
from enginetune.backends.registry import backend
from enginetune.model.prepared import Arrays
from enginetune.runtime.dispatch import shapes_of, size_of
from enginetune.runtime.forks import after_fork
from enginetune.runtime.guard import Guard
from enginetune.runtime.inputs import InputChecker, as_names, odd_size, wrong_sum
from enginetune.runtime.lane import Lane, LanePool
from enginetune.runtime.lanes import Original, open_lanes
from enginetune.runtime.programs import ORIGINAL_FOLDER, Programs
from enginetune.runtime.refit.weight_map import WEIGHTS_FILE, WeightMap
from enginetune.runtime.rows import join_rows, scatter_rows, take_rows
from enginetune.runtime.sequence import Steps
from enginetune.runtime.shaper import Shaper

if TYPE_CHECKING:
    from enginetune.runtime.cuda.cached_steps import Stepper
    from enginetune.runtime.cuda.exchange import Exchange
    from enginetune.runtime.cuda.lane import Resident
    from enginetune.runtime.refit.parts import Parts
    from enginetune.runtime.refit.refitter import Refitter
    from enginetune.runtime.refit.weights import Weights


class Engine:
    """A model with its tuned settings applied. Get one from `enginetune.load`.

    Any number of threads may call it. As many calls as its concurrency run at once, and the others wait.
    """

    def __init__(
        self,
        request: LoadRequest,
        signature: Signature,
        device: DeviceKind,
        refit_plan: WeightMap | None = None,
        rules: CallRules | None = None,
        record: StoredEngine | None = None,
        programs: Programs | None = None,
        original: Path | None = None,
    ) -> None:
        """`refit_plan`, `programs` and `original` stand in for files that a build gets only when it is published."""
        folder, candidate, self._record = request.folder, request.candidate, record
        self._programs = programs = programs or Programs.read(folder)
        self.on_original_call: Callable[[], object] = lambda: None
        """Is told of each batch that counts in `original_calls`."""
        self._original = None
        if programs.has_original:
            original = original or (folder if programs.graph_is_original else folder / ORIGINAL_FOLDER)
            self._original = Original(
                original, signature, device, candidate.concurrency, as_written=programs.original_as_written
            )
        self.domain = domain = programs.domain or Domain.of(signature.dims)
        self._guard = Guard(domain.values, signature) if domain.values else None
        self.rules = rules = rules or CallRules()
        self.signature = signature
        self.batch_size = candidate.batch_size
        self.concurrency = candidate.concurrency
        self.device = device
        self._checker = InputChecker(signature, rules.index_limits, domain)
        self._outputs = {spec.name: spec for spec in signature.outputs}
        self._shaper = Shaper(candidate, signature, rules, domain, device)
        self._exchange: Exchange | None = None
        if device is DeviceKind.CUDA:
            from enginetune.runtime.cuda import exchange

            self._exchange = exchange.Exchange(
                signature, read_on_host={*rules.index_limits, *rules.empty_values, *programs.assumed}
            )
        self._lanes = open_lanes(
            request, programs, signature, device, rules, self._guard.bounds if self._guard else None
        )
        self._pool = LanePool(self._lanes)
        self._stepper: Stepper | None = None
        if device is DeviceKind.CUDA and FIXED_CACHE.is_set_in(candidate.options):
            from enginetune.runtime.cuda import cached_steps

            self._stepper = cached_steps.Stepper(
                self._lanes[0], signature, rules, domain, programs.assumed, candidate.batch_size
            )
        self._refitter: Refitter | None = None
        if weight_map := refit_plan or WeightMap.read(folder):
            from enginetune.runtime.refit import refitter

            self._refitter = refitter.Refitter(folder, weight_map, device)
        self._exclusive = threading.Lock()
        self._survives_fork = device is DeviceKind.CPU and backend(candidate.backend).survives_fork
        after_fork(self, Engine._adapt_to_fork)
        if (folder / WEIGHTS_FILE).is_file():
            self.refit(folder / WEIGHTS_FILE)
        self._shaper.prepare(self._lanes, self._checker)

    @property
    def record(self) -> StoredEngine:
        """The content of engine.json: the figures, the options, and what the engine was tuned on."""
        if self._record is None:
            raise AttributeError("This engine has no record, as it was opened from a build and not by enginetune.load.")
        return self._record

    @property
    def notes(self) -> list[str]:
        """What a user should know of how the engine runs, such as operators that are left on the CPU."""
        return [*self._programs.notes, *self._lanes[0].notes]

    @property
    def original_calls(self) -> int:
        """How many batches no tuned program took, so that the original model answered them."""
        return self._original.calls if self._original else 0

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Run the model, with the original's names and types in and out.

        Host arrays give NumPy arrays. On a GPU, a call with any tensor that is there (DLPack) gives GPU tensors.
        Where rows are independent, any number of them is fine. `outputs` names those to return, by default all.
        Raises InvalidInputsError for sizes that the job or the model rules out.
        """
        names = self._outputs if outputs is None else self._chosen(outputs)
        if self._exchange and self._exchange.has_tensors(self._checker.check_form(inputs)):
            answer = self._run(*self._check(inputs), names, names)
            return {name: self._exchange.give(name, answer[name], on_gpu=True) for name in names}
        return self._run(*self._checker.check(inputs), names)

    @contextmanager
    def sequence(self, state: Mapping[str, Any] | None = None) -> Iterator[Steps]:
        """Open a series of calls that hand `inputs.state` on from each to the next, such as the steps of a decoder.

        Sequences are independent of each other, and take up a lane only during a call. `state` has host arrays by
        the names of their inputs: a state to start from, such as a prompt's cache, and any other input that is the same
        in every call, such as an encoder's output.
        """
        if not self.rules.state:
            raise InvalidInputsError(
                "This engine has no state to keep. Tune the model again with " + spec_field("inputs.state") + "."
            )
        steps = Steps(self._step, self._checker, self.signature, self.rules.state)
        held: Arrays = {}
        if self._stepper and self._exchange:
            steps = self._stepper.sequence(steps, lambda: self._pool, self._exchange)
            held = self._stepper.views_in(state)
        if state is not None:
            arrays = self._checker.convert({n: a for n, a in state.items() if n not in held} if held else state)
            with self._lane() as lane:
                steps.state = lane.keep(arrays) | held
        try:
            yield steps
        finally:
            steps.state = {}

    @contextmanager
    def resident(self, inputs: Mapping[str, Any]) -> Iterator["Resident"]:
        """Put one batch on the GPU, to run there without host copies. This is what `io: device` measures.

        It takes up one of the engine's concurrent calls until the block ends.
        """
        if self.device is not DeviceKind.CUDA:
            raise InvalidInputsError("Only an engine on a GPU has resident tensors. Call run instead.")
        from enginetune.runtime.cuda.lane import CudaLane, Relayed, Resident

        arrays, rows = self._checker.check(inputs)
        if rows is not None and (rows > self.batch_size or self._shaper.dispatcher.rows not in (None, rows)):
            raise InvalidInputsError(f"A resident batch needs the tuned {self.batch_size} rows, but has {rows}.")
        with self._lane() as tuned, ExitStack() as stack:
            lane = tuned
            if (self._shaper.packer or self._stepper) and isinstance(lane, CudaLane):
                yield Relayed(lane, arrays, lambda call: self._run_split(lane, call, rows, self._outputs, ()))
                return
            try:
                if self._original:
                    self._run_tuned(tuned, arrays, (), ())
                    tuned.saw_outside()
            except OutsideDomainError:
                assert self._original
                lane = stack.enter_context(self._original.lane())
            if not isinstance(lane, CudaLane):
                raise InvalidInputsError("This engine has no program on the GPU for such a batch. Call run instead.")
            yield Resident(lane, arrays, lambda call: self._run_divided(tuned, call, self._outputs, ()))

    def refit(self, weights: "Weights") -> None:
        """Replace weights, by their names in the ONNX model or its checkpoint: any of those that spec.refit named.

        Takes a .safetensors or .onnx file, or a mapping to host arrays or to GPU tensors (DLPack). All are checked
        before any is applied. GPU tensors are read once the work on every stream has ended. A refit also waits for the
        calls in flight, so every call sees either the old weights or the new. It unloads any adapter.
        """
        from enginetune.runtime.refit import parts

        parts.refit(self._refittable(), weights)

    def load_lora(self, path: str | os.PathLike[str], scale: float = 1.0) -> None:
        """Merge a LoRA adapter into the weights, in place of any earlier one: a file of PEFT, diffusers or kohya.

        An adapter that does not wholly fit the refittable weights is refused, and changes nothing.
        """
        from enginetune.runtime.refit import parts

        parts.load_lora(self._refittable(), Path(path), scale)

    def unload_lora(self) -> None:
        """Return to exactly the weights that the engine had before any adapter."""
        if own := self._refittable_parts():
            from enginetune.runtime.refit import parts

            parts.unload_lora(own)

    def warm_up(self, inputs: Mapping[str, Any]) -> None:
        """Pay now for the first call with these shapes, which chooses kernels and captures graphs."""
        batches, _ = self._shaper.split(*self._check(inputs))
        for _ in range(self.concurrency):  # Lanes take turns.
            with self._lane() as lane:
                for batch in batches:
                    with suppress(OutsideDomainError):
                        self._shaper.prepare_for(lane, batch)
                    self._run_batch(lane, batch, self._outputs, ())

    def close(self) -> None:
        """Free the engine's memory, once the calls in flight have ended."""
        with self._exclusive:
            lanes, self._lanes, self._refitter = self._lanes, [], None
            for _ in lanes:
                self._pool.take()
            self._original = None
            self._pool.close()
            if self._exchange:
                self._exchange.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._pool.take()
        try:
            yield lane
        finally:
            self._pool.give_back(lane)

    @contextmanager
    def _alone(self) -> Iterator[list[Lane]]:
        with self._exclusive, ExitStack() as taken:
            yield [taken.enter_context(self._lane()) for _ in range(self.concurrency)]

    def _refittable_parts(self) -> "Parts":
        return [(self._refitter, self._alone)] if self._refitter else []

    def _refittable(self) -> "Parts":
        if not (parts := self._refittable_parts()):
            with self._lane():  # A closed engine says so.
                raise InvalidInputsError(
                    "This engine has fixed weights. Tune the model again with " + spec_field("refit") + "."
                )
        return parts

    def _adapt_to_fork(self) -> None:
        """Closes the engine in a forked child, unless it can run there. A call in flight may have held any lock."""
        self._exclusive = threading.Lock()
        if self._survives_fork and self._pool.is_idle:
            self._pool = LanePool(self._lanes)
        elif self._lanes:
            self._lanes, self._pool, self._exchange = [], LanePool([]), None
            self._pool.close(
                "This engine was loaded before the process was forked, and cannot run in the child. Load it after "
                "the fork, or start processes with spawn."
            )

    def _check(self, inputs: Mapping[str, Any]) -> tuple[Arrays, int | None]:
        self._checker.check_form(inputs)
        return self._checker.check(*self._exchange.take(inputs)) if self._exchange else self._checker.check(inputs)

    def _step(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], state: Arrays, kept: Collection[str]
    ) -> tuple[dict[str, Any], Arrays]:
        """Returns the outputs for the caller, and all as they were computed. Those in `kept` stay on a GPU."""
        names, exchange = self._chosen([*outputs, *kept]), self._exchange
        on_gpu = exchange is not None and exchange.has_tensors(inputs)
        answer = self._run(*self._check({**state, **inputs}), names, names if on_gpu else kept)
        given = {n: exchange.give(n, answer[n], on_gpu=on_gpu) if exchange else answer[n] for n in outputs}
        return given, answer

    def _run(self, arrays: Arrays, rows: int | None, names: Collection[str], on_gpu: Collection[str] = ()) -> Arrays:
        lane = self._pool.take()
        try:
            return self._run_split(lane, arrays, rows, names, on_gpu)
        except Exception as error:
            size = size_of(self.signature, shapes_of(arrays))
            if problem := wrong_sum(size) or odd_size(size, self.signature, error):
                raise InvalidInputsError(problem) from error
            if isinstance(error, EnginetuneError | MemoryError):
                raise
            raise CallFailedError(
                f"The model failed on this call: {in_one_line(error).rstrip('.')}. Check the values of its inputs."
            ) from error
        finally:
            self._pool.give_back(lane)

    def _chosen(self, outputs: Sequence[str]) -> list[str]:
        names = list(dict.fromkeys(as_names(outputs)))
        if unknown := [name for name in names if name not in self._outputs]:
            raise InvalidInputsError(f"There is no output {unknown[0]!r}. The model gives {', '.join(self._outputs)}.")
        return names

    def _specs(self, names: Collection[str]) -> list[TensorSpec]:
        return [self._outputs[name] for name in names]

    def _run_split(
        self, lane: Lane, arrays: Arrays, rows: int | None, names: Collection[str], on_gpu: Collection[str]
    ) -> Arrays:
        batches, order = self._shaper.split(arrays, rows)
        if order is None and len(batches) == 1:
            return self._run_batch(lane, batches[0], names, on_gpu)
        specs, kept = self._specs(names), on_gpu if order is None else ()
        if on_gpu:  # A caller's GPU tensors are ready only on its own thread's stream.
            parts = [self._run_batch(lane, batch, names, kept) for batch in batches]
        else:
            run = functools.partial(self._run_batch, names=names, on_gpu=())
            parts = self._pool.share(lane, run, batches, overlaps=self._exchange is not None)
        if order is not None:
            return self._placed(scatter_rows(parts, specs, order), on_gpu)
        if self._exchange and self._original:  # The original's outputs have other types than a tuned program's.
            parts = self._exchange.alike(parts, on_gpu)
        return join_rows(parts, specs)

    def _placed(self, answer: Arrays, on_gpu: Collection[str]) -> Arrays:
        return answer | {name: self._exchange.uploaded(answer[name]) for name in on_gpu if self._exchange}

    def _run_batch(self, lane: Lane, arrays: Arrays, names: Collection[str], on_gpu: Collection[str]) -> Arrays:
        try:
            if not self._guard:
                return self._run_tuned(lane, arrays, names, on_gpu)
            if self._exchange or self._guard.admits(arrays):  # A GPU's lane tests the values while it runs them.
                answer = self._run_tuned(lane, arrays, names, on_gpu)
                if not (self._exchange and lane.saw_outside()):
                    return answer
            return self._run_divided(lane, arrays, names, on_gpu)
        except OutsideDomainError:
            if not self._original:
                raise
        return self._run_original(arrays, names, on_gpu)

    def _run_divided(self, lane: Lane, arrays: Arrays, names: Collection[str], on_gpu: Collection[str]) -> Arrays:
        """Gives the original only the rows whose values are outside, so that no answer depends on the other rows."""
        assert self._guard
        self._shaper.route(arrays)
        outside, specs = self._guard.outside(arrays), self.signature.inputs
        if outside.any() and not self._original:
            raise OutsideDomainError(self._guard.refusal())
        if outside.all():
            return self._run_original(arrays, names, on_gpu)
        groups = np.flatnonzero(~outside), np.flatnonzero(outside)
        inside = take_rows(arrays, specs, groups[0]) if outside.any() else arrays
        answer = self._run_tuned(lane, inside, names, () if outside.any() else on_gpu)
        lane.saw_outside()
        if not outside.any():
            return answer
        exact = self._run_original(take_rows(arrays, specs, groups[1]), names, ())
        return self._placed(scatter_rows([answer, exact], self._specs(names), np.concatenate(groups)), on_gpu)

    def _run_original(self, arrays: Arrays, names: Collection[str], on_gpu: Collection[str]) -> Arrays:
        assert self._original
        self.on_original_call()
        with self._original.lane() as exact:
            return exact.run(arrays, names, on_gpu)

    def _run_tuned(self, lane: Lane, arrays: Arrays, names: Collection[str], on_gpu: Collection[str]) -> Arrays:
        for name in self._programs.assumed:
            if not np.array_equal(arrays[name], self._checker.settings[name]):
                raise OutsideDomainError(f"The engine was built for another value of {name!r}.")
        return self._shaper.run(lane, arrays, names, on_gpu)
