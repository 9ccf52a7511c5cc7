"""Lets a model's copy with fixed noise stand in for it, where the values of random outputs are compared.

Each candidate is built from the copy as it is from the model. The examples hold the copy's answers.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from enginetune.backends.context import TuningContext
from enginetune.graph.cache import StepCache
from enginetune.model.prepared import FIXED_NOISE_FILE, INFO_FILE, MODEL_FILE, PreparedModel
from enginetune.tuning.measure.accuracy import AccuracyReport


def fixed_noise_context(context: TuningContext) -> TuningContext | None:
    """Returns the context in which the copy is built, or None if the model has no such copy."""
    model, folder = context.model, context.folder / "fixed-noise"
    if not (model.folder / FIXED_NOISE_FILE).exists() or model.decoder:
        return None
    info = model.info.replace(facts=model.info.facts.replace(unrepeatable_outputs=[]))

    def write(prepared: Path) -> None:
        # Not linked, since ONNX refuses external weights that are.
        shutil.copytree(model.path.parent, (prepared / MODEL_FILE).parent, copy_function=shutil.copyfile)
        shutil.copyfile(model.folder / FIXED_NOISE_FILE, prepared / MODEL_FILE)
        for file in model.folder.iterdir():
            if file.name not in (FIXED_NOISE_FILE, INFO_FILE, model.path.parent.name):
                (prepared / file.name).symlink_to(file.resolve())

    prepared = StepCache(folder, info.facts.weight_bytes).get("prepared", write)
    return replace(context, model=PreparedModel(prepared, info), folder=folder / "builds")


def with_values(own: AccuracyReport, fixed: AccuracyReport) -> AccuracyReport:
    """Returns an engine's report, with the copy's figures for the outputs whose values could not be compared."""
    compared = {output.name: output for output in fixed.outputs}
    names = {output.name for output in own.outputs if output.uncompared and not output.problem}
    return own.replace(
        outputs=[compared[output.name] if output.name in names else output for output in own.outputs],
        task=own.task if own.task and own.task.output not in names else fixed.task,
    )
