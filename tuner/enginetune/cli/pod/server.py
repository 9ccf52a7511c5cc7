"""The command of a TunedModel's servers."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginetune.api.serving import LEAVING_SECONDS, ServingPlan

if TYPE_CHECKING:
    from enginetune.runtime.stored import LocalEngine


def serve(
    plan: Annotated[Path, typer.Argument(help="The file that names the engines.")],
    name: Annotated[str, typer.Option(help="The model's name in requests.")],
    api_key_file: Annotated[Path | None, typer.Option(help="Keys, of which a request needs one.")] = None,
) -> None:
    """Serve the engines that the operator names."""
    from enginetune.cli.serve import run_server
    from enginetune.serve.source import ServerSettings

    settings = ServerSettings(
        host="0.0.0.0", name=name, poll_seconds=0.5, leaving_seconds=LEAVING_SECONDS, key_file=api_key_file
    )
    run_server(PlanSource(plan), settings)


class PlanSource:
    """The engines of a plan. A new server starts with the one that has proved itself, even while there is a next."""

    def __init__(self, file: Path) -> None:
        self._file, self._has_started = file, False

    def current(self) -> str:
        self._plan = plan = ServingPlan.model_validate_json(self._file.read_bytes(), extra="ignore")
        self._engine = plan.next if plan.next and self._has_started else plan.first
        self._has_started = True
        return self._engine.digest

    def is_asked_for(self) -> bool:
        return self._plan.is_accepted or self._engine == self._plan.first

    def fetch(self, digest: str) -> AbstractContextManager["LocalEngine"]:
        from enginetune.cli.python.catalog import Catalog
        from enginetune.cli.serve import LocationSource

        return LocationSource(self._engine.uri, Catalog()).fetch(digest)
