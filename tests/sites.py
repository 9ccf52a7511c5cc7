"""A folder and a cluster that take jobs of one model, for the tests of random histories.

The search is left out: a job's engine is the stored fixture with that job's figures. All else is the product's own.
"""

import json
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import enginetune
from enginetune.api.protocol import Report
from enginetune.api.spec import Target
from enginetune.api.status import ModelStatus, Phase
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.files import check_store
from enginetune.catalog.folder import StoreCatalog
from enginetune.runtime.stored import fetch
from enginetune.store.objects import Store
from enginetune.tuning import local
from enginetune.tuning.publish import engine_name, published, store_engine
from enginetune.tuning.run import Run
from enginetune.tuning.search.trial import Observer
from enginetune_operator.kube.client import to_text
from tests import builders
from tests.engines import write_engine
from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World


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

    def search(self, job, name, reuse_key=None):
        self.tuned.append(job.name)
        fields = {"model": {"name": "tiny", "digest": job.weights}, "constantOutputs": ["y"] * job.all_zero}
        source = {"namespace": "default", "job": job.name, "target": "cpu"}
        created = to_text(1_800_000_000 + len(self.tuned))
        with tempfile.TemporaryDirectory() as temporary:
            fields |= {"ms": job.ms, "source": source, "work": reuse_key, "created": created}
            folder = write_engine(Path(temporary, "engine"), name, **fields)
            store_engine(self.run_of(job), fetch(str(folder)).record, folder)
        return published(self.run_of(job), name)

    def run_of(self, job):
        return Run(builders.job("m.onnx", job.name, **job.spec), self.store, self.store.folder / "scratch/job")


class Folder(Site):
    def apply(self, job):
        def tune_target(run, target, *, observer, current, reuse_key):
            return published(run, name := engine_name(run, target)) or self.search(job, name, reuse_key)

        with mock.patch.object(local, "tune_target", tune_target):
            local.tune_or_reuse(self.run_of(job), Target(name="cpu", device="cpu"), job.model, Observer())

    def run_of(self, job):
        return replace(super().run_of(job), catalog=StoreCatalog(self.store))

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
        opened.connect, opened.stores = lambda uri: nullcontext(Store(uri)), lambda _=None: []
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
