"""Prepares the models of a test, in its own process and its own folder."""

import itertools

import numpy as np
import onnx

from enginetune.api.spec import TuningJobSpec
from enginetune.model.examine import examine_model
from tests.models import MODELS, write_model


class Preparer:
    def __init__(self, folder):
        self._folders = (folder / str(number) for number in itertools.count())

    def folder(self):
        folder = next(self._folders)
        folder.mkdir()
        return folder

    def spec(
        self,
        model,
        *,
        samples=None,
        dims=None,
        values=None,
        state=None,
        traffic=(),
        sha256=None,
        pipeline=None,
        **fields,
    ):
        """`model` is a graph, the name of a hard model, or a URI; `samples` is arrays by name, or a URI."""
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := self.folder() / "model.onnx")
        elif model in MODELS:
            model = write_model(model, self.folder())
        if isinstance(samples, dict):
            np.savez(path := self.folder() / "samples.npz", **samples)
            samples = path
        inputs = {"samples": samples and {"uri": str(samples)}, "dims": dims or {}, "values": values or {}}
        inputs |= {"state": state} | ({"traffic": traffic} if traffic else {})
        return TuningJobSpec(model={"uri": str(model), "sha256": sha256, "pipeline": pipeline}, inputs=inputs, **fields)

    def __call__(self, model, **fields):
        return examine_model(self.spec(model, **fields), self.folder(), self.folder())
