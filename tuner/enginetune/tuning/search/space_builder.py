"""Builds a job's search space from what the back ends declare, narrowed or extended by the job's options."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from enginetune.api.errors import BackendUnavailableError, InvalidSpecError, UnsupportedGpuError
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import joined, spec_field
from enginetune.api.spec import UNREDUCED, BackendName, Precision, TuningJobSpec
from enginetune.api.validation import suggestion
from enginetune.backends.base import Backend
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import Requirement, first_unmet
from enginetune.backends.options.option import DEFAULT, Option, OptionStage, resolve
from enginetune.backends.registry import BASELINE, backend, backend_names
from enginetune.tuning.search.space import Axis, Branch, Space

OTHER_OPTIONS = "*"
"""The name for all options that a job does not list. `"*": [default]` keeps those at their defaults."""
_QUANTIZED = (Precision.INT8, Precision.FP8, Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS)


def check_options(spec: TuningJobSpec) -> None:
    """Refuses what is wrong on any device, before one is taken."""
    known = backend_names()
    for section, names in (("backends", spec.search.backends or []), ("options", spec.search.options)):
        if unknown := [name for name in names if name not in known]:
            raise InvalidSpecError(
                spec_field("search", section) + f": no back end is named {unknown[0]}; {suggestion(unknown[0], known)}"
            )
    for name in spec.search.options:
        named_values(spec, name)


def named_values(spec: TuningJobSpec, name: BackendName) -> dict[str, tuple[str, ...]]:
    """Returns the values that a job gives for a back end's options, each in its one spelling."""
    found = {}
    for option, values in spec.search.options.get(name, {}).items():
        if (option, values) == (OTHER_OPTIONS, [DEFAULT]):
            continue
        where, declared = spec_field("search.options", name, option), _declared(name, option)
        if declared is None:
            raise InvalidSpecError(where + f": no such option; {suggestion(option, backend(name).options)}")
        parsed = {value: declared.takes.parse(value) for value in values}
        if wrong := [value for value in values if parsed[value] is None]:
            raise InvalidSpecError(where + f": {wrong[0]!r} cannot be right, as it takes {declared.takes.description}.")
        found[option] = tuple(dict.fromkeys(filter(None, parsed.values())))
    return found


def _declared(name: BackendName, option: str) -> Option | None:
    """Finds an option. Another back end's rewrite counts too, as a job may give one list of rewrites to all."""
    if own := backend(name).options.get(option):
        return own
    others = (backend(other).options.get(option) for other in backend_names())
    return next((other for other in others if other and other.stage is OptionStage.GRAPH), None)


def runtime_versions(device: DeviceInfo, named: Collection[str] | None = None) -> dict[str, str]:
    """Returns the version of each back end that can use the device. An opt-in back end counts only if it is named."""
    versions = {}
    for name in backend_names():
        if name in (named or ()) or _is_searched(backend(name), device):
            with suppress(BackendUnavailableError):
                versions[name.value] = _version(backend(name), device)
    return versions


def check_device(device: DeviceInfo, named: Collection[BackendName] | None) -> str | None:
    """Raises unless some back end of the job can use the device. Returns why the usual baseline cannot, if so."""
    try:
        backend(BASELINE).version(device)  # The baseline needs it, whatever is searched.
    except UnsupportedGpuError as error:
        reasons = {BASELINE: str(error)}
    else:
        return None
    for name in _searched(device, named):
        try:
            _version(backend(name), device)
        except BackendUnavailableError as error:
            reasons[name] = str(error)
        else:
            return reasons[BASELINE]
    which = "in " + spec_field("search.backends") if named else "that is installed"
    raise UnsupportedGpuError("No back end " + which + f" supports {device.name}. {' '.join(reasons.values())}")


def build_space(context: TuningContext) -> Space:
    search, device = context.spec.search, context.device
    why_not_usual = check_device(device, search.backends)
    usable, unavailable = [], {}
    for name in _searched(device, search.backends):
        try:
            check_usable(backend(name), context)
            usable.append(name)
        except BackendUnavailableError as error:
            unavailable[name] = f"{name} skipped: " + str(error)
    builders = {name: BranchBuilder(context, backend(name)) for name in usable}
    branches = {name: builder.branch() for name, builder in builders.items()}
    if not branches:
        kind = UnsupportedGpuError if why_not_usual else BackendUnavailableError
        raise kind(
            "No back end in " + spec_field("search.backends") + " can run here. " + joined("; ", unavailable.values())
        )

    offered = {precision for branch in branches.values() for precision in branch.precisions}
    notes = [note for name in branches for note in builders[name].notes_beside(offered)]
    notes += [note for name, note in unavailable.items() if not (why_not_usual and name == BASELINE)]
    if missing := [precision for precision in search.precisions or [] if precision not in offered]:
        problem = f"{', '.join(missing)} cannot be used for this model on {device.name}"
        if not offered:
            reasons = joined(" ", (note + "." for note in dict.fromkeys(notes)))
            raise InvalidSpecError(
                spec_field("search.precisions") + f": {problem}. Add fp32, or leave the list out. " + reasons
            )
        notes.append(problem)

    baseline = min(usable, key=backend_names().index) if why_not_usual else BASELINE
    if why_not_usual:
        notes.insert(0, f"The baseline is the untuned model on {backend(baseline).title}. {why_not_usual.rstrip('.')}")
    return Space(
        branches={name: branch for name, branch in branches.items() if branch.precisions},
        batch_sizes=context.batch_sizes,
        concurrency=context.concurrency,
        untuned_precision=Precision.TF32 if device.capability >= (8, 0) else Precision.FP32,
        notes=tuple(dict.fromkeys(notes)),
        named_precisions=frozenset(search.precisions or ()),
        baseline_backend=baseline,
    )


def _searched(device: DeviceInfo, named: Collection[BackendName] | None) -> list[BackendName]:
    return list(dict.fromkeys(named or [name for name in backend_names() if _is_searched(backend(name), device)]))


def _is_searched(runtime: Backend, device: DeviceInfo) -> bool:
    return device.kind in runtime.devices - runtime.opt_in_devices


def _version(runtime: Backend, device: DeviceInfo) -> str:
    if device.kind not in runtime.devices:
        raise BackendUnavailableError(f"{runtime.title} runs only on the device {' or '.join(runtime.devices)}.")
    return runtime.version(device)


def check_usable(runtime: Backend, context: TuningContext) -> None:
    """Raises BackendUnavailableError if the back end cannot take the device, the job or the model."""
    _version(runtime, context.device)
    if context.spec.refit and not runtime.refits:
        raise BackendUnavailableError(
            f"{runtime.title} cannot take new weights, which " + spec_field("refit") + " asks for."
        )
    runtime.check(context)


@dataclass
class BranchBuilder:
    """Works out one back end's part of the space, and adds to `notes` what it leaves out and why."""

    context: TuningContext
    runtime: Backend
    notes: list[str] = field(default_factory=list)
    _skipped: dict[Precision, str] = field(default_factory=dict)
    _against_refit: list[str] = field(default_factory=list)

    def branch(self) -> Branch:
        search = self.context.spec.search
        precisions, named = self._precisions(), named_values(self.context.spec, self.runtime.name)
        axes: dict[str, Axis] = {}
        reasons = dict.fromkeys(named, f"{self.runtime.title} has no such rewrite")
        for option in self.runtime.options.values():
            if reason := self._why_not(option, precisions, axes):
                reasons[option.name] = reason
            elif axis := self._axis(option, named.get(option.name)):
                axes[option.name] = axis
        self.notes += [f"{name} ignored: " + reasons[name] for name in named if name not in axes]
        if self._against_refit:
            skipped = ", ".join(self._against_refit)
            self.notes.append(f"{skipped} skipped: they compute new weights, which a refit could not follow")

        is_exact = OTHER_OPTIONS in search.options.get(self.runtime.name, {})
        narrowed = {name: named.get(name, axis.values[:1]) for name, axis in axes.items() if is_exact or name in named}
        wanted = tuple(precision for precision in precisions if precision in (search.precisions or precisions))
        return Branch(wanted, tuple(axes.values()), narrowed, self.runtime.slow_builds)

    def notes_beside(self, offered: Collection[Precision]) -> list[str]:
        """Returns the notes. A note that skips a precision which another back end offers names this back end."""
        ambiguous = {note for precision, note in self._skipped.items() if precision in offered}
        return [f"{self.runtime.title}: " + note if note in ambiguous else note for note in self.notes]

    def _precisions(self) -> list[Precision]:
        named, found = self.context.spec.search.precisions or [], []
        if no_reduction := _why_no_reduction(self.context):
            self.notes.append(f"Reduced precisions skipped: {no_reduction}")
        for precision in Precision:
            support = self.runtime.rewrites.support(precision)
            if support is None or (no_reduction and precision not in UNREDUCED):
                continue
            if unmet := first_unmet(support.requires, self.context):
                # Nobody expects bf16 of an old GPU, so that needs a note only for a job that asked.
                if unmet[0].announces or precision in named:
                    self._skipped[precision] = f"{precision} skipped: " + unmet[1]
                    self.notes.append(self._skipped[precision])
            elif self.context.spec.refit and precision in _QUANTIZED:
                self._against_refit.append(precision)
            else:
                found.append(precision)
        return found

    def _why_not(self, option: Option, precisions: list[Precision], earlier: dict[str, Axis]) -> str | None:
        """Says why an option can have no effect in this job, if it cannot."""
        is_rewrite = option.stage is OptionStage.GRAPH
        if is_rewrite and option.precisions and not option.precisions.intersection(precisions):
            return f"it needs the precision {' or '.join(sorted(option.precisions))}"
        if unmet := first_unmet(option.requires, self.context):
            self._announce(*unmet)
            return unmet[1]
        if lacking := [other.name for other in resolve(option.needs, self.context) if other.name not in earlier]:
            return f"it needs {lacking[0]}, which cannot apply here"
        if option.computes_weights and self.context.spec.refit:
            self._against_refit.append(option.name)
            return "a refit could not follow it"
        return None

    def _axis(self, option: Option, named: tuple[str, ...] | None) -> Axis | None:
        context = self.context
        is_searched = option.searched_with is not None and not first_unmet(option.searched_with, context)
        if not (is_searched or named):
            return None
        searched = (resolve(option.searched_values, context) or option.takes.listed) if is_searched else ()
        if option.limited_by and (reason := option.limited_by.why_not(context)):
            self._announce(option.limited_by, reason)
            if wrong := [value for value in named or () if value not in searched]:
                where = spec_field("search.options", self.runtime.name, option.name)
                raise InvalidSpecError(where + f": {wrong[0]!r} is not offered, as " + reason + ".")
        return Axis(
            option,
            values=tuple(dict.fromkeys([option.default, *searched])),
            first_guess=resolve(option.first_guess, context) if is_searched else None,
            needs={other.name: value for other, value in resolve(option.needs, context).items()},
            is_searched=is_searched,
            mends_baseline=option.mends_quantized_models and context.model.info.facts.precision in _QUANTIZED,
        )

    def _announce(self, unmet: Requirement, reason: str) -> None:
        if unmet.announces:
            self.notes.append(f"{unmet.announces} skipped: " + reason)


def _why_no_reduction(context: TuningContext) -> str | None:
    facts = context.model.info.facts
    if facts.unrepeatable_outputs:
        return f"output {facts.unrepeatable_outputs[0]!r} differs from run to run"
    if facts.precision != Precision.FP32:
        return f"the model already computes in {facts.precision}"
    return facts.no_precision_risk
