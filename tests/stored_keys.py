"""Computes the keys that stored studies, repairs and engines are found by, for fixed models, jobs and devices."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import onnx

from enginetune.api.base import fingerprint
from enginetune.api.spec import TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.onnxruntime.passes.dynamic_int8 import fuse_products
from enginetune.backends.onnxruntime.rewrites import REWRITES
from enginetune.backends.registry import backend
from enginetune.catalog.rules.admission import reuse_key
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.run import Run
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space_builder import build_space
from tests.builders import candidate
from tests.engines import FORMAT_1
from tests.preparing import Preparer
from tests.tensorrt_releases import RTX_GPU
from tests.unit.graph.networks import CPU, GPU, Encoder, images, residual_network

# Format 1 has no fused int8 products. They are fused after the nodes that a repair names have been lowered.
STORED_REWRITES = replace(REWRITES, passes=tuple(each for each in REWRITES.passes if each.run is not fuse_products))
RANGED = {"min": 2, "opt": 8, "max": 20}
MODELS = {
    "encoder": lambda prepare: prepare(Encoder("sdpa").model(), dims={"tokens": 8}),
    "ranged encoder": lambda prepare: prepare(Encoder("eager").model(), dims={"tokens": RANGED}),
    "residual": lambda prepare: prepare(residual_network(), samples=images(6)),
    "control flow": lambda prepare: prepare("control_flow"),
}
PLACES = {"cpu": (CPU, "onnxruntime"), "gpu": (GPU, "onnxruntime"), "tensorrt": (RTX_GPU, "tensorrt")}
JOBS = {
    "usual": {},
    "throughput": {"objective": {"goal": "throughput", "io": "device", "maxMemory": "4Gi"}},
    "refit": {"refit": {}},
    "named": {
        "search": {
            "precisions": ["fp32", "fp16", "int8"],
            "options": {
                "onnxruntime": {"*": ["default"], "pin_dimensions": [1], "inter_op_num_threads": [1, 2]},
                "tensorrt": {"workspace": ["1Gi"], "shape_input_headroom": [8]},
            },
        }
    },
}


def jobs_of(model_name: str) -> dict:
    """Weights inside branches and loops cannot be refitted. No release has prepared such a job, so none has keys."""
    return {job: fields for job, fields in JOBS.items() if (model_name, job) != ("control flow", "refit")}


def search_keys(model_name: str, place: str, folder: Path) -> dict:
    """For each job: the axes of its space, and the first guess at each precision with its keys."""
    model, (device, name) = MODELS[model_name](Preparer(folder)), PLACES[place]
    found = {}
    for job, fields in jobs_of(model_name).items():
        search = fields.get("search", {}) | {"backends": [name]}
        context = TuningContext(model, TuningJobSpec(model={"uri": "m"}, **fields | {"search": search}), device, folder)
        # The runtime for the CPU cannot say that it runs on a GPU.
        with mock.patch.object(type(backend("onnxruntime")), "version", return_value="0"):
            space = build_space(context)
            # The stored candidates are the first guesses for full batches.
            with mock.patch("enginetune.backends.options.shared.has_partial_batches", return_value=False):
                guesses = build_space(context)
        found[job] = {"axes": " ".join(f"{axis}={','.join(values)}" for axis, values in space.axes.items())}
        found[job]["space"] = fingerprint(space.axes)
        builder = Builder(replace(context, spec=context.spec.replace(refit=None)))
        for precision in space.branches[name].precisions:
            guess = guesses.first_guess(backend(name).name, precision, max(space.batch_sizes), 1)
            with mock.patch.object(type(backend("onnxruntime")), "rewrites", STORED_REWRITES):
                keys = [guess.key, Repairs(context).family(guess), _nodes(builder.rewrite(guess).path)]
            found[job][precision.value] = " ".join([*keys, str(guess)])
    return found


def job_keys() -> dict:
    (job,) = read_jobs(FORMAT_1 / "tuningjob.yaml")
    run = Run(job, None, None)
    return {
        "work": [reuse_key(job.spec, target, "sha256:0", "inputs", GPU, {"a": "1"}) for target in job.spec.targets],
        "run": [run.key, run.prefix],
        "candidate": candidate("int8", 8, 2, "tensorrt", workspace="2Gi").replace(keep=("fc",)).key,
    }


def _nodes(path: Path) -> str:
    """A repair is stored as the names of nodes."""
    return fingerprint(sorted((node.name, node.domain, node.op_type) for node in onnx.load(path).graph.node))
