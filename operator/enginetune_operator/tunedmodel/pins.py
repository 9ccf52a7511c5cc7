"""Makes the catalog serve the version that a TunedModel pins or accepts, and lets go of it again."""

from dataclasses import dataclass

from enginetune.api.catalog import Entry
from enginetune.api.engine import CheckResult, Hold
from enginetune.api.protocol import Problem
from enginetune.catalog.rules.admission import is_waiting, why_held
from enginetune.catalog.rules.regression import regression_note
from enginetune.catalog.rules.succession import Changes, current_of, promotion

HELD_BACK = "HeldBack"


@dataclass(frozen=True)
class Pins:
    """The engines of one slot, as one TunedModel may pin them."""

    group: list[Entry]
    owner: str
    """The name of the TunedModel, as a label."""
    accepted: str | None = None
    """Its acceptRegression."""

    @property
    def current(self) -> Entry | None:
        return current_of(self.group, self.group[0].slot) if self.group else None

    def pin(self, version: str) -> tuple[Changes, Problem | None]:
        """Returns the changes that pin a version. If none of its engines may serve, what serves is pinned."""
        current = self.current
        if current and self._holder not in (None, self.owner):
            advice = f"Give this one another model.name, or run: enginetune catalog promote {current.name} --unpin"
            return [], Problem.of("PinnedByAnother", f"The TunedModel {self._holder} has pinned this model. {advice}")
        named = [entry for entry in self.group if is_of(version, entry) and entry.state.is_admitted]
        accepted = [entry for entry in named if self._is_accepted(entry)]
        fitting = [entry for entry in named if entry in accepted or not is_barred(entry)]
        # A later engine of the pinned version, as for a new runtime, has passed its check and waits only for the pin.
        later = [entry for entry in fitting if current in fitting and self._waits_for_the_pin(entry)]
        chosen = max(
            later or accepted or fitting,
            key=lambda e: (e == current, e.state.revision, not e.state.regressed, e.created),
            default=current,
        )
        unmet = Problem.of("VersionNotFound", f"No engine has the version {version}. Correct spec.pinnedVersion.")
        unmet = self.why_barred(max(named, key=lambda entry: entry.created)) if named else unmet
        if not chosen or (chosen == current and self._holder):
            return [], None if fitting else unmet
        (_, state), *others = promotion(self.group, chosen, pin=True)
        return [(chosen, state.replace(pinned_by=self.owner)), *others], None if fitting else unmet

    def accept(self, latest: Entry) -> Changes:
        """Returns the changes that overrule a failed check, unless a person has pinned another engine."""
        current = self.current
        may_serve = self._is_accepted(latest) and not (current and current.state.pinned)
        return promotion(self.group, latest, pin=False) if may_serve else []

    def why_barred(self, entry: Entry) -> Problem:
        found, current = entry.spec.comparison, self.current
        check = f"{regression_note(found)}." if found else f"It is held back, as {why_held(entry.state)}."
        word = word_for(entry, current.spec.model.version if current else None)
        advice = f"To serve it all the same, set spec.acceptRegression to {word}."
        return Problem.of(HELD_BACK, f"{entry.name} did not pass its check. {check} {advice}")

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

    def _is_accepted(self, entry: Entry) -> bool:
        """A version is accepted once. A field that is left in place must not let a later image's regression through."""
        if not (self.accepted and is_barred(entry)):
            return False
        current = self.current
        is_spent = current and is_of(self.accepted, current) and has_failed(current)
        return self.accepted == entry.name or (is_of(self.accepted, entry) and not is_spent)

    def _waits_for_the_pin(self, entry: Entry) -> bool:
        return entry.state.held is Hold.PINNED and is_waiting(self.group, entry)


def has_failed(entry: Entry) -> bool:
    found = entry.spec.comparison
    return entry.state.regressed or bool(found and found.result is not CheckResult.PASSED)


def is_barred(entry: Entry) -> bool:
    """True if the engine has never been current, and no check vouches for it."""
    is_unvouched = has_failed(entry) or entry.state.held in (Hold.UNCHECKED, Hold.STATE_LOST)
    return entry.held_back and not entry.state.revision and is_unvouched


def word_for(entry: Entry, serving_version: str | None) -> str:
    """Returns the value of acceptRegression that tells an engine from the one that serves."""
    version = entry.spec.model.version
    return version if version and version != serving_version else entry.name


def is_of(version: str, entry: Entry) -> bool:
    model = entry.spec.model
    return model.digest.startswith(version) if version.startswith("sha256:") else model.version == version
