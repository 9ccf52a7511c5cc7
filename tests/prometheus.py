"""Runs Prometheus and promtool, on loopback."""

import json
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.s3 import free_ports, program


def promtool(*arguments, stdin=None):
    command = [program("promtool", "prometheus"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(text, name, **labels):
    """The values of the series in a scrape that have this name and these labels."""
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


@dataclass(frozen=True)
class Prometheus:
    url: str
    started: float

    def ask(self, path, **query):
        """None until it has started."""
        try:
            answer = httpx.get(f"{self.url}/api/v1/{path}", params=query, trust_env=False, timeout=60)
        except httpx.ConnectError:
            return None
        if answer.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            return None
        assert answer.is_success, f"{query}: {answer.text}"
        return answer.json()["data"]

    def now(self, query):
        return (self.ask("query", query=query) or {}).get("result", [])

    def has_had(self, query):
        """Whether the query has given a number at any time since the start."""
        data = self.ask("query_range", query=query, start=self.started, end=time.time(), step=1)
        return any(value != "NaN" for series in data["result"] for _, value in series["values"])


@contextmanager
def running_prometheus(folder, scrapes, rules):
    intervals = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config = {"global": intervals, "scrape_configs": scrapes, "rule_files": [str(rules)]}
    (folder / "prometheus.json").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [program("prometheus", "prometheus"), f"--config.file={folder / 'prometheus.json'}"]
    command += [f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}", "--log.level=warn"]
    with subprocess.Popen(command) as process:
        try:
            yield Prometheus(f"http://{address}", time.time())
        finally:
            process.kill()
