"""A back end that fails as its variable FAULT says, in ways that no real one does on demand."""

import os
import signal
import time

from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.onnxruntime.backend import OnnxRuntime


class Faulty(OnnxRuntime):
    name, title, devices = BackendName("faulty"), "Faulty", frozenset({DeviceKind.CPU})

    def version(self, device):
        match os.environ["FAULT"]:
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(600)
            case "secret":
                raise BackendUnavailableError(f"https://me:hunter2@host/x refused {os.environ['LICENCE_TOKEN']}")
        return "1.0"

    def load_host(self, request):
        session = super().load_host(request)
        if os.environ["FAULT"] == "stale":
            session.refit = lambda _: None
        return session
