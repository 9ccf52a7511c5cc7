"""Lets `enginetune.tune` take a torch.nn.Module: it is exported here, and the job gets that file."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginetune.api.errors import installed
from enginetune.api.validation import parse_job
from enginetune.cli.python.jobs import document_of, overrides_of
from enginetune.model.sample_formats.records import LABEL_NAMES
from enginetune.store import layout


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a module has imported PyTorch.
    return torch is not None and isinstance(source, torch.nn.Module)


def exported(module: Any, name: str | None, keywords: Mapping[str, Any], output: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the ONNX file and the keywords that stand for a module. Its next export replaces the file."""
    with installed("Tuning a torch.nn.Module", "enginetune[export]"):
        import onnxscript  # noqa: F401

        from enginetune.model.torch_module.export import export_module, unwrapped
    own = re.sub(r"[^A-Za-z0-9]+", "-", name or type(unwrapped(module)).__name__)[:63].strip("-") or "module"
    settings = {**keywords, "model_name": keywords.get("model_name") or own, "samples": None}
    # A wrong keyword is refused before the export, which takes long.
    spec = parse_job(document_of("module.onnx", name, overrides_of(settings, output))).spec
    path, task = output / layout.MODULE(name=str(spec.model.name)), spec.accuracy.task
    labels = [task.labels] if task and task.labels else LABEL_NAMES
    samples = export_module(module, keywords.get("samples"), path, spec.inputs.dims, labels, for_refit=bool(spec.refit))
    return path, settings | {"samples": samples}
