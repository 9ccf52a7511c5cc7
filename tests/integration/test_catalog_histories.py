"""Random histories of one model's jobs and commands, in a folder and through the reconciler.

The search is left out: a job's engine is the stored fixture with that job's figures. All else is the product's own.
"""

import json
import os
import random
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

import enginetune
from enginetune.api.errors import BadInputError
from enginetune.api.protocol import Report
from enginetune.api.spec import Target
from enginetune.api.status import ModelStatus, Phase
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.files import check_store, is_whole
from enginetune.catalog.rules.succession import current_names
from enginetune.store.objects import Store
from enginetune.tuning import cataloguing
from enginetune.tuning.observer import Observer
from enginetune.tuning.publish import published
from enginetune.tuning.run import Run
from enginetune_operator.kube.clock import to_text
from tests import builders
from tests.engines import write_engine
from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World

SEEDS = int(os.environ.get("HISTORY_SEEDS", "8"))
STEPS = ["tune"] * 4 + ["re-apply"] * 3 + ["expire", "restore", "promote", "roll back", "unpin", "prune", "prune"]


@dataclass(frozen=True)
class Job:
    name: str
    weights: str
    ms: float
    all_zero: bool
    spec: dict

    @property
    def model(self):
        return ModelStatus(name="tiny", digest=self.weights, inputs_digest="inputs")


class Site:
    def __init__(self, folder):
        self.store, self.tuned = Store(str(folder)), []
        self.catalog = enginetune.Catalog(folder)

    def search(self, job, name, work=None):
        self.tuned.append(job.name)
        fields = {"model": {"name": "tiny", "digest": job.weights}, "constantOutputs": ["y"] * job.all_zero}
        source = {"namespace": "default", "job": job.name, "target": "cpu"}
        created = to_text(1_800_000_000 + len(self.tuned))
        folder = self.store.folder / "engines/default" / name
        write_engine(folder, name, ms=job.ms, source=source, work=work, created=created, **fields)
        return published(self.run_of(job), name)

    def run_of(self, job):
        return Run(builders.job("m.onnx", job.name, **job.spec), self.store, self.store.folder / "scratch/job")


class Folder(Site):
    def apply(self, job):
        def tune_target(run, target, *, observer, current, work):
            return published(run, f"{job.name}-cpu") or self.search(job, f"{job.name}-cpu", work)

        with mock.patch.object(cataloguing, "tune_target", tune_target):
            cataloguing.tune_or_reuse(self.run_of(job), Target(name="cpu", device="cpu"), job.model, Observer())

    def expire(self, job):
        pass  # A folder keeps no jobs.

    def restore_engines(self, chance):
        pass


class Cluster(Site):
    """Also the API server, as far as the catalog calls it."""

    server = "the test's"

    def __init__(self, folder):
        super().__init__(folder)
        self.engines, self.worlds, self.uids = {}, {}, iter(range(10**6))

    @property
    def catalog(self):
        opened = ClusterCatalog(self)
        opened.connect, opened.stores = lambda uri: nullcontext(self.store), list
        catalog = enginetune.Catalog()
        catalog._opened = opened
        return catalog

    @catalog.setter
    def catalog(self, _):
        pass

    def find(self, path, selector="", cached=False):
        objects = self.engines.values() if path.endswith("engines") else [w.document for w in self.worlds.values()]
        return json.loads(json.dumps(list(objects)))

    def call(self, method, path, body):
        metadata = self.engines[Path(path).name]["metadata"]
        if method == "DELETE":
            del self.engines[metadata["name"]]
        for part, changes in body.get("metadata", {}).items():
            metadata[part] = {key: value for key, value in (metadata.get(part, {}) | changes).items() if value}

    def apply(self, job):
        uid = next(self.uids)
        world = World(tuning_job(job.name, targets=[{"name": "cpu", "device": "cpu"}], **job.spec))
        world.document["metadata"] |= {"namespace": "default", "uid": f"uid-{uid}"}
        world.engines, world.now = self.engines, world.now + uid
        world = self.worlds.setdefault(job.name, world)
        while world.reconcile() and world.status.phase is not Phase.SUCCEEDED:
            for pod in world.start_pods():
                if pod["metadata"]["labels"]["enginetune.dev/stage"] == "prepare":
                    stored = check_store(self.store, "default", job.weights).replace(time=to_text(world.now + 10**6))
                    world.end(pod, 0, Report(model=job.model.replace(stored=stored)))
                else:
                    world.end(pod, 0, Report.of_outcome(self.search(job, f"{job.name}-cpu-{uid}")))
            for each in world.jobs.values():
                each["status"]["conditions"] = [{"type": "Complete", "status": "True"}]

    def expire(self, job):
        self.worlds.pop(job.name, None)

    def restore_engines(self, chance):
        for engine in self.engines.values():
            engine["metadata"]["creationTimestamp"] = to_text(1_800_000_000 + chance.randrange(5))


def new_job(number, earlier, chance):
    weights = chance.choice(earlier).weights if earlier and chance.random() < 0.3 else f"sha256:{number}"
    all_zero = next((job.all_zero for job in earlier if job.weights == weights), chance.random() < 0.15)
    spec = {"search": {"seed": number}, "promotion": chance.choice(["auto", "auto", "manual"]), "rerun": number % 2}
    return Job(f"job{number}", weights, chance.choice([1, 1, 1, 0.5, 8]), all_zero, spec)


def play(site, chance):
    jobs, seen = [], set()

    def state():
        entries = site.catalog.list()
        return next((entry for entry in entries if entry.name in current_names(entries)), None), entries

    for step in chance.choices(STEPS, k=25):
        (before, entries), tuned = state(), len(site.tuned)
        expected = before
        if step == "tune" or not jobs:
            jobs.append(job := new_job(len(jobs), jobs, chance))
            site.apply(job)
            now, after = state()
            if now and now.spec.source.job == job.name:
                assert job.spec["promotion"] == "auto"
                assert not before or (now.spec.comparison.result, now.spec.comparison.against) == (
                    "passed",
                    before.name,
                )
                assert not before or (job.ms <= before.spec.latency_ms.p50 and not before.standing.pinned)
                assert not before or not job.all_zero or before.spec.constant_outputs
                expected = now
                seen.add("took over" if before else "first")
            seen |= {entry.standing.held for entry in after}
        elif step in ("re-apply", "expire", "restore"):
            chosen = chance.sample(jobs, len(jobs) if step == "restore" else 1)
            for job in chosen if step != "re-apply" else ():
                site.expire(job)
            if step == "restore":
                site.restore_engines(chance)
            for job in chosen if step != "expire" else ():
                site.apply(job)
            assert not set(site.tuned[tuned:]) & {entry.spec.source.job for entry in entries}
            seen |= {"tuned after a prune"} if site.tuned[tuned:] else set()
        elif step == "prune":
            assert site.catalog.prune(keep=chance.randrange(3), idle="0s")[1] == []
        elif step == "promote":
            expected = chance.choice(entries)
            site.catalog.promote(expected.name)
        elif step == "unpin" and before:
            site.catalog.promote("tiny", unpin=True)
        elif step == "roll back":
            try:
                expected = site.catalog.promote("tiny", rollback=True)
            except BadInputError:
                continue
            assert site.catalog.promote("tiny", rollback=True).name == expected.name
            assert expected.name in seen, "it has never been current"
            seen.add("rolled back")
        now, _ = state()
        assert (now and now.name) == (expected and expected.name), step
        assert not now or is_whole(site.store, now)
        seen.add(now and now.name)
    return seen


@pytest.mark.parametrize("site", [Folder, Cluster])
def test_what_is_current_changes_only_by_a_passed_check_or_a_command(site, tmp_path):
    seen = set()
    for seed in range(SEEDS):
        try:
            seen |= play(site(tmp_path / str(seed)), random.Random(seed))
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert {"took over", "rolled back", "tuned after a prune", "manual", "pinned", "superseded"} <= seen
