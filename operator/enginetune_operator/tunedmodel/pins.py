"""Makes the catalog serve the version that a TunedModel pins, and lets go of it again."""

from dataclasses import dataclass

from enginetune.api.catalog import Entry
from enginetune.api.engine import Hold
from enginetune.api.protocol import Problem
from enginetune.catalog.rules.admission import is_waiting
from enginetune.catalog.rules.succession import Changes, current_of, promotion


@dataclass(frozen=True)
class Pins:
    """The engines of one slot, as one TunedModel may pin them."""

    group: list[Entry]
    owner: str
    """The name of the TunedModel, as a label."""

    @property
    def current(self) -> Entry | None:
        return current_of(self.group, self.group[0].slot) if self.group else None

    def pin(self, version: str) -> tuple[Changes, Problem | None]:
        """Returns the changes that pin a version. If no engine has it, what serves is pinned, so that it stays."""
        current = self.current
        if current and self._holder not in (None, self.owner):
            advice = f"Give this one another model.name, or run: enginetune catalog promote {current.name} --unpin"
            return [], Problem.of("PinnedByAnother", f"The TunedModel {self._holder} has pinned this model. {advice}")
        fitting = [entry for entry in self.group if _is_of(version, entry)]
        # A later engine of the pinned version, as for a new runtime, has passed its check and waits only for the pin.
        later = [entry for entry in fitting if current in fitting and self._waits_for_the_pin(entry)]
        chosen = max(
            later or fitting,
            key=lambda e: (e == current, e.state.revision, not e.state.regressed, e.created),
            default=current,
        )
        unmet = Problem.of("VersionNotFound", f"No engine has the version {version}. Correct spec.pinnedVersion.")
        if not chosen or (chosen == current and self._holder):
            return [], None if fitting else unmet
        (_, state), *others = promotion(self.group, chosen, pin=True)
        return [(chosen, state.replace(pinned_by=self.owner)), *others], None if fitting else unmet

    def unpin(self, latest: Entry) -> Changes:
        """Returns the changes that end the pin. The engine nearest to the latest job's that may serve takes over."""
        if self._holder != self.owner:
            return []
        successor = max(
            (entry for entry in self.group if not entry.held_back or self._waits_for_the_pin(entry)),
            key=lambda e: (e == latest, e.spec.model.digest == latest.spec.model.digest, e.created),
        )
        return promotion(self.group, successor, pin=False)

    @property
    def _holder(self) -> str | None:
        return current.state.pinned_by if (current := self.current) and current.state.pinned else None

    def _waits_for_the_pin(self, entry: Entry) -> bool:
        return entry.state.held is Hold.PINNED and is_waiting(self.group, entry)


def _is_of(version: str, entry: Entry) -> bool:
    model = entry.spec.model
    return model.digest.startswith(version) if version.startswith("sha256:") else model.version == version
