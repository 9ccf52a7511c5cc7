"""Serves a folder on loopback, with the faults of a real server on request."""

import hashlib
import http.server
import ssl
import subprocess
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit


class FileServer(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = None
        # What goes wrong in each of the next answers: an HTTP status, "cut", "stall", or a URL to redirect to.
        self.faults = []
        self.requests = []

    def use_tls(self, certificate):
        """Writes a new self-signed certificate, with its key, to the file `certificate`."""
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
        places = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", certificate, "-out", certificate]
        subprocess.run([*command.split(), *places], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http", "https")


@contextmanager
def serving(folder, certificate=None):
    with FileServer(folder) as server:
        if certificate:
            server.use_tls(certificate)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, authorization = self.server, self.headers["Authorization"]
        server.requests.append((self.path, authorization))
        fault = server.faults.pop(0) if server.faults else None
        file = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if server.token and authorization != f"Bearer {server.token}":
            self.send_error(401)
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault == "stall":
            self.rfile.read(1)  # Returns when the client gives up.
        elif fault and "://" in fault:
            self._answer(302, {"Location": fault + self.path}, b"")
        elif not file.is_file():
            self._answer(404, {"X-Error-Code": "EntryNotFound"}, b"")
        else:
            content = file.read_bytes()
            # What the clients of the Hub and of the clouds need to know about a file.
            headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": "a" * 40}
            self._answer(200, headers | {"Last-Modified": self.date_time_string()}, content, cut=fault == "cut")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _answer(self, status, headers, content, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:10] if cut else content)
