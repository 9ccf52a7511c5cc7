"""The results of the doctor's checks."""

from enum import StrEnum

from pydantic import computed_field, field_validator

from enginetune.api.base import Record
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import redact


class Status(StrEnum):
    """The way that a check ended. Only a failure changes the exit status."""

    PASSED = "passed"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


class Finding(Record):
    """The result of one check. Its texts hold no secret."""

    check: str
    """The check's name: driver, sharing, store, a back end's name, or tuning for the whole."""
    status: Status
    message: str
    """What was found and, unless the check passed, what to do."""
    details: dict[str, str] = {}
    log: str | None = None
    """The last output of a process that failed."""

    @field_validator("message", "log")
    @classmethod
    def _redacted(cls, text: str | None) -> str | None:
        return text and redact(text)

    @field_validator("details")
    @classmethod
    def _redacted_details(cls, details: dict[str, str]) -> dict[str, str]:
        return {name: redact(text) for name, text in details.items()}


class Diagnosis(Record):
    """All findings, and the machine that they are about."""

    device: DeviceInfo
    versions: dict[str, str]
    findings: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(finding.status is not Status.FAILED for finding in self.findings)
