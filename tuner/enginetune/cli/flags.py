"""The flags that several commands share: which catalog to use, where an engine is to run, and --json."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginetune.api.errors import BadInputError, EnginetuneError
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import redact, rendered
from enginetune.api.spec import BackendName, DeviceKind

if TYPE_CHECKING:  # It is imported late, so that help comes at once.
    from enginetune.runtime.loading import Platform


def flag(help_text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, show_default=False)


_CATALOG_FLAGS = {
    "store": flag("The --output of `enginetune tune`, or a store's URI (default ./enginetune-output).", "DIR|URI"),
    "cluster": typer.Option("--cluster", help="Use the cluster's catalog even if there is a local one."),
    "kubeconfig": flag("Use this cluster (default KUBECONFIG, then ~/.kube/config).", "FILE"),
    "context": flag("Use this context of the kubeconfig.", "NAME"),
}
Device = Annotated[str | None, flag("cpu, cuda, or a GPU's compute capability such as 9.0.", "KIND")]
Runtimes = Annotated[
    list[str] | None, flag("A version in place of the installed one, as in onnxruntime=1.30.0.", "BACKEND=VERSION")
]
_MODEL_HELP = "A model's name, NAME@VERSION, or the start of its digest (sha256:...)."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
AnyModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP, show_default=False)]
EngineOrModel = Annotated[str, typer.Argument(metavar="ENGINE|MODEL", help="An engine, a model, or MODEL@VERSION.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_catalog(
    namespace: str | None = "Only the engines from this namespace.",
    target: str | None = "Only the engines of this target.",
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags that choose a catalog, and passes it that catalog as its first argument.

    The arguments are the help of --namespace and --target. Without help there is no --target.
    """
    options = {"namespace": flag(namespace, "NAME", "--namespace", "-n")} if namespace else {}
    options |= ({"target": flag(target, "NAME")} if target else {}) | _CATALOG_FLAGS

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**given: Any) -> None:
            from enginetune.cli.python.catalog import Catalog

            with errors_as_json(given.get("as_json", False)):
                catalog = Catalog(**{name: given.pop(name) for name in options})
            command(catalog, **given)

        _, *parameters = inspect.signature(command).parameters.values()
        for name, option in options.items():
            kind, default = (bool, False) if name == "cluster" else (str | None, None)
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def platform(device: str | None, runtimes: list[str] | None) -> "Platform":
    from enginetune.backends.registry import backend_names
    from enginetune.runtime.loading import Platform

    versions = {}
    for text in runtimes or []:
        name, _, version = text.partition("=")
        if name.lower() not in backend_names() or not version:
            raise BadInputError(f"--runtime {text}: give {' or '.join(backend_names())}, then = and a version.")
        versions[BackendName(name)] = version
    if device and re.fullmatch(r"[0-9]{1,2}\.[0-9]", device):
        gpu = DeviceInfo(kind=DeviceKind.CUDA, name="the given one", compute_capability=device)
        return Platform(DeviceKind.CUDA, gpu, versions)
    if device and device.lower() not in tuple(DeviceKind):
        raise BadInputError(f"--device {device}: give cpu, cuda, or a compute capability such as 9.0.")
    return Platform(DeviceKind(device) if device else None, None, versions)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def message_of(error: EnginetuneError) -> str:
    """Returns an error's message without secrets, and with each argument of a function named by its flag."""
    return redact(rendered(str(error), lambda m: None if m.is_of_job else f"--{m.path[0]}".replace("_", "-")))


@contextmanager
def errors_as_json(as_json: bool) -> Iterator[None]:
    """Prints an error as JSON too, if --json was given."""
    try:
        yield
    except EnginetuneError as error:
        if as_json:
            print_json({"error": {"reason": error.reason, "message": message_of(error)}})
        raise
