"""Makes a new stored engine from a refittable one and new weights, without building again."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import BadInputError, InvalidInputsError, LimitsNotMetError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import ENCODER_FOLDER
from enginetune.api.spec import Inputs, ModelSource, SamplesSource, TuningJobSpec
from enginetune.api.units import timestamp
from enginetune.model.prepare import prepare_model
from enginetune.model.prepared import Arrays, Purpose
from enginetune.pipelines.engine import load
from enginetune.runtime.refit.parts import shares_of
from enginetune.runtime.refit.weight_map import WEIGHTS_FILE, WeightMap
from enginetune.runtime.refit.weights import Weights, checked
from enginetune.runtime.stored import REPORT_FILE, TRIALS_FILE, LocalEngine
from enginetune.store.objects import bytes_digest, file_digest, folder_digests
from enginetune.tuning.measure.accuracy_check import AccuracyCheck

_UNCHECKED = "The accuracy of these weights is not known. Refit from a whole ONNX model to have it checked"


def refit_stored(
    engine: LocalEngine, weights: Path, parent: Path, *, samples: str | None, limits: AccuracyLimits
) -> tuple[Path, StoredEngine]:
    """The new engine is a folder in `parent`. It appears only once it has loaded and, if it can be, been checked."""
    maps = {part: own for part in ("", ENCODER_FOLDER) if (own := WeightMap.read(engine.folder / part))}
    if not maps:
        raise InvalidInputsError(
            f"{engine.record.name} has fixed weights. Tune the model again with " + spec_field("refit") + "."
        )
    if weights.suffix == ".onnx" and engine.record.pipeline and engine.record.pipeline.decodes:
        raise InvalidInputsError(
            f"{engine.record.name} was exported from a checkpoint. Give its weights as safetensors."
        )
    shares = zip(maps.items(), shares_of(weights, list(maps.values())), strict=True)
    arrays = {part: _newest(engine.folder / part, own, share) for (part, own), share in shares if share is not None}
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".refit-") as temporary:
        folder = Path(temporary) / "engine"
        # The trials and the report are about the old weights, and stay with them.
        for name in engine.record.files.keys() - {TRIALS_FILE, REPORT_FILE}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(engine.folder / name, folder / name)
        for part, newest in arrays.items():
            safetensors.numpy.save_file(newest, folder / part / WEIGHTS_FILE)
        if ENCODER_FOLDER in arrays and (encoder := engine.encoder):
            (folder / ENCODER_FOLDER / ENGINE_FILE).unlink()
            inner = _renamed(encoder.record, folder / ENCODER_FOLDER)
            (folder / ENCODER_FOLDER / ENGINE_FILE).write_text(inner.to_json(indent=1))
        record = _renamed(engine.record, folder)
        (folder / ENGINE_FILE).write_text(record.to_json(indent=1))
        if weights.suffix == ".onnx":
            record = _checked(record, folder, weights, samples, limits)
            (folder / ENGINE_FILE).write_text(record.to_json(indent=1))
        else:
            load(folder).close()
        target = parent / record.name
        if target.exists():
            raise BadInputError(f"{target} holds this engine with these weights already. Use it, or remove it first.")
        folder.rename(target)
    return target, record


def _newest(folder: Path, weight_map: WeightMap, weights: Weights) -> Arrays:
    """Returns these weights, with those of an earlier refit that they do not replace."""
    earlier = [folder / WEIGHTS_FILE] if (folder / WEIGHTS_FILE).is_file() else []
    pairs = (pair for source in (*earlier, weights) for pair in checked(source, weight_map))
    return {weight.name: np.ascontiguousarray(value, weight.dtype) for weight, value in pairs}


def _renamed(record: StoredEngine, folder: Path) -> StoredEngine:
    new = filter(Path.is_file, (folder / WEIGHTS_FILE, folder / ENCODER_FOLDER / WEIGHTS_FILE))
    digest = bytes_digest(" ".join([record.model.digest, *map(file_digest, new)]).encode())
    return record.replace(
        name=f"{record.name.rpartition('-')[0]}-{digest[-8:]}",
        created=timestamp(),
        model=record.model.replace(digest=digest, version=None),
        # No job has asked for these weights, and nobody has looked at their answers.
        reuse_key=None,
        format_version=2,
        accuracy=None,
        output_accuracy=[],
        comparison=None,
        constant_outputs=None,
        notes=[f"Refitted from {record.name}, whose timings it keeps", _UNCHECKED],
        files=folder_digests(folder),
    )


def _checked(
    record: StoredEngine, folder: Path, model: Path, samples: str | None, limits: AccuracyLimits
) -> StoredEngine:
    signature = record.signature
    inputs = Inputs(
        samples=SamplesSource(uri=samples) if samples else None, dims=signature.dims, values=signature.values
    )
    prepared = folder.with_name("prepared")
    prepared.mkdir()
    spec = TuningJobSpec(model=ModelSource(uri=str(model.absolute())), inputs=inputs)
    original = prepare_model(spec, prepared, pipeline_of=folder if record.pipeline else None)
    with load(folder) as engine:
        report = AccuracyCheck(original, Purpose.HOLDOUT).check((engine.run, engine.batch_size))
    excess, violation = report.worst(limits)
    if excess > 1:
        raise LimitsNotMetError(
            f"The refitted engine differs from {model}: {violation}. Either that model changed more than the "
            f"refittable weights, or the new ones do not suit {record.precision}. "
            "Tune it as a model of its own."
        )
    return record.replace(
        model=record.model.replace(digest=original.info.digest),
        accuracy=report.summary(original.info.data),
        output_accuracy=report.outputs,
        notes=[note for note in record.notes if note != _UNCHECKED],
    )
