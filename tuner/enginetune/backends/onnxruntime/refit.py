"""Makes weights refittable in ONNX Runtime. A weight that is also an input is never folded, and can be overridden."""

import shutil
from pathlib import Path

import onnx
from onnx import helper

from enginetune.api.base import fingerprint
from enginetune.backends.base import BuildRequest
from enginetune.graph.cache import StepCache

_FIRST_IR_WITH_OVERRIDES = 4


def with_overridable(request: BuildRequest) -> Path:
    """Returns a copy of the graph's folder, in which the refittable weights are inputs too."""
    path, names = request.graph.path, request.refittable

    def write(folder: Path) -> None:
        shutil.copytree(path.parent, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        model = onnx.load(path, load_external_data=False)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERRIDES)
        for tensor in model.graph.initializer:
            if tensor.name in names:
                model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        (folder / path.name).write_bytes(model.SerializeToString())

    cache = StepCache(request.folder / "overridable", request.model.info.facts.weight_bytes)
    return cache.get(fingerprint("overridable", str(path), sorted(names)), write)
