"""Names what a file is when it is not what it should be."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from enginetune.api.errors import InvalidModelError
from enginetune.api.messages import spec_field

_EXPORT = "Export the model to ONNX with torch.onnx.export, or name a torch.export archive or a checkpoint's folder"
_UNPACK = "Unpack it, and name the file inside"

# How each kind of file starts, what it is, and the fix. The first match counts.
_KINDS = [
    (rb"\Z", "an empty file", "Download or copy it again"),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to get the real file"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)",
        "an HTML page",
        "Use the link to the raw file (on Hugging Face, hf:// or /resolve/ in place of /blob/), and check for a login",
    ),
    (rb"\s*<(\?xml|Error)", "an XML document, perhaps a server's error", "Check the link and the right to read it"),
    (rb"PK\x03\x04.{26}[^\0]{0,200}(data\.pkl|/version|/data/\d)", "a PyTorch checkpoint", _EXPORT),
    (rb"\x80[\x02-\x05]", "a PyTorch checkpoint or another pickle", _EXPORT),
    (rb"PK\x03\x04", "a ZIP archive", _UNPACK),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh|.{257}ustar", "a compressed file or a tar archive", _UNPACK),
    (rb"[fp]trt|.{2}\0\0\{.{0,8192}?[fp]trt", "a TensorRT plan", "Give the ONNX model that it was built from"),
    (rb".{4}\0{4}\{", "a safetensors file, which has weights but no graph", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb".{4}ORTM", "a model in ONNX Runtime's .ort format", "Give the ONNX model that it was made from"),
    (rb".{4}TFL3", "a TensorFlow Lite model", "Convert it with tf2onnx"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", "Convert it with tf2onnx"),
    (rb"\x93NUMPY", "a NumPy array", "Name it in " + spec_field("inputs.samples.uri") + " if it holds samples"),
    (rb"\xff\xd8\xff|\x89PNG|RIFF", "an image or a recording", "Check the URI"),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "a text file", "Check the URI"),
]


def recognize(file: Path) -> tuple[str, str] | None:
    """Says what a file is and what to do about it, if it is of a known kind other than ONNX."""
    with file.open("rb") as stream:
        start = stream.read(16384)
    # An ONNX file opens with the field for its IR version, then that for its producer or its graph.
    if re.match(rb"\x08.[\x12\x1a\x22\x28\x32\x3a]", start, re.DOTALL):
        return None
    return next(((what, fix) for pattern, what, fix in _KINDS if re.match(pattern, start, re.DOTALL)), None)


def is_exported_program(file: Path) -> bool:
    """True if torch.export.save wrote the file."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return False


def refuse_other_kinds(file: Path, shown: str) -> None:
    if kind := recognize(file):
        raise InvalidModelError(f"{shown} is {kind[0]}, not an ONNX model. " + kind[1] + ".")
