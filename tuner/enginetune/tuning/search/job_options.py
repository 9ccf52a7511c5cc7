"""Checks and parses the back ends and the options that a job names."""

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.spec import BackendName, TuningJobSpec
from enginetune.api.validation import suggestion
from enginetune.backends.options.option import Option, OptionStage
from enginetune.backends.options.values import DEFAULT
from enginetune.backends.registry import backend, backend_names

OTHER_OPTIONS = "*"
"""The name for all options that a job does not list. `"*": [default]` keeps those at their defaults."""


def check_options(spec: TuningJobSpec) -> None:
    """Refuses what is wrong on any device, before one is taken."""
    known = backend_names()
    for field, names in (("backends", spec.search.backends or []), ("options", spec.search.options)):
        if unknown := [name for name in names if name not in known]:
            raise InvalidSpecError(
                spec_field("search", field) + f": no back end is named {unknown[0]}; {suggestion(unknown[0], known)}"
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
