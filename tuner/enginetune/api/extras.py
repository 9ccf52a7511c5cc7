"""Turns a missing optional dependency into an error that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from enginetune.api.errors import MissingDependencyError


@contextmanager
def installed(purpose: str, extras: str) -> Iterator[None]:
    """Names the extras to install if an import inside the block finds no package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{purpose} needs the package {error.name!r}, which is not installed. Install {extras}."
        ) from error


@contextmanager
def tuner_installed() -> Iterator[None]:
    with installed("Tuning or loading an engine", "enginetune[cpu], or enginetune[gpu] for an NVIDIA GPU"):
        yield


def is_absent(error: Exception, package: str) -> bool:
    """Returns true if an import failed because the package is missing, and false if the package is broken."""
    return isinstance(error, ModuleNotFoundError) and error.name == package
