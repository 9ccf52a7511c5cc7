"""The function `enginetune.compare` puts two engines through the regression check."""

import os
from dataclasses import dataclass

from enginetune.api.engine import CheckResult, Comparison, StoredEngine
from enginetune.api.errors import BadInputError
from enginetune.api.messages import argument
from enginetune.api.units import to_seconds
from enginetune.catalog.rules.regression import by_records, regression_note
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.settings import absolute
from enginetune.tuning.regression import compare as comparing
from enginetune.tuning.regression import inputs as trial_inputs
from enginetune.tuning.regression.compare import LayerChange


@dataclass(frozen=True)
class Compared:
    """Two engines and how they compare. Printing it gives the verdict."""

    before: StoredEngine
    after: StoredEngine
    comparison: Comparison
    """The result of the regression check. Its `shapes` are empty if the engines could not be compared."""
    layers: list[LayerChange]
    """The change in each layer's time between the profiles from tuning, the largest first."""

    @property
    def regressed(self) -> bool:
        return self.comparison.regressed

    @property
    def result(self) -> CheckResult:
        """The verdict: passed, regressed, inconclusive or not-compared."""
        return self.comparison.result

    def __str__(self) -> str:
        return regression_note(self.comparison)


def compare(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str],
    *,
    catalog: Catalog | None = None,
    samples: str | os.PathLike[str] | None = None,
    time: str = "6s",
    tolerance: float | None = None,
    recorded: bool = False,
) -> Compared:
    """Compare the speed and the outputs of two engines: side by side if both load here, else by their records.

        result = enginetune.compare(old.best.uri, new.best.uri)
        assert result.result == "passed", result

    Each engine is a folder, a URI, or the name of an engine or a model in `catalog`. `tolerance` is the slowdown to
    accept, in percent: by default 3, or 5 by recorded figures. With `recorded`, nothing is run.
    """
    try:
        seconds = to_seconds(str(time))
    except ValueError as error:
        raise BadInputError(argument("time") + f": {error}.") from None
    if tolerance is not None and not tolerance >= 0:
        raise BadInputError(argument("tolerance") + ": give a percentage of zero or more.")
    share = None if tolerance is None else tolerance / 100
    first, second = ((catalog or Catalog()).fetch(engine) for engine in (before, after))
    old, new = first.record, second.record
    if recorded:
        found = by_records(old.name, old, new, "that was asked for", share)
    else:
        calls, probes = trial_inputs.inputs_for(second, absolute(samples) if samples else None)
        found = comparing.compare(first, second, calls, seconds, share, probes)
    return Compared(old, new, found, comparing.layer_changes(old, new))
