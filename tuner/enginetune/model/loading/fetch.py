"""Finds the model file in its source, and reads it."""

import functools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from enginetune.api.errors import InvalidModelError, SourceNotFoundError, installed
from enginetune.api.identity import derived_identity
from enginetune.api.messages import spec_field
from enginetune.api.spec import DimRange
from enginetune.api.validation import nearest
from enginetune.model.loading.recognize import is_exported_program, refuse_other_kinds
from enginetune.model.loading.shards import INDEX, fetch_shards, joint_digest
from enginetune.model.loading.tidy import all_nodes
from enginetune.model.sources import Source, gather
from enginetune.store.objects import file_digest

LIMITS_KEY = "enginetune.longest"
"""The entry of an exported module's metadata that holds `ModelFile.longest`."""
_CONFIG = "config.json"
_CHECKPOINTS = ("model.safetensors", INDEX)
_CHECKPOINT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".gguf"}


@dataclass(frozen=True)
class ModelFile:
    """A model file that has been fetched and parsed."""

    source: Source
    path: PurePosixPath
    local: Path
    digest: str
    weights: Mapping[str, Path] = field(default_factory=dict)
    """The files of a checkpoint that has to be exported."""
    is_checkpoint: bool = False
    """True if the job names a checkpoint, which may also have brought its own ONNX file."""
    architecture: str = ""
    """The class of transformers that was exported."""
    is_exported: bool = False
    """True if the model was exported here. `path` is then what it was exported from."""
    export_notes: Sequence[str] = ()
    fixed_axes: Sequence[str] = ()
    """The axes that its export has fixed, at the job's size for them if it gave one."""
    longest: Mapping[str, int] = field(default_factory=dict)
    """The largest size of each axis for which an export holds. Its file may answer beyond that, but not rightly."""

    @property
    def shown(self) -> str:
        return self.source.show(self.path)

    @property
    def name(self) -> str:
        return derived_identity(self.source.registered or self.shown.split("?")[0].removesuffix(self.path.suffix))[0]

    @property
    def version(self) -> str | None:
        """The version that a registry has given it."""
        return derived_identity(self.source.registered)[1] if self.source.registered else None

    def beside(self, location: PurePosixPath) -> Path | None:
        """Fetches a file that the model refers to."""
        return self.local.parent / location if self.is_exported else self.source.get_beside(self.path, location)

    def with_limits_of(self, model: onnx.ModelProto) -> "ModelFile":
        stated = next((entry.value for entry in model.metadata_props if entry.key == LIMITS_KEY), None)
        return replace(self, longest=json.loads(stated)) if stated else self

    def check_sizes(self, dims: Mapping[str, DimRange]) -> None:
        """Refuses ranges, as samples or the traffic give them, that go beyond those for which an export holds."""
        for axis, longest in self.longest.items():
            if axis in dims and dims[axis].max > longest:
                raise InvalidModelError(
                    f"The export of {self.shown} holds up to {axis}={longest}, and the job's calls reach "
                    f"{dims[axis].max}. Export it for those sizes, or set " + spec_field("inputs.dims", axis) + "."
                )

    def parse(self) -> onnx.ModelProto:
        if self.local.stat().st_size >= 2**31:
            raise InvalidModelError(
                f"{self.shown} has more than 2 GiB, which no ONNX file can. Export it with external weight files."
            )
        content = self.local.read_bytes()
        try:
            model = onnx.ModelProto.FromString(content)
        except DecodeError:
            model = onnx.ModelProto()
        if model.HasField("graph") and (model.opset_import or model.ir_version in (1, 2)) and _has_text_names(model):
            return model
        if content.startswith(b"\x08"):
            raise InvalidModelError(
                f"{self.shown} starts like an ONNX model, but is cut off or damaged: it has {len(content):,} bytes. "
                "Download or copy it again."
            )
        raise InvalidModelError(f"{self.shown} is not an ONNX model. Check the URI, or export the model to ONNX.")


def fetch_model(source: Source, pin: str | None, *, prefers_weights: bool = False) -> ModelFile:
    """Fetches a model, and holds it against its pin. `prefers_weights` passes over a checkpoint's own ONNX file."""
    path = source.path
    is_in_checkpoint = False
    if not (local := source.get(path)):
        path, is_in_checkpoint = _only_model(source, prefers_weights=prefers_weights)
        if not (local := source.get(path)):
            raise SourceNotFoundError(f"{source.show(path)} is a broken link. Download or copy the model again.")
    is_checkpoint = path.name in _CHECKPOINTS and source.get(path.with_name(_CONFIG)) is not None
    if not (is_checkpoint or is_exported_program(local)):
        refuse_other_kinds(local, source.show(path))
    weights = {path.name: local} | (fetch_shards(source, path, local) if is_checkpoint and path.name == INDEX else {})
    file = ModelFile(source, path, local, joint_digest(weights.values()))
    if pin and (pinned := "sha256:" + pin.removeprefix("sha256:").lower()) != file.digest:
        if len(weights) > 1 and pinned == file_digest(local):
            raise InvalidModelError(
                spec_field("model.sha256") + f" is the digest of {file.shown} alone, which holds no weights. "
                f"A pin now covers the shards too. If they are the right ones, set it to {file.digest}."
            )
        subject = f"{file.shown} with its shards" if len(weights) > 1 else file.shown
        raise InvalidModelError(
            f"{subject} has the digest {file.digest}, but " + spec_field("model.sha256") + f" is {pin}. "
            "The file is damaged or has changed: fetch it again, or update the pin."
        )
    return replace(file, weights=weights if is_checkpoint else {}, is_checkpoint=is_checkpoint or is_in_checkpoint)


def as_onnx(
    file: ModelFile,
    scratch: Path,
    dims: Mapping[str, DimRange],
    *,
    features: bool = False,
    for_pipeline: bool = False,
    for_refit: bool = False,
    image_size: Callable[[], tuple[int, int] | None] = lambda: None,
) -> ModelFile:
    """Exports a checkpoint or a torch.export archive to `scratch`, and checks it over `dims`.

    With `features`, a checkpoint is exported without its head. `for_refit` notes the weights' names in the file. A
    model whose path depends on the size of an image is exported for one: that of `dims`, or else `image_size`.
    """
    if not ((weights := file.weights) or is_exported_program(file.local)):
        return file
    with installed(f"Exporting {file.shown} to ONNX", "enginetune[export], or name an ONNX file"):
        import onnxscript  # noqa: F401

        from enginetune.model.loading.export import export, from_archive
        from enginetune.model.loading.export_check import OneSizeError

        if weights:
            from enginetune.model.loading.checkpoint import SIDES, from_checkpoint
    if weights:
        folder, shown = checkpoint_folder(file, scratch), file.source.show(file.path.parent)
        load = functools.partial(
            from_checkpoint, folder, shown, image_size=image_size, features=features, for_pipeline=for_pipeline
        )
    exportable, local = load() if weights else from_archive(file.local, file.shown), scratch / "exported" / "model.onnx"
    try:
        longest = export(exportable, local, file.shown, dims, for_refit=for_refit)
    except OneSizeError:
        usual = zip(SIDES, image_size() or (None, None), strict=True)
        file = replace(file, fixed_axes=SIDES)
        exportable = load(sides=[dims[axis].opt if axis in dims else size for axis, size in usual])
        longest = export(exportable, local, file.shown, dims, for_refit=for_refit)
    return replace(
        file,
        local=local,
        digest=file_digest(local),
        architecture=exportable.architecture,
        is_exported=True,
        export_notes=exportable.notes,
        longest=longest,
    )


def checkpoint_folder(file: ModelFile, scratch: Path) -> Path:
    """Returns a new folder with a checkpoint's settings, and the very weights that its pin was held against."""
    folder = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=scratch))
    gather(file.source, file.path.parent, [_CONFIG, "generation_config.json"], folder)
    for name, fetched in file.weights.items():
        (folder / name).symlink_to(fetched)
    return folder


def not_found(source: Source, uri_field: str) -> SourceNotFoundError:
    folder = source.path.parent
    try:
        beside = [path.name for path in source.files(folder) if path.parent == folder]
    except SourceNotFoundError:
        beside = []
    match = nearest(source.path.name, beside)
    advice = f"Did you mean {match}?" if match else "Check " + uri_field + "."
    return SourceNotFoundError(f"{source.show(source.path)} does not exist, or is an empty folder. " + advice)


def _has_text_names(model: onnx.ModelProto) -> bool:
    """True if all names are text. Protobuf hands over a name that is not valid UTF-8 as bytes, and does not fail."""
    values = [*model.graph.input, *model.graph.output, *model.graph.value_info]
    names = [axis.dim_param for value in values for axis in value.type.tensor_type.shape.dim]
    names += [value.name for value in values] + [node.name for node in all_nodes(model)]
    return all(isinstance(name, str) for name in names)


def _only_model(source: Source, *, prefers_weights: bool) -> tuple[PurePosixPath, bool]:
    """Returns the model that a folder stands for, and whether the folder is a checkpoint."""
    folder = source.path
    if not (files := [path.relative_to(folder) for path in source.files(folder)]):
        raise not_found(source, spec_field("model.uri"))
    # Hidden files include the ._model.onnx that macOS leaves beside each file.
    visible = [path for path in files if not any(part.startswith(".") for part in path.parts)]
    models = [path for path in visible if path.suffix.lower() == ".onnx"]
    weights = [path for path in visible if str(path) in _CHECKPOINTS and PurePosixPath(_CONFIG) in visible][:1]
    # A checkpoint on the Hub often brings a dozen ONNX files, for as many precisions.
    if len(models) == 1 or weights:
        return folder / (models if len(models) == 1 and not (prefers_weights and weights) else weights)[0], bool(
            weights
        )
    if models:
        names = ", ".join(map(str, models[:12]))
        raise InvalidModelError(f"{source.show(folder)} is a folder with {len(models)} models: {names}. Name one.")
    if len(archives := [path for path in visible if path.suffix == ".pt2"]) == 1:
        return folder / archives[0], False
    has_checkpoint = any(path.suffix in _CHECKPOINT_SUFFIXES for path in visible)
    advice = (
        "Save its checkpoint as model.safetensors with a config.json, or export it to ONNX"
        if has_checkpoint
        else "Name the model's file"
    )
    raise InvalidModelError(f"{source.show(folder)} is a folder without an .onnx file. {advice}.")
