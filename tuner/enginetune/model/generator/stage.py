"""The steps of the prepare stage for a checkpoint with a decoding loop, in order."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from enginetune.api.accuracy import Metric
from enginetune.api.errors import InvalidModelError, InvalidSamplesError, InvalidSpecError, installed
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import ENCODER_FOLDER, DecoderSettings, PipelineKind
from enginetune.api.signature import CallRules, Signature
from enginetune.api.spec import DimRange, Inputs, ModelSource, SamplesSource, TuningJobSpec
from enginetune.model import limits, prepared
from enginetune.model.decoding import tensors
from enginetune.model.decoding.generation import Request
from enginetune.model.decoding.traces import Trace, summary, write_traces
from enginetune.model.encoding.audio import AudioEncoder
from enginetune.model.encoding.prompts import PromptEncoder
from enginetune.model.facts import graph_facts
from enginetune.model.generator import sizes
from enginetune.model.generator.original import ROUNDING, Original, Run, resized_source
from enginetune.model.generator.samples import read_prompts, read_windows
from enginetune.model.generator.settings import pipeline_parts, settings_notes
from enginetune.model.inputs.declared import declared_inputs, tensor_spec
from enginetune.model.loading.fetch import ModelFile, checkpoint_folder, fetch_model
from enginetune.model.loading.tidy import rename_axes, tidy
from enginetune.model.loading.weights import gather_weights
from enginetune.model.outputs import check_output_names
from enginetune.model.pipeline.choice import Intent
from enginetune.model.pipeline.parts import NoPipelineError, PipelineParts
from enginetune.model.prepared import CallFacts, ExampleKind, ModelInfo, PreparedModel, Purpose, ShapePoint
from enginetune.model.reference.session import Reference, RunError
from enginetune.model.sources import open_source
from enginetune.store.objects import bytes_digest, file_digest

if TYPE_CHECKING:
    from enginetune.model.loading.decoder import Generator

_METRICS = {PipelineKind.GENERATION: Metric.AGREEMENT, PipelineKind.TRANSCRIPTION: Metric.WER}
_PURPOSES = (Purpose.SEARCH, Purpose.HOLDOUT)
_EXAMPLES = 2
_CALIBRATION_EXAMPLES, _CALIBRATION_TOKENS = 8, 128
# Every trial replays a generation of this length. Only the winner gets the longest.
_SEARCH_LENGTH = 192
# Each generation of a check holds the keys and values of its source.
_TRACE_BYTES = 2**29
_HELD_AGAINST_PYTORCH = 2


@dataclass(frozen=True)
class _Samples:
    requests: list[Request]
    """What to answer. Each may reach the model's whole length."""
    labels: list[str | None]
    notes: list[str]


@dataclass(frozen=True)
class GeneratorStage:
    """Prepares the decoder into `folder`, and its encoder below that. It raises NoPipelineError if it cannot."""

    spec: TuningJobSpec
    kind: PipelineKind
    intent: Intent
    file: ModelFile
    folder: Path
    scratch: Path
    begin: Callable[[str], None]
    examine: Callable[[TuningJobSpec, Path, Path, Callable[[str], None]], PreparedModel]
    """Prepares an ONNX file, as the encoder is."""

    def run(self) -> PreparedModel:
        spec, folder = self.spec, self.folder
        self._check_task()
        file, generator, parts = self._load()
        assert parts.settings.decoder
        settings, samples = parts.settings.decoder, self._samples(parts)
        prompt = statistics.median_high(len(request.prompt) for request in samples.requests)
        sources = [array.shape[-1] for request in samples.requests for array in request.source.values()]
        dims = sizes.settle_dims(spec.inputs.dims, settings, prompt, sources)
        traffic = sizes.settle_traffic(spec, dims, prompt)

        model, digest, reference, encode = self._export(file, generator)
        signature = _signature(model, dims)
        check_output_names(spec.accuracy, [output.name for output in signature.outputs])
        row_bytes = sizes.row_bytes(signature.inputs, dims)
        rows = sizes.usual_batch_size(row_bytes)
        original = Original(signature.inputs, reference.run_again, encode, rows, dims[tensors.TOKENS_AXIS].max)

        self.begin("generating the answers that engines are checked against")
        try:
            first = samples.requests[0]
            joins = original.finds_rows_may_join(first.source, [token for token in first.prompt if token is not None])
            settings = settings.replace(joins=joins, batch_size=rows)
            traces = self._traces(original, settings, samples, dims, max(_TRACE_BYTES // row_bytes, _EXAMPLES))
            _hold_against_pytorch(generator, traces[Purpose.HOLDOUT], file.shown)
            self._write_examples(original, signature, traces, [call.dims for call in traffic])
        except RunError as error:
            raise NoPipelineError(f"The export of {file.shown} fails: {error}.") from None
        notes = [
            f"{type(generator.model).__name__} was exported to ONNX with its cache, and gave PyTorch's scores up to "
            f"{dims[tensors.PAST_AXIS].max + 1} tokens.",
            *settings_notes(generator.model),
            *samples.notes,
            *["Its positions count from the cache's length, so only rows of equal lengths share a step."] * (not joins),
        ]
        del original, reference, encode
        if generator.has_encoder:
            digest = bytes_digest((digest + self._prepare_encoder(samples, dims).info.digest).encode())

        vocabulary = int(signature.outputs[0].shape[1])
        ends = {tensors.IDS: vocabulary, tensors.POSITIONS: settings.longest}
        rules = CallRules(
            variants=[],  # Each step has another length, so no size is worth buffers and a CUDA graph of its own.
            index_limits={each.name: ends[each.name] for each in signature.inputs if each.name in ends},
            state=tensors.state_feeds(signature.inputs),
        )
        calls = CallFacts(
            traffic=traffic, is_given=True, rules=rules, served=sizes.served_sizes(dims, settings.longest)
        )
        (folder / prepared.CALLS_FILE).write_text(calls.to_json(), encoding="utf-8")
        parts = replace(parts, settings=parts.settings.replace(decoder=settings))
        parts.write(folder)
        info = ModelInfo(
            name=file.name,
            version=file.version,
            digest=parts.digest_with(digest),
            signature=signature,
            facts=graph_facts(model),
            data="samples" if spec.inputs.samples else "synthetic",
            points=[ShapePoint.OPT],
            max_batch=max(limits.MAX_TENSOR_BYTES // row_bytes, rows),
            notes=notes,
        )
        (folder / prepared.INFO_FILE).write_text(info.to_json(indent=1), encoding="utf-8")
        return PreparedModel(folder, info)

    def _check_task(self) -> None:
        if not (task := self.spec.accuracy.task):
            return
        if task.metric not in (Metric.ACCURACY, own := _METRICS[self.kind]):
            raise NoPipelineError(f"The job's metric is {task.metric}, and {self.kind} is scored by {own}.")
        if not self.spec.inputs.samples:
            raise InvalidSpecError(
                spec_field("accuracy.task") + " is scored on real inputs. Give " + spec_field("inputs.samples") + "."
            )

    def _load(self) -> tuple[ModelFile, "Generator", PipelineParts]:
        file, listens = self.file, self.kind is PipelineKind.TRANSCRIPTION
        if file.is_checkpoint and not (file.weights or self.spec.model.sha256):
            file = fetch_model(file.source, None, prefers_weights=True)
        if not file.weights:
            raise NoPipelineError(
                f"{self.kind.capitalize()} needs a checkpoint in safetensors, and {file.shown} is none."
            )
        has_encoder = bool(self.intent.own.config.get("is_encoder_decoder"))
        sizes.check_job(self.spec, has_source=has_encoder and not listens)
        with installed(f"Exporting {file.shown} to ONNX", "enginetune[export]"):
            import onnxscript  # noqa: F401

            from enginetune.model.loading.classes import load_checkpoint
            from enginetune.model.loading.decoder import Generator
        loaded = load_checkpoint(checkpoint_folder(file, self.scratch), file.source.show(file.path.parent))
        takes = "input_features" if listens else tensors.IDS
        if loaded.missing or not loaded.model.can_generate() or loaded.model.main_input_name != takes:
            raise NoPipelineError(f"{file.shown} is no whole model for {self.kind}, but a {loaded.name}.")
        try:
            parts = pipeline_parts(self.kind, loaded.model, self.intent.preprocessor, self.spec.inputs.dims)
        except InvalidSamplesError as error:  # The tokenizer and the settings for recordings raise it.
            raise NoPipelineError(str(error)) from None
        audio, filters = parts.settings.audio, parts.mel_filters
        features = (filters.shape[1], audio.window // audio.hop) if audio and filters is not None else None
        return file, Generator(loaded.model, features), parts

    def _samples(self, parts: PipelineParts) -> _Samples:
        given, settings, audio = self.spec.inputs.samples, parts.settings.decoder, parts.settings.audio
        assert settings
        source = open_source(given.uri, "SAMPLES" if given.secret_ref else "MODEL", self.scratch) if given else None
        notes: list[str] = (
            [] if given else ["It is tuned on made-up inputs. Give your own in " + spec_field("inputs.samples") + "."]
        )
        if audio and parts.mel_filters is not None:
            windows = read_windows(source, audio, AudioEncoder(audio, parts.mel_filters))
            labels = [window.label for window in windows]
            if None in labels and any(labels):
                labels = [None] * len(labels)
                notes.append("The transcripts are not used, as some recording has none, or is longer than a window.")
            requests = [Request(settings.start, settings.longest, {tensors.FEATURES: w.features}) for w in windows]
            return _Samples(requests, labels, notes)
        prompts, cut = read_prompts(source, given, PromptEncoder(settings, parts.tokenizer or ""))
        requests = [
            Request(settings.start, settings.longest, {tensors.IDS: np.array([tokens], np.int64)})
            if settings.start
            else Request(tokens, settings.longest)
            for tokens in prompts
        ]
        return _Samples(requests, [None] * len(requests), notes + cut)

    @property
    def _encoder_file(self) -> Path:
        return self.scratch / "encoder" / "exported" / "encoder.onnx"

    def _export(self, file: ModelFile, generator: "Generator") -> tuple[onnx.ModelProto, str, Reference, Run | None]:
        """Returns the decoder, its digest, its session, and a call of the encoder."""
        from enginetune.model.loading.decoder import export_generator

        exported, path = self.scratch / "decoder" / "decoder.onnx", self.folder / prepared.MODEL_FILE
        try:
            export_generator(generator, exported, self._encoder_file, file.shown, for_refit=bool(self.spec.refit))
        except InvalidModelError as error:
            raise NoPipelineError(str(error)) from None
        self.begin("loading it")
        own = replace(file, local=exported, digest=file_digest(exported), is_exported=True)
        model, digest = gather_weights(own, path.parent)
        tidy(model)
        rename_axes(model, dict.fromkeys(("seen", f"{tensors.TOKENS_AXIS} + {tensors.PAST_AXIS}"), tensors.SEEN_AXIS))
        _declare_outputs(model)
        encode = None
        if generator.has_encoder:
            encoder = onnx.load(self._encoder_file, load_external_data=False)
            encode = Reference(encoder, self._encoder_file, self.scratch / "encoder").run
        return model, digest, Reference(model, path, self.scratch), encode

    def _traces(
        self, original: Original, settings: DecoderSettings, samples: _Samples, dims: Mapping[str, DimRange], most: int
    ) -> dict[Purpose, list[Trace]]:
        """Returns the generations of each purpose, with a long one last. They share no sample if there are two."""
        traces, longest = {}, dims[tensors.PAST_AXIS].max + 1
        for first, purpose in enumerate(_PURPOSES):
            numbers = list(range(first, len(samples.requests), len(_PURPOSES)))[:most] or [0]
            requests = [replace(samples.requests[number], most_new=longest) for number in numbers]
            found = original.generations(requests, settings, self.spec.search.seed)
            found = [replace(trace, label=samples.labels[number]) for trace, number in zip(found, numbers, strict=True)]
            source, text = found[0].source, [token for trace in found for token in trace.tokens]
            if purpose is Purpose.HOLDOUT:
                source = resized_source(source, {name: dim.max for name, dim in dims.items()})
            length = longest if purpose is Purpose.HOLDOUT else min(longest, _SEARCH_LENGTH)
            traces[purpose] = [*found, original.long_generation(source, text, length)]
        return traces

    def _write_examples(
        self,
        original: Original,
        signature: Signature,
        traces: Mapping[Purpose, Sequence[Trace]],
        traffic: Sequence[Mapping[str, int]],
    ) -> None:
        def write(purpose: Purpose, kind: ShapePoint | ExampleKind, calls: Sequence[Mapping[str, int]]) -> None:
            own = traces.get(purpose, traces[Purpose.SEARCH])[:-1]
            texts = [token for trace in own for token in trace.tokens]
            starts = [number * len(texts) // len(calls) for number in range(len(calls))]
            examples = [
                original.example(own[number % len(own)].source, texts[start:] + texts[:start], call)
                for number, (start, call) in enumerate(zip(starts, calls, strict=True))
            ]
            prepared.write_examples(self.folder, signature, purpose, kind, examples)

        usual = {name: dim.opt for name, dim in signature.dims.items()}
        for purpose in _PURPOSES:
            write_traces(self.folder, purpose, traces[purpose])
            write(purpose, ShapePoint.OPT, [usual] * _EXAMPLES)
            write(purpose, ExampleKind.TRAFFIC, traffic)
        # A step has one token, which would show a calibration little.
        tokens = min(_CALIBRATION_TOKENS, signature.dims[tensors.TOKENS_AXIS].max)
        write(
            Purpose.CALIBRATION,
            ShapePoint.OPT,
            [usual | {tensors.TOKENS_AXIS: tokens, tensors.PAST_AXIS: 0}] * _CALIBRATION_EXAMPLES,
        )

    def _prepare_encoder(self, samples: _Samples, dims: Mapping[str, DimRange]) -> PreparedModel:
        scratch = self.scratch / "encoder"
        (calls := scratch / "samples").mkdir()
        for number, request in enumerate(samples.requests):
            np.savez(calls / f"{number:02}.npz", allow_pickle=False, **request.source)
        spec = TuningJobSpec(
            model=ModelSource(uri=str(self._encoder_file), name="encoder"),
            inputs=Inputs(
                samples=SamplesSource(uri=str(calls)) if self.spec.inputs.samples else None,
                dims={name: dim for name, dim in dims.items() if name == tensors.SOURCE_AXIS},
            ),
            search=self.spec.search.replace(batch_sizes=None),
        )
        return self.examine(
            spec, self.folder / ENCODER_FOLDER, scratch, lambda step: self.begin(f"its encoder: {step}")
        )


def _declare_outputs(model: onnx.ModelProto) -> None:
    """Gives the outputs the axes of the call. After a slice of a table, as in GPT-Neo, the exporter has a formula."""
    for output in model.graph.output:
        axes = output.type.tensor_type.shape.dim
        axes[0].dim_param = tensors.BATCH_AXIS
        if output.name != tensors.LOGITS:
            axes[2].dim_param = tensors.SEEN_AXIS


def _signature(model: onnx.ModelProto, dims: dict[str, DimRange]) -> Signature:
    inputs = [spec.replace(batch_axis=0) for spec in declared_inputs(model)]
    outputs = [tensor_spec(value).replace(batch_axis=0) for value in model.graph.output]
    axes = {axis for spec in (*inputs, *outputs) for axis in spec.shape if isinstance(axis, str)}
    if axes != {tensors.BATCH_AXIS, *dims}:
        raise NoPipelineError(f"The model's export has the axes {', '.join(sorted(axes))}, which no loop can serve.")
    return Signature(inputs=inputs, outputs=outputs, batch_dim=tensors.BATCH_AXIS, dims=dims)


def _hold_against_pytorch(generator: "Generator", traces: Sequence[Trace], shown: str) -> None:
    """PyTorch reads each text whole and alone, so this also checks the cache, the pieces and the padding."""
    for trace in (*traces[:_HELD_AGAINST_PYTORCH], traces[-1]):
        lengths = np.cumsum([len(piece) for piece in trace.pieces]).tolist()
        expected = replace(trace, scores=list(map(summary, generator.scores(trace.source, trace.tokens, lengths))))
        if (wrong := np.flatnonzero(~(expected.errors(trace) <= ROUNDING))).size:
            raise NoPipelineError(
                f"The export of {shown} does not give PyTorch's scores after {lengths[wrong[0]]} tokens. "
                "If shorter texts will do, set a lower max in " + spec_field("inputs.dims", tensors.PAST_AXIS) + "."
            )
