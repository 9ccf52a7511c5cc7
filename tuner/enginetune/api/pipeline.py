"""What a pipeline needs around its engine: how texts and images become tensors, and what the answers mean."""

from typing import Literal, TypeAlias

from enginetune.api.base import Choice, Record

PIPELINE_FOLDER = "pipeline"
SETTINGS_FILE = f"{PIPELINE_FOLDER}/settings.json"
TOKENIZER_FILE = f"{PIPELINE_FOLDER}/tokenizer.json"
HEAD_FILE = f"{PIPELINE_FOLDER}/head.onnx"
PIPELINE_FILES = (SETTINGS_FILE, TOKENIZER_FILE, HEAD_FILE)

TextRole: TypeAlias = Literal["input_ids", "attention_mask", "token_type_ids", "position_ids", "prompt_tokens", "zeros"]
Activation: TypeAlias = Literal["none", "sigmoid", "softmax", "tanh"]
Side: TypeAlias = Literal["left", "right"]


class PipelineKind(Choice):
    """What a model is for. With none, it takes and gives tensors only."""

    EMBEDDING = "embedding"
    RERANKING = "reranking"
    CLASSIFICATION = "classification"
    NONE = "none"

    @property
    def method(self) -> str:
        """The method of a loaded engine that gives its answers."""
        return {"embedding": "embed", "reranking": "rerank", "classification": "classify", "none": "run"}[self.value]


class TextInput(Record):
    """One input of a model of texts."""

    role: TextRole
    """What it holds. prompt_tokens is one number for each row: how many tokens pooling skips."""
    dtype: str = "int64"


class TextSettings(Record):
    """How texts become tensors, with the tokenizer that is stored beside these settings."""

    inputs: dict[str, TextInput]
    longest: int
    """A text or a pair is cut to this many tokens, special ones included."""
    shortest: int = 1
    """A batch is padded to at least this many tokens."""
    pad_id: int = 0
    padding_side: Side = "right"
    truncation_side: Side = "right"
    prompts: dict[str, str] = {}
    """Texts to put before each text, by their names."""
    default_prompt: str | None = None
    """The name of the prompt for a call that names none."""


class ImageSettings(Record):
    """How images become tensors: each is resized, cropped at its centre and normalised."""

    input: str
    dtype: str = "float32"
    resize: int | tuple[int, int] | None = None
    """The length of the shorter side, or the height and the width."""
    resample: int = 2
    """The number of Pillow's filter."""
    size: tuple[int, int]
    """The height and the width after cropping."""
    rounds_crop: bool = False
    """Whether half a pixel of margin is rounded to even, as torchvision does, and not down."""
    scale: list[float]
    """For each channel, the factor for values from 0 to 255. One channel means grey."""
    offset: list[float]
    """For each channel, what is added after scaling."""
    is_bgr: bool = False
    is_channels_last: bool = False


class PipelineSettings(Record):
    """The content of pipeline/settings.json."""

    kind: PipelineKind
    output: str
    """The output of the graph that holds the answers, one for each row."""
    activation: Activation = "none"
    """What turns that output into probabilities or scores."""
    labels: list[str] = []
    rows: int | None = None
    """The number of rows that each call must have. Absent if it may have any."""
    texts: TextSettings | None = None
    images: ImageSettings | None = None

    @property
    def has_scores(self) -> bool:
        return self.kind in (PipelineKind.RERANKING, PipelineKind.CLASSIFICATION)
