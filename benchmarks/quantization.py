"""Tunes MiniLM and ResNet-50 to int8 on a CPU, and races them against NNCF and ONNX Runtime's own quantizer.

    python -m benchmarks.quantization minilm
    python -m benchmarks.quantization resnet-50 --photographs FOLDER

It needs nncf. All quantizers get the same ONNX file and the same samples, and are judged on others, one to a call.
MiniLM's are sentences of Python's language reference, unless --texts names others. Its score is the share of each
sentence's five nearest neighbours that stay. That of ResNet-50 is the share of photographs that keep their top class,
among those for which the original gives that class over 50%.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process
from PIL import Image, ImageOps
from tokenizers import Tokenizer

import enginetune
from benchmarks.cpu_speed import export_resnet
from benchmarks.embeddings import EXPORT, sentences
from enginetune.backends.openvino.library import core

Call = dict[str, np.ndarray]
Runner = Callable[[Call], np.ndarray]
DEFAULTS, NEIGHBOURS, UNSEEN, ROUNDS = "ONNX Runtime's defaults", 5, 600, 15


@dataclass(frozen=True)
class Case:
    model: Path
    samples: list[Call]
    unseen: list[Call]
    job: dict
    score: Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], float]
    timed: int
    """The calls of one turn."""


def neighbours_kept(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float:
    def nearest(states: Sequence[np.ndarray]) -> np.ndarray:
        means = np.array([each[0].mean(0) for each in states])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        return np.argsort(2 * np.eye(len(means)) - means @ means.T)[:, :NEIGHBOURS]

    return float(np.mean([np.isin(*pair) for pair in zip(nearest(got), nearest(wanted), strict=True)]))


def clear_classes_kept(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float:
    ours, theirs = np.concatenate(got), np.concatenate(wanted)
    is_clear = np.exp(theirs - theirs.max(1, keepdims=True)).sum(1) < 2
    return float(np.mean((ours.argmax(1) == theirs.argmax(1))[is_clear]))


def minilm(arguments: argparse.Namespace, _: Path) -> Case:
    texts = arguments.texts.read_text().splitlines() if arguments.texts else sentences()
    random.Random(0).shuffle(texts)
    tokenizer, count = Tokenizer.from_pretrained(EXPORT), min(len(texts) // 2, 600)
    tokenizer.no_padding()
    rows = [np.array([each.ids]) for each in tokenizer.encode_batch(texts[: count + UNSEEN])]
    calls = [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows]
    job = {
        "job": f"hf://{EXPORT}/onnx/model.onnx",
        "samples": texts[:count],
    }
    job["task"] = {"metric": "retrieval", "topK": NEIGHBOURS, "maxDrop": arguments.max_drop}
    return Case(
        Path(hf_hub_download(EXPORT, "onnx/model.onnx")), calls[:count], calls[count:], job, neighbours_kept, 40
    )


def resnet(arguments: argparse.Namespace, folder: Path) -> Case:
    def pixels(file: Path) -> Call:
        picture = ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
        values = (np.asarray(picture) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        return {"pixels": np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)}

    files = sorted(file for file in arguments.photographs.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    random.Random(0).shuffle(files)
    calls, count = list(map(pixels, files[: 200 + UNSEEN])), min(len(files) // 2, 200)
    export_resnet(model := folder / "resnet-50.onnx")
    job = {"job": model, "samples": {"pixels": np.concatenate([call["pixels"] for call in calls[:count]])}}
    return Case(model, calls[:count], calls[count:], job | {"max_relative_error": 0.2}, clear_classes_kept, 6)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = iter(calls)

    def get_next(self) -> Call | None:
        return next(self._calls, None)


def on_onnxruntime(path: Path) -> Runner:
    session = onnxruntime.InferenceSession(path)
    return lambda call: session.run(None, call)[0]


def rivals(case: Case, folder: Path, *, is_text: bool) -> dict[str, Runner]:
    import nncf  # Only now, since enginetune's import of OpenVINO turns off the telemetry that both use.

    found, samples = {DEFAULTS: on_onnxruntime(case.model)}, case.samples[:128]
    quant_pre_process(case.model, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
    if is_text:
        quantization.quantize_dynamic(prepared, folder / "int8.onnx", ["MatMul"], per_channel=True)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared, folder / "int8.onnx", Reader(samples), per_channel=True, activation_type=unsigned
        )
    found["ONNX Runtime's quantizer"] = on_onnxruntime(folder / "int8.onnx")
    settings = {"model_type": nncf.ModelType.TRANSFORMER} if is_text else {"preset": nncf.QuantizationPreset.MIXED}
    quantized = nncf.quantize(
        core().read_model(case.model), nncf.Dataset(samples), subset_size=len(samples), **settings
    )
    for name, properties in (("NNCF", {}), ("NNCF, the rest in fp32", {"INFERENCE_PRECISION_HINT": "f32"})):
        request = core().compile_model(quantized, "CPU", properties).create_infer_request()
        found[name] = lambda call, request=request: request.infer(call)[0]
    return found


def race(runners: Mapping[str, Runner], case: Case) -> None:
    answers = {name: list(map(run, case.unseen)) for name, run in runners.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for number in range(ROUNDS):
        calls = np.roll(case.unseen, -number * case.timed)[: case.timed]
        for name in np.roll(list(runners), number):
            time.sleep(0.1)  # The threads of the one before stop spinning.
            runners[name](calls[-1])
            started = time.perf_counter()
            list(map(runners[name], calls))
            seconds[name].append((time.perf_counter() - started) / len(calls))
    print("| Engine | Score | ms | Over the defaults, and the quartiles of that |\n|---|---|---|---|")
    for name, own in seconds.items():
        low, gain, high = np.percentile(np.divide(seconds[DEFAULTS], own), (25, 50, 75))
        score = case.score(answers[name], answers[DEFAULTS])
        print(f"| {name} | {score:.1%} | {1000 * np.median(own):.2f} | {gain:.2f}x ({low:.2f} to {high:.2f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("minilm", "resnet-50"))
    parser.add_argument("--texts", type=Path, help="a file with one text on each line")
    parser.add_argument("--photographs", type=Path, help="a folder of JPEG files, for ResNet-50")
    parser.add_argument("--max-drop", type=float, default=0.03, help="for MiniLM")
    parser.add_argument("--time", default="90s")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/quantization"))
    arguments = parser.parse_args()
    if not ((is_text := arguments.model == "minilm") or arguments.photographs):
        parser.error("resnet-50 needs --photographs")
    with tempfile.TemporaryDirectory() as temporary:
        case = (minilm if is_text else resnet)(arguments, Path(temporary))
        job = {"name": arguments.model, "target": "cpu", "time": arguments.time, "output": arguments.output}
        best = enginetune.tune(**case.job, **job).best
        print(
            f"{best.backend} {best.precision} {best.options}, {best.speedup}, {best.accuracy}, {best.uri}", flush=True
        )
        with enginetune.load(best.uri) as engine:
            ours = {"enginetune": lambda call: next(iter(engine.run(call).values()))}
            race(ours | rivals(case, Path(temporary), is_text=is_text), case)
            print(f"{len(case.unseen)} unseen samples. The original answered {engine.original_calls} of our calls.")


if __name__ == "__main__":
    main()
