"""On random graphs, whatever would be published agrees with the original at fresh sizes and values.

DOMAIN_TEST_SECONDS makes it go on with further seeds for that long, and compile Inductor's programs. Run it with -s.
"""

import itertools
import os
import time
from collections import Counter

import numpy as np
import pytest

from enginetune.api.errors import CandidateError, InvalidSpecError
from enginetune.api.spec import DeviceKind
from enginetune.device.discover import describe
from enginetune.model.reference.distance import distance
from enginetune.model.reference.session import Reference, RunError
from tests.builders import candidate, context_for
from tests.publishing import published
from tests.random_graphs import DIMS, random_call, random_graph

SECONDS = float(os.environ.get("DOMAIN_TEST_SECONDS", "0"))
FIRST_SEED = int(os.environ.get("DOMAIN_TEST_SEED", "0"))
BACKENDS = ("onnxruntime", "openvino", "inductor")
GRAPHS, CALLS = 2, 40


def assert_agrees(engine, reference, seed):
    rng = np.random.default_rng(seed)
    for call in (random_call(rng) for _ in range(CALLS)):
        try:
            expected = reference.run_again(call)
        except RunError:
            continue
        for name, got in engine.run(call).items():
            is_right = distance(got, expected[name]) < 1e-3 if got.dtype.kind == "f" else (got == expected[name]).all()
            assert is_right, f"seed {seed}: {name} differs for an image of {call['image'].shape}, ids {call['ids']}"


@pytest.mark.timeout(SECONDS + 600)
def test_published_engines_agree_with_the_original(tmp_path):
    ends, ran, graphs = time.monotonic() + SECONDS, Counter(), 0
    for seed in itertools.count(FIRST_SEED):
        if graphs >= GRAPHS and time.monotonic() > ends:
            break
        (folder := tmp_path / str(seed)).mkdir()
        try:
            context = context_for(graph := random_graph(seed), folder, describe(DeviceKind.CPU), dims=DIMS)
        except InvalidSpecError:  # The original refuses an end of the ranges.
            continue
        reference, graphs = Reference(graph, folder / "original.onnx", folder), graphs + 1
        for backend in BACKENDS:
            try:
                engine = published(
                    context, candidate("fp32", 2, 1, backend), draft=backend == "inductor" and not SECONDS
                )
            except CandidateError as error:
                print(f"Seed {seed}: {backend} is dropped: {error}")
                continue
            with engine:
                assert_agrees(engine, reference, seed)
            ran[backend] += 1
    print(f"Of {graphs} graphs, these were published: {dict(ran)}")
    assert all(ran[backend] >= 0.75 * graphs for backend in BACKENDS)
