"""Requests for the tests of child processes. They are apart from those tests so that a child imports little."""

import os
import subprocess
import time
from pathlib import Path

from enginetune.api.errors import EnginetuneError
from enginetune.child import notify, remove_if_orphaned


class FieldError(EnginetuneError):
    def __init__(self, *, place, problem):
        super().__init__(f"{place}: {problem}")
        self.place = place


def chatter(answer):
    os.write(1, b"\x80 half a line")
    notify("halfway")
    os.write(2, bytes(2**20))
    return answer


def fail(error):
    raise error


def fail_at_field(place, problem):
    raise FieldError(place=place, problem=problem)


def crash_beside_a_fork():
    if not os.fork():
        time.sleep(600)
    os.abort()


def compile_forever(scratch):
    remove_if_orphaned(Path(scratch))
    with subprocess.Popen(["sleep", "600"]):
        notify("compiling")
