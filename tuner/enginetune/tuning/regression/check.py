"""The regression check's measurement: a winner against the engine that it would replace."""

from dataclasses import dataclass
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.engine import CheckResult, Comparison, StoredEngine
from enginetune.api.errors import EnginetuneError
from enginetune.backends.context import TuningContext
from enginetune.catalog.files import is_whole, prefix_of
from enginetune.catalog.rules.regression import by_records, not_compared, why_unrelated
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, LocalEngine, Origin, fetch
from enginetune.store.objects import Store
from enginetune.tuning.regression.compare import compare, why_not_here
from enginetune.tuning.regression.inputs import from_prepared, probes_of


@dataclass(frozen=True)
class RegressionCheck:
    """Compares a winner with the current engine, side by side where that loads here."""

    store: Store
    context: TuningContext
    current: Entry | None
    seconds: float

    def compare(self, winner: StoredEngine, folder: Path) -> Comparison | None:
        """No trouble with the old engine can keep the new one from being published."""
        if not (current := self.current) or current.name == winner.name:
            return None
        if why := why_unrelated(current.spec, winner):
            return not_compared(current.name, winner, why)
        self.context.report(f"Comparing with the current engine, {current.name}")
        if not current.spec.uri.startswith(f"{self.store.uri}/"):
            return by_records(current.name, current.spec, winner, "it is in another store")
        remote = None if self.store.folder else Store(current.spec.uri, retry_timeout=RETRY_TIMEOUT_SECONDS)
        origin = Origin(current.spec.uri, remote)
        try:
            if why := why_not_here(current.spec):
                return by_records(current.name, origin.read(current.spec.digest)[0], winner, why)
            before = fetch(origin, current.spec.digest, self.context.folder / "current")
        except EnginetuneError as error:
            found = by_records(current.name, current.spec, winner, f"its files cannot be used ({error.reason})")
            if (
                found.problems
                or is_whole(self.store, prefix_of(current), current.spec.digest)
                or current.spec.model.digest != winner.model.digest
            ):
                return found
            # The same model at any speed is better than an engine that nobody can load.
            return not_compared(current.name, winner, "it has lost its files").replace(result=CheckResult.PASSED)
        model, task = self.context.model, self.context.spec.accuracy.task
        probes = probes_of(model, task.max_drop if task else None)
        found = compare(before, LocalEngine(folder, winner, ""), from_prepared(model), self.seconds, probes=probes)
        return found.replace(against=current.name)
