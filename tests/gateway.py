"""Runs the store's gateway on loopback, and calls it with a tenant's keys."""

import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import httpx

from enginetune.store.objects import Store
from enginetune.store.tenant import Tenant
from enginetune_operator.store.keys import Account
from enginetune_operator.store.signing import DATE, PAYLOAD, Signable
from tests.builders import eventually
from tests.prometheus import samples
from tests.s3 import KEYS, free_ports

URI = "s3://enginetune"


def keys_of(tenant, writes=True, secret=KEYS["AWS_SECRET_ACCESS_KEY"]):
    account = Account(Tenant.named(str(tenant)), writes)
    return {"AWS_ACCESS_KEY_ID": account.key_id, "AWS_SECRET_ACCESS_KEY": account.secret_key(secret)}


@dataclass(frozen=True)
class Gateway:
    port: int
    metrics_port: int

    def store(self, keys, uri=URI, patience=60):
        place = {"AWS_ENDPOINT": f"http://127.0.0.1:{self.port}", "AWS_REGION": "us-east-1"}
        return Store(uri, variables=keys | place, retry_timeout=patience)

    def store_of(self, tenant, writes=True, uri=URI):
        """The store that the tenant's jobs are given."""
        return self.store(keys_of(tenant, writes), Tenant.named(str(tenant)).root(uri))

    def send(self, method, path, query=None, headers=None, body=b"", age=0, keys=None):
        """By default as `team`. The path is left as it is spelled."""
        date = (datetime.now(UTC) - timedelta(minutes=age)).strftime("%Y%m%dT%H%M%SZ")
        signed = {"host": "store", DATE: date, PAYLOAD: "UNSIGNED-PAYLOAD"} | (headers or {})
        request = Signable(method, path, query or {}, signed, "us-east-1")
        login = {"Authorization": request.authorization(*(keys or keys_of("team")).values())}
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"{path}?{request.query_string}", body, signed | login)
            with connection.getresponse() as answer:
                return answer.status, answer.read()

    def metric(self, name, **labels):
        text = httpx.get(f"http://127.0.0.1:{self.metrics_port}/metrics", trust_env=False).text
        return sum(samples(text, f"enginetune_store_{name}", **labels))


def bundled(s3, folder=None, *flags):
    """The flags for a gateway before this SeaweedFS. With its folder, it also keeps the disk."""
    places = {"bundled": "s3"} | ({"master": "master", "volume-server": "volume"} if folder else {})
    found = [f"--{flag}=http://127.0.0.1:{s3.ports[f'{part}.port']}" for flag, part in places.items()]
    return [URI, *found, *([f"--folder={folder}"] if folder else []), *flags]


@contextmanager
def running_gateway(*arguments, **variables):
    port, metrics_port = free_ports(2)
    command = [sys.executable, "-m", "enginetune_operator.store", *arguments, "--host=127.0.0.1"]
    command += [f"--port={port}", f"--metrics-port={metrics_port}"]

    def listens():
        assert process.poll() is None
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, env=os.environ | KEYS | variables) as process:
        try:
            eventually(listens)
            yield Gateway(port, metrics_port)
        finally:
            process.terminate()
