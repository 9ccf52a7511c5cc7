"""Logs for machines in a pod, and for people in a terminal. Neither shows a credential."""

import json
import logging
import os
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from enginetune.api.messages import redact

LEVEL_VARIABLE = "ENGINETUNE_LOG_LEVEL"
# What a line can be about. Give one as `extra={"trial": 7}`, for a task to `about`, or for a process to `for_pod`.
FIELDS = ("namespace", "job", "target", "worker", "trial", "outcome", "reason")
_OWN_LOGGERS = ("enginetune", "enginetune_operator")
_TASK: ContextVar[dict[str, str]] = ContextVar("enginetune_log_context")


class JsonFormatter(logging.Formatter):
    """One object a line, whatever the message holds."""

    def __init__(self, **context: str | int | None) -> None:
        super().__init__()
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        context = self._context | _TASK.get({})
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": redact(record.getMessage()),
            **{name: getattr(record, name, context.get(name)) for name in FIELDS},
            "logger": record.name,
            "exception": redact(self.formatException(record.exc_info)) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)


class ReadableFormatter(logging.Formatter):
    """Formats a record as a line for a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        text = redact(f"{level}{super().format(record)}")
        # A name in a model must not move the cursor or recolour the terminal.
        return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


class _StandardError(logging.Handler):
    """Looks up sys.stderr for each line, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def for_terminal() -> None:
    """Warnings only: a command shows its progress by other means."""
    _install(ReadableFormatter(), logging.WARNING)


def for_pod(**context: str | int | None) -> None:
    """JSON, with `context` on every line. Someone who runs a pod's command by hand still gets readable lines."""
    _install(ReadableFormatter() if sys.stderr.isatty() else JsonFormatter(**context), logging.INFO)
    logging.captureWarnings(True)


def about(**context: str) -> None:
    """What the lines of this asyncio task are about from now on."""
    _TASK.set(context)


def _install(formatter: logging.Formatter, level: int) -> None:
    handler = _StandardError()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    levels, wanted = logging.getLevelNamesMapping(), os.environ.get(LEVEL_VARIABLE, "")
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(levels.get(wanted.upper(), level))
    if wanted and wanted.upper() not in levels:
        logging.getLogger(__name__).warning("%s=%s is ignored; use debug, info or warning.", LEVEL_VARIABLE, wanted)
