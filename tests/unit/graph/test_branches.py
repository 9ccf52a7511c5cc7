import dataclasses

import pytest

from enginetune.api.spec import Objective, TuningJobSpec
from tests.preparing import Preparer
from tests.unit.graph.networks import CPU, GPU, Encoder, branch, images, residual_network

T4 = GPU.replace(name="Tesla T4", compute_capability="7.5")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return Preparer(tmp_path_factory.mktemp("network"))(residual_network(), samples=images(6))


def changed(model, data="samples", **facts):
    return dataclasses.replace(model, info=model.info.replace(data=data, facts=model.info.facts.replace(**facts)))


def job(**search):
    return TuningJobSpec(model={"uri": "model.onnx"}, search=search)


def offer(*arguments, **keywords):
    return branch(*arguments, **keywords)[0]


def first_guesses(found):
    return {option.name: option.first_guess for option in found.options if option.first_guess}


@pytest.mark.parametrize(
    ("device", "name", "expected"),
    [
        (GPU, "tensorrt", "fp32 tf32 fp16 bf16 int8 fp8"),
        (T4, "tensorrt", "fp32 fp16 int8"),
        (GPU, "onnxruntime", "fp32 tf32 fp16"),
        (CPU, "onnxruntime", "fp32 int8"),
    ],
)
def test_precisions_follow_the_device_and_the_back_end(network, device, name, expected):
    assert offer(network, job(), device, name=name).precisions == tuple(expected.split())


def test_a_precision_that_was_asked_for_in_vain_gets_a_note(network):
    assert branch(network, job(precisions=["fp8"]), T4, "tensorrt")[1] == [
        "fp8 skipped: it needs compute capability 8.9"
    ]


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"no_precision_risk": "the outputs are constant"}, "the outputs are constant"),
        ({"unrepeatable_outputs": ["y"]}, "'y' differs from run to run"),
        ({"precision": "fp16"}, "already computes in fp16"),
    ],
)
def test_nothing_is_reduced_where_the_examples_cannot_vouch_for_it(network, facts, reason):
    found, notes = branch(changed(network, **facts), job(), GPU, name="tensorrt")

    assert found.precisions == ("fp32", "tf32")
    assert reason in notes[0]


def test_calibration_on_synthetic_data_has_to_be_asked_for(network):
    synthetic, asking = changed(network, data="synthetic"), job(precisions=["fp16", "int8"])

    def calibrated(spec):
        on_cpu = {option.name: option.values for option in offer(synthetic, spec, CPU).options}
        return [
            "int8" in offer(synthetic, spec, GPU, name="tensorrt").precisions,
            "static" in on_cpu["quantization"],
        ]

    assert calibrated(job()) == [False] * 2
    assert calibrated(asking) == [True] * 2
    assert "name fp8 in spec.search.precisions" in branch(synthetic, asking, GPU, "tensorrt")[1][0]


def test_the_first_try_suits_the_model(network, prepare):
    encoder = prepare(Encoder("eager").model(), dims={"tokens": 8})
    convolutional = {"pin_dimensions", "reshape_stem"}

    assert set(first_guesses(offer(network, job(), GPU))) == convolutional
    assert set(first_guesses(offer(network, job(), GPU, name="tensorrt"))) == {"pin_dimensions"}
    assert "narrow_io" in first_guesses(
        offer(network, job().replace(objective=Objective(io="device")), GPU, name="tensorrt")
    )
    assert first_guesses(offer(network, job(), CPU)) == {"quantization": "static"}
    assert {"fuse_transformer", "pack_projections"} < set(first_guesses(offer(encoder, job(), GPU)))
    in_bulk = set(first_guesses(offer(encoder, job(batch_sizes=[32]), GPU)))
    assert in_bulk & {"fuse_transformer", "pack_projections"} == {"fuse_transformer"}
    assert "bf16" in offer(encoder, job(), GPU).precisions
    fused = dict.fromkeys(["pin_dimensions", "fuse_transformer", "pack_projections"], "1")
    assert first_guesses(offer(encoder, job(), CPU)) == fused | {"quantization": "balanced"}
