"""What a pipeline needs around its engine: how texts and images become tensors, and what the answers mean."""

from typing import Literal, TypeAlias

from enginetune.api.base import Choice, Record

PIPELINE_FOLDER = "pipeline"
SETTINGS_FILE = f"{PIPELINE_FOLDER}/settings.json"
TOKENIZER_FILE = f"{PIPELINE_FOLDER}/tokenizer.json"
HEAD_FILE = f"{PIPELINE_FOLDER}/head.onnx"
MEL_FILTERS_FILE = f"{PIPELINE_FOLDER}/mel_filters.npy"
PIPELINE_FILES = (SETTINGS_FILE, TOKENIZER_FILE, HEAD_FILE, MEL_FILTERS_FILE)
ENCODER_FOLDER = "encoder"
"""Holds a decoder's encoder: as a prepared model in a prepared model, and as an engine in an engine."""

TextRole: TypeAlias = Literal["input_ids", "attention_mask", "token_type_ids", "position_ids", "prompt_tokens", "zeros"]
Activation: TypeAlias = Literal["none", "sigmoid", "softmax", "tanh"]
Side: TypeAlias = Literal["left", "right"]


class PipelineKind(Choice):
    """What a model is for. With none, it takes and gives tensors only."""

    EMBEDDING = "embedding"
    RERANKING = "reranking"
    CLASSIFICATION = "classification"
    GENERATION = "generation"
    TRANSCRIPTION = "transcription"
    NONE = "none"

    @property
    def method(self) -> str:
        """The method of a loaded engine that gives its answers."""
        return dict(zip(PipelineKind, ("embed", "rerank", "classify", "generate", "transcribe", "run"), strict=True))[
            self
        ]

    @property
    def decodes(self) -> bool:
        """True if its answers come token by token."""
        return self in (PipelineKind.GENERATION, PipelineKind.TRANSCRIPTION)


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


class AudioSettings(Record):
    """How recordings become log-mel spectrograms, with the filters that are stored beside these settings."""

    rate: int
    window: int
    """The number of samples that the encoder takes at a time."""
    frame: int
    """The number of samples in one Fourier transform."""
    hop: int


class TokenRules(Record):
    """A checkpoint's rules for choosing the next token, under the names that transformers has for them."""

    eos_token_id: list[int] = []
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = []
    temperature: float = 1
    """Like top_k and top_p, it counts only for a call that asks for sampling."""
    top_k: int = 0
    top_p: float = 1


class DecoderSettings(Record):
    """What a decoding loop needs to know of its model."""

    longest: int
    """The most tokens that the decoder takes: those of the prompt and of the answer together."""
    longest_source: int | None = None
    """The most tokens that an encoder of texts takes."""
    start: list[int | None] = []
    """The first tokens of an answer to an encoder. None stands for the language, which the model chooses."""
    languages: dict[str, int] = {}
    """The token for each language's code."""
    bos_token_id: int | None = None
    """The token that stands in for an empty prompt."""
    rules: TokenRules = TokenRules()
    joins: bool = True
    """Whether rows of different lengths may share a batch, padded on the left."""
    batch_size: int = 1
    """The most rows that run together, unless the job names a batch size."""
    cleans_spaces: bool = False
    """Whether the space before a punctuation mark or an English contraction is dropped."""
    chat_template: str | None = None
    template_tokens: dict[str, str] = {}
    """The special tokens that a chat template may name, such as eos_token."""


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
    audio: AudioSettings | None = None
    decoder: DecoderSettings | None = None

    @property
    def has_scores(self) -> bool:
        return self.kind in (PipelineKind.RERANKING, PipelineKind.CLASSIFICATION)
