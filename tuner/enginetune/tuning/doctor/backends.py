"""Checks a back end: it builds, runs, captures and refits the tiny model in a child process, as a trial would."""

import time
from dataclasses import dataclass, replace

from enginetune.api.spec import DeviceKind, Precision, Refit
from enginetune.backends.base import Backend
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.child import ChildFailure
from enginetune.tuning.doctor.findings import Finding, Status
from enginetune.tuning.measure.messages import Evaluate, Evaluation, Inspect, Inspection
from enginetune.tuning.measure.supervisor import Supervisor

_ROWS = 2
_TIMING_SECONDS = 0.05
_UNUSABLE = {"missing": Status.SKIPPED, "unsupported": Status.WARNING, "broken": Status.FAILED}


@dataclass(frozen=True)
class _Features:
    """The features that a back end is asked for, beyond building and running."""

    captures: bool
    refits: bool

    @property
    def steps(self) -> str:
        *first, last = ["builds", "runs", *["captures"] * self.captures, *["refits"] * self.refits]
        return f"{', '.join(first)} and {last}"

    @property
    def simpler(self) -> "_Features | None":
        if self.refits:
            return replace(self, refits=False)
        return replace(self, captures=False) if self.captures else None


class BackendCheck:
    """The check of one back end on the context's device. All of it has to end within `seconds`."""

    def __init__(self, runtime: Backend, context: TuningContext, seconds: float) -> None:
        self._runtime, self._context, self._seconds = runtime, context, seconds
        self._deadline = time.monotonic() + seconds
        self._details = {"device": context.device.kind.value}

    def run(self) -> Finding:
        runtime, on_gpu = self._runtime, self._context.device.kind is DeviceKind.CUDA
        # Everything at once takes one build. Only a failure is worth taking apart.
        whole = _Features(captures=on_gpu and CUDA_GRAPH.name in runtime.options, refits=runtime.refits)
        with self._child(whole) as child:
            try:
                found = child.ask(Inspect(backend=runtime.name), Inspection, self._left)
            except ChildFailure as failure:
                return self._failed("does not load", failure, self._reinstall)
            if found.problem:
                return self._finding(_UNUSABLE[found.state], found.problem)
            self._details |= {"version": str(found.version), **found.toolchain}
            try:
                error = self._try(child, whole)
            except ChildFailure as failure:
                return self._narrow_down(whole, failure)
        message = f"{runtime.title} {whole.steps}. Its answers are within {error:.1g} of the original model's."
        return self._finding(Status.PASSED, message)

    def _narrow_down(self, failed: _Features, failure: ChildFailure) -> Finding:
        """Leaves out one step after another, to name the first that does not work."""
        while not failure.timed_out and (attempt := failed.simpler):
            with self._child(attempt) as child:
                try:
                    self._try(child, attempt)
                except ChildFailure as next_failure:
                    failed, failure = attempt, next_failure
                    continue
            if failed.refits:
                return self._failed(f"{attempt.steps}, but cannot refit", failure, "Tune without spec.refit")
            fix = f"Tune with --option {self._runtime.name}.{CUDA_GRAPH.name}=0"
            return self._failed(f"{attempt.steps}, but cannot capture a CUDA graph", failure, fix)
        return self._failed("cannot build and run a tiny model", failure, self._reinstall)

    def _try(self, child: Supervisor, attempt: _Features) -> float:
        """Returns the relative error, the worst of before and after a refit. Raises ChildFailure."""
        runtime, limits = self._runtime, self._context.spec.accuracy
        # On a GPU nearly every winner is in fp16. Its kernels are what has to work.
        is_narrow = self._context.device.kind is DeviceKind.CUDA and runtime.rewrites.support(Precision.FP16)
        candidate = Candidate(
            backend=runtime.name,
            precision=Precision.FP16 if is_narrow else Precision.FP32,
            batch_size=_ROWS,
            options={CUDA_GRAPH.name: "1"} if attempt.captures else {},
        )
        result = child.ask(Evaluate(candidate=candidate, seconds=_TIMING_SECONDS), Evaluation, self._left)
        excess, violation = result.accuracy.worst(limits)
        if excess > 1:
            raise ChildFailure(f"wrong answers, as {violation}")
        self._details["precision"] = result.precision.value
        return max(output.relative_error for output in result.accuracy.outputs)

    def _child(self, attempt: _Features) -> Supervisor:
        spec = self._context.spec
        spec = spec.replace(
            refit=Refit() if attempt.refits else None, search=spec.search.replace(backends=[self._runtime.name])
        )
        self._context.folder.mkdir(exist_ok=True)
        return Supervisor(replace(self._context, spec=spec))

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _reinstall(self) -> str:
        return f"Reinstall {self._runtime.title}, or leave {self._runtime.name} out of search.backends"

    def _failed(self, what: str, failure: ChildFailure, fix: str) -> Finding:
        title, log = self._runtime.title, failure.log or None
        if failure.timed_out:
            message = f"{title} had not finished after {self._seconds:g} s. On a busy machine, raise --timeout."
            return self._finding(Status.FAILED, f"{message} Otherwise it hangs: {self._reinstall}.", log)
        fix = "Allow it more memory" if failure.out_of_memory else fix
        return self._finding(Status.FAILED, f"{title} {what}: {str(failure).rstrip('.')}. {fix}.", log)

    def _finding(self, status: Status, message: str, log: str | None = None) -> Finding:
        if status is Status.FAILED and self._context.device.kind in self._runtime.opt_in_devices:
            status = Status.WARNING  # No job uses it here unless it asks to.
        return Finding(check=self._runtime.name, status=status, message=message, details=self._details, log=log)
