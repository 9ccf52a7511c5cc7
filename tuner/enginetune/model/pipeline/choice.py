"""Chooses a model's pipeline, from what the job asks for and what the checkpoint says of itself."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from enginetune.api.errors import EnginetuneError, InvalidModelError, InvalidSamplesError, MissingDependencyError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import Activation, PipelineKind, PipelineSettings, TextInput, TextSettings
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import TuningJobSpec
from enginetune.model.inputs.axes import describe
from enginetune.model.inputs.declared import declared_inputs, tensor_spec
from enginetune.model.inputs.flow import Flow
from enginetune.model.loading.fetch import ModelFile
from enginetune.model.loading.tidy import standard_opset
from enginetune.model.outputs import class_scores
from enginetune.model.pipeline.fitting import check_sizes
from enginetune.model.pipeline.head import PROMPT_TOKENS, HeadBuilder, Normalize, Pooling
from enginetune.model.pipeline.image_settings import image_settings
from enginetune.model.pipeline.modules import Modules, read_modules, torch_class
from enginetune.model.pipeline.parts import NoPipelineError, PipelineParts
from enginetune.model.pipeline.tokenizer import text_settings
from enginetune.model.sample_formats.images import pixel_inputs
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sources import open_source

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_DECODERS = ("ForCausalLM", "LMHeadModel")
_TRANSLATORS = ("ForConditionalGeneration", "MTModel")
_ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_SCORES = "logits"


@dataclass(frozen=True)
class Intent:
    """What is known of a pipeline before the model is exported, which takes long."""

    asked: PipelineKind | None
    modules: Modules | None
    own: Preprocessor
    """The files beside the model."""
    preprocessor: Preprocessor
    """Those that the job names, or else the same."""

    @classmethod
    def of(cls, spec: TuningJobSpec, file: ModelFile, scratch: Path) -> "Intent":
        beside = file.path.parent  # Repositories keep their ONNX files in a folder of that name.
        own = preprocessor = Preprocessor(file.source, [beside, beside.parent][: 1 + (beside.name == "onnx")], scratch)
        if spec.inputs.preprocessor:
            source = open_source(spec.inputs.preprocessor.uri, "MODEL", scratch)
            folder = source.path.parent if source.path.suffix == ".json" else source.path
            preprocessor = Preprocessor(source, [folder], scratch)
        asked = spec.model.pipeline or (None if file.is_checkpoint else PipelineKind.NONE)
        places = [] if asked is PipelineKind.NONE else [own] if preprocessor is own else [preprocessor, own]
        found = (read_modules(each.source, each.folders) for each in places)
        try:
            modules = next(filter(None, found), None)
        except NoPipelineError as error:
            raise _with_way_out(error) from None
        if modules and asked and modules.is_cross_encoder == (asked is PipelineKind.EMBEDDING):
            modules = None  # They describe another use of the model than the one that is asked for.
        return cls(asked, modules, own, preprocessor)

    @property
    def wants_features(self) -> bool:
        """True if the pipeline starts from the hidden states, so that a head of the checkpoint is not exported."""
        return self.asked is PipelineKind.EMBEDDING or bool(self.modules and self.modules.pooling)

    def decoding(self, file: ModelFile) -> PipelineKind | None:
        """Returns the kind of pipeline, if it is one with a decoding loop."""
        if self.asked or self.modules or not file.is_checkpoint:
            return self.asked if self.asked and self.asked.decodes else None
        config = self.own.config
        architecture = str(next(iter(config.get("architectures") or ()), ""))
        if config.get("is_encoder_decoder") and architecture.endswith(_TRANSLATORS):
            return PipelineKind.TRANSCRIPTION if config.get("model_type") == "whisper" else PipelineKind.GENERATION
        return PipelineKind.GENERATION if architecture.endswith(_DECODERS) else None

    def image_size(self) -> tuple[int, int] | None:
        """Returns the height and the width that the model's settings give every image, if they do."""
        try:
            return image_settings(self.preprocessor, TensorSpec(name="", dtype="float32", shape=[1, 3, "h", "w"])).size
        except (NoPipelineError, InvalidSamplesError, MissingDependencyError):
            return None

    def given_up(self, error: EnginetuneError) -> str:
        """Returns a note if nobody asked for the pipeline, and no module of the checkpoint needs it. Else raises."""
        if self.asked or self.modules:
            raise _with_way_out(error) from None
        return "The engine takes tensors only. " + str(error)


def _with_way_out(error: EnginetuneError) -> EnginetuneError:
    kind = MissingDependencyError if isinstance(error, MissingDependencyError) else InvalidModelError
    return kind(str(error) + " To tune the model's tensors alone, set " + spec_field("model.pipeline") + " to none.")


def choose_pipeline(
    spec: TuningJobSpec, intent: Intent, file: ModelFile, model: onnx.ModelProto
) -> tuple[PipelineParts | None, list[str]]:
    """Returns the pipeline, if the model gets one, and notes. The model is not changed."""
    if intent.asked is PipelineKind.NONE:
        return None, []
    architecture = file.architecture or str(next(iter(intent.own.config.get("architectures") or ()), ""))
    if not (intent.asked or intent.modules) and not architecture.endswith(_CLASSIFIERS):
        return None, []
    try:
        parts, notes = _Chooser(intent, model, architecture, is_export=file.is_exported).choose()
        check_sizes(parts.settings, declared_inputs(model), spec.inputs.dims)
    # The tokenizer and the settings for images raise the last two.
    except (NoPipelineError, InvalidSamplesError, MissingDependencyError) as error:
        return None, [intent.given_up(error)]
    return parts, notes


class _Chooser:
    def __init__(self, intent: Intent, model: onnx.ModelProto, architecture: str, *, is_export: bool) -> None:
        self._intent, self._model, self._architecture, self._is_export = intent, model, architecture, is_export
        self._config = intent.own.config or intent.preprocessor.config
        self._modules = intent.modules or Modules()
        self._inputs, self._outputs = declared_inputs(model), [tensor_spec(value) for value in model.graph.output]
        self._notes: list[str] = []

    def choose(self) -> tuple[PipelineParts, list[str]]:
        texts = images = tokenizer = head = None
        if len(self._inputs) == 1 and pixel_inputs(self._inputs):
            images = image_settings(self._intent.preprocessor, self._inputs[0])
        else:
            loaded = self._intent.preprocessor.tokenizer()
            texts, tokenizer = text_settings(loaded, self._inputs, self._config, self._modules)
        is_embedding = self._intent.wants_features and not self._modules.is_cross_encoder
        if self._intent.wants_features:
            builder = self._text_head(texts) if texts else self._image_head()
            output, width = self._free_name("embeddings" if is_embedding else _SCORES), builder.width
            head = builder.model(output)
            if texts and any(value.name == PROMPT_TOKENS for value in head.graph.input):
                texts = texts.replace(inputs=texts.inputs | {PROMPT_TOKENS: TextInput(role="prompt_tokens")})
        else:
            source = self._scores()
            output, width = source.name, self._width(source, len(self._config.get("id2label") or ()))
        kind = PipelineKind.EMBEDDING if is_embedding else self._kind(width, takes_texts=bool(texts))
        settings = PipelineSettings(
            kind=kind,
            output=output,
            activation="none" if is_embedding else self._activation(kind, output, width),
            labels=self._labels(width) if kind is PipelineKind.CLASSIFICATION else [],
            texts=texts,
            images=images,
        )
        return PipelineParts(settings, tokenizer, head), self._notes

    def _text_head(self, texts: TextSettings) -> HeadBuilder:
        floats = [spec for spec in self._outputs if spec.dtype.startswith("float") and "logit" not in spec.name]
        states = _only([spec for spec in floats if len(spec.shape) == 3], ("last_hidden_state", "token_embeddings"))
        pooled = _only([s for s in floats if len(s.shape) == 2 and "pooler" not in s.name], ("sentence_embedding",))
        if pooled and not (states and self._modules.pooling):
            self._notes.append(f"The model's output {pooled.name} is taken as the embedding.")
            return self._builder(pooled)
        mask = next((spec for spec in self._inputs if texts.inputs[spec.name].role == "attention_mask"), None)
        if not (states and mask):
            raise self._unfit("Pooling needs an attention mask, and one output with a vector for each token")
        builder, pooling, layers = self._builder(states), self._modules.pooling, self._modules.layers
        if not pooling:
            is_decoder = self._architecture.endswith(_DECODERS) and self._config.get("is_causal", True)
            # An ONNX file has lost the modules of its checkpoint, and nearly all of those end with Normalize.
            pooling, layers = Pooling(["lasttoken" if is_decoder else "mean"]), [Normalize()] * (not self._is_export)
            vector = "the last token" if is_decoder else "the mean of the tokens"
            self._notes.append(
                f"No modules.json says how to pool, so an embedding is {vector}, {'' if layers else 'not '}normalised. "
                "If the model was trained otherwise, name its checkpoint of sentence-transformers in "
                + spec_field("inputs.preprocessor.uri")
                + "."
            )
        builder.pool_tokens(pooling, mask)
        for layer in layers:
            builder.add(layer)
        return builder

    def _image_head(self) -> HeadBuilder:
        features = [spec for spec in self._outputs if 2 <= len(spec.shape) <= 4 and "logit" not in spec.name]
        if not (source := _only(features, ("image_embeds", "pooler_output", "last_hidden_state"))):
            raise self._unfit("An embedding needs one output with the features of an image")
        builder = self._builder(source, axis=1 if len(source.shape) == 4 else -1)
        builder.pool_image(len(source.shape))
        self._notes.append(f"An image's embedding is taken from the model's {source.name}, and is not normalised.")
        return builder

    def _builder(self, source: TensorSpec, axis: int = -1) -> HeadBuilder:
        width = self._width(source, self._config.get("hidden_size"), axis)
        rows = source.replace(shape=[self._inputs[0].shape[0], *source.shape[1:]])
        return HeadBuilder(rows, width, standard_opset(self._model))

    def _scores(self) -> TensorSpec:
        names = class_scores([spec for spec in self._outputs if len(spec.shape) <= 2])
        if source := _only([spec for spec in self._outputs if spec.name in names], (_SCORES,)):
            return source
        raise self._unfit(f"A model for {self._intent.asked or 'reranking'} needs a head, with one row of scores")

    def _width(self, source: TensorSpec, stated: object, axis: int = -1) -> int:
        width = 1 if len(source.shape) == 1 else source.shape[axis]
        if not isinstance(width, int):
            width = (Flow(self._model).shapes.get(source.name) or source.shape)[axis]
        if isinstance(found := width if isinstance(width, int) else stated, int) and found:
            return found
        raise self._unfit(f"The width of {source.name} has to be fixed")

    def _kind(self, width: int, *, takes_texts: bool) -> PipelineKind:
        if self._intent.asked is PipelineKind.RERANKING and not (width == 1 and takes_texts):
            raise self._unfit("Reranking needs a model of texts with one score for a pair")
        is_regression = self._config.get("problem_type") == "regression" and not (
            self._modules.is_cross_encoder or self._stated_activation
        )
        is_reranker = width == 1 and takes_texts and not is_regression
        return self._intent.asked or (PipelineKind.RERANKING if is_reranker else PipelineKind.CLASSIFICATION)

    @property
    def _stated_activation(self) -> str | None:
        """The activation of a cross-encoder, which each of three releases of sentence-transformers keeps elsewhere."""
        newer = (self._config.get("sentence_transformers") or {}).get("activation_fn")
        return self._modules.activation or newer or self._config.get("sbert_ce_default_activation_function")

    def _activation(self, kind: PipelineKind, output: str, width: int) -> Activation:
        if self._is_activated(output):
            return "none"
        if kind is PipelineKind.RERANKING:
            if (name := torch_class(self._stated_activation or "torch.nn.Sigmoid")) not in _ACTIVATIONS:
                raise NoPipelineError(f"The model's scores go through {name}, which enginetune cannot reproduce.")
            return _ACTIVATIONS[name]
        if (problem := self._config.get("problem_type")) == "regression":
            return "none"
        return "sigmoid" if width == 1 or problem == "multi_label_classification" else "softmax"

    def _is_activated(self, name: str) -> bool:
        """True for an output of an ONNX file that holds probabilities already."""
        makers = {output: node for node in self._model.graph.node for output in node.output}
        while name in makers and makers[name].op_type in ("Identity", "Cast", "Reshape", "Squeeze", "Flatten"):
            name = makers[name].input[0]
        return not self._is_export and name in makers and makers[name].op_type in ("Softmax", "Sigmoid")

    def _labels(self, width: int) -> list[str]:
        """Returns a label for each class. One that stands twice, as crane does in ImageNet, gets its number."""
        places = (self._intent.own, self._intent.preprocessor)
        names = next((each.class_names for each in places if len(each.class_names) == width), {})
        labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(width)]
        counts = Counter(labels)
        return [f"{label} ({number})" if counts[label] > 1 else label for number, label in enumerate(labels)]

    def _free_name(self, name: str) -> str:
        graph = self._model.graph
        taken = {value.name for value in graph.input} | {each for node in graph.node for each in node.output}
        taken |= {tensor.name for tensor in graph.initializer}
        return next(each for number in itertools.count() if (each := name + "_" * number) not in taken)

    def _unfit(self, need: str) -> NoPipelineError:
        takes, gives = (", ".join(map(describe, specs[:8])) for specs in (self._inputs, self._outputs))
        return NoPipelineError(f"{need}. This model takes {takes}, and gives {gives}.")


def _only(specs: Sequence[TensorSpec], usual: Sequence[str]) -> TensorSpec | None:
    """Returns the tensor with the first of the usual names, or else the only one."""
    named = (spec for name in usual for spec in specs if spec.name == name)
    return next(named, specs[0] if len(specs) == 1 else None)
