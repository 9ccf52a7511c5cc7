"""The token logins of hosted registries, on loopback, in front of the reference registry, which keeps the content.

It follows the token specification of the distribution project, Quay's endpoints/v2/v2auth.py, and Azure's reference for
/oauth2/token.
"""

import base64
import json
import re
import secrets
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.registry import PASSWORD, USER

REFRESH_TOKEN = "test-refresh-token"
_BASIC = f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}"


class TokenRegistry(ThreadingHTTPServer):
    def __init__(self, behind, kind):
        """`kind` is hub, quay, azure, web (a site that is no registry) or silent (no token ever comes)."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.kind, self.host = behind, kind, f"127.0.0.1:{self.server_port}"
        self.tokens, self.repositories, self.requests = {}, set(), []
        self.closing = threading.Event()


@contextmanager
def token_registry(behind, kind):
    with TokenRegistry(behind, kind) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.kind == "web":
            return self._answer(200, b"<!doctype html><title>Welcome</title>", {"Content-Type": "text/html"})
        if url.path == "/token":
            return self._grant(dict(parse_qsl(body.decode() if self.command == "POST" else url.query)))
        name = re.match("/v2/(.+)/(manifests|blobs)/", url.path)[1]
        needed = ["pull"] if self.command in ("GET", "HEAD") else ["pull", "push"]
        if not {(name, action) for action in needed} <= server.tokens.get(self.headers["Authorization"], set()):
            scope = f"repository:{name}:{','.join(needed)}"
            challenge = f'Bearer realm="http://{server.host}/token",service="{server.kind}",scope="{scope}"'
            return self._answer(401, b"", {"WWW-Authenticate": challenge})
        server.requests.append((self.command, url.path))
        with closing(HTTPConnection(server.behind.host)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers) | {"Authorization": _BASIC})
            answer = connection.getresponse()
            return self._answer(answer.status, answer.read(), dict(answer.headers))

    do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    def _grant(self, asked):
        server = self.server
        if server.kind == "silent":
            return server.closing.wait()
        if server.kind == "azure":
            is_known = (asked.get("grant_type"), asked.get("refresh_token")) == ("refresh_token", REFRESH_TOKEN)
        else:
            is_known = self.headers["Authorization"] == _BASIC
        if not is_known or asked["service"] != server.kind:
            return self._answer(401, b'{"errors": [{"code": "UNAUTHORIZED"}]}')
        _, name, actions = asked["scope"].split(":")
        if "push" in actions:
            server.repositories.add(name)
        # Quay grants nothing on a repository that is not there yet, and Docker Hub nothing on one without an owner.
        is_granted = {"quay": name in server.repositories, "hub": "/" in name}.get(server.kind, True)
        token = secrets.token_hex()
        server.tokens[f"Bearer {token}"] = {(name, action) for action in actions.split(",") if is_granted}
        return self._answer(200, json.dumps({"access_token" if server.kind == "azure" else "token": token}).encode())

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass
