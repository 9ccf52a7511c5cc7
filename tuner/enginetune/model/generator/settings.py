"""Takes a checkpoint's settings for generation out of transformers, so that an engine does without that library."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError, InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import AudioSettings, DecoderSettings, PipelineKind, PipelineSettings, TokenRules
from enginetune.api.spec import DimRange
from enginetune.model.decoding.tensors import LOGITS, PAST_AXIS, SOURCE_AXIS
from enginetune.model.encoding.audio import AudioEncoder
from enginetune.model.encoding.prompts import PromptEncoder
from enginetune.model.pipeline.parts import NoPipelineError, PipelineParts
from enginetune.model.pipeline.tokenizer import plain_tokenizer
from enginetune.model.sample_formats.preprocessor import Preprocessor

_LIMITS = ("max_target_positions", "max_position_embeddings", "n_positions", "seq_length")
_WITHOUT_LIMIT = 2048
_PROBES = (" It's 9:30,  isn't it?\tÇa VA, 你好 🙂\n", "a b")
_CHAT = [{"role": "user", "content": _PROBES[1]}]
# Each is left out if it has another value than this.
_NOT_APPLIED = {
    "num_beams": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "sequence_bias": None,
}


def pipeline_parts(kind: PipelineKind, model: Any, files: Preprocessor, dims: Mapping[str, DimRange]) -> PipelineParts:
    tokenizer, given = files.tokenizer(), model.generation_config
    own = plain_tokenizer(tokenizer)
    listens, has_encoder = kind is PipelineKind.TRANSCRIPTION, model.config.is_encoder_decoder
    languages = {name.strip("<|>"): token for name, token in (getattr(given, "lang_to_id", None) or {}).items()}
    template = tokenizer.chat_template
    decoder = DecoderSettings(
        longest=_longest(model.config, dims, PAST_AXIS, 1),
        longest_source=_longest(model.config, dims, SOURCE_AXIS, 0) if has_encoder and not listens else None,
        start=_start(given, languages, listens=listens) if has_encoder else [],
        languages=languages,
        bos_token_id=given.bos_token_id,
        rules=_rules(given, model.get_output_embeddings().weight.shape[0]),
        # transformers has stopped doing this for BPE, which keeps every space as it was written.
        cleans_spaces=bool(tokenizer.clean_up_tokenization_spaces) and type(own.model).__name__ != "BPE",
        chat_template=template.get("default") if isinstance(template, dict) else template,
        template_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )
    settings = PipelineSettings(kind=kind, output=LOGITS, decoder=decoder)
    if not listens:
        _check_tokens(PromptEncoder(decoder.replace(longest_source=_WITHOUT_LIMIT), own.to_str()), tokenizer)
        return PipelineParts(settings, own.to_str())
    audio, filters = _audio(files.feature_extractor())
    return PipelineParts(settings.replace(audio=audio), own.to_str(), mel_filters=filters)


def settings_notes(model: Any) -> list[str]:
    given = model.generation_config
    left = [name for name, usual in _NOT_APPLIED.items() if getattr(given, name, None) not in (None, usual)]
    notes = [f"It follows one sequence of tokens, without the checkpoint's {' and '.join(left)}."] if left else []
    if most := _short_context(model.config):
        notes.append(f"It takes {most} tokens, since a longer text has other rotary positions from its first token on.")
    return notes


def _short_context(config: Any) -> int | None:
    """Returns the length beyond which LongRoPE changes its frequencies, so that no key in a cache is right any more."""
    given = getattr(config, "rope_parameters", None) or {}
    of_layers = [each for each in given.values() if isinstance(each, dict)] or [given]
    changing = (each for each in of_layers if each.get("rope_type") == "longrope")
    return min((each["original_max_position_embeddings"] for each in changing), default=None)


def _longest(config: Any, dims: Mapping[str, DimRange], axis: str, beyond: int) -> int:
    """Returns the most tokens on an axis: those that the job allows, or else the model. A call adds `beyond`."""
    name = next((name for name in _LIMITS if isinstance(getattr(config, name, None), int)), None)
    stated = getattr(config, name) if name else _WITHOUT_LIMIT
    stated = min(stated, _short_context(config) or stated)
    if axis not in dims:
        return stated
    # Relative positions have no table that could end.
    if name and dims[axis].max > stated and not hasattr(config, "relative_attention_num_buckets"):
        raise InvalidSpecError(spec_field("inputs.dims", axis) + f": the model takes {stated} tokens. Lower its max.")
    return dims[axis].max + (0 if dims[axis].max == stated else beyond)


def _start(given: Any, languages: Mapping[str, int], *, listens: bool) -> list[int | None]:
    first = given.bos_token_id if given.decoder_start_token_id is None else given.decoder_start_token_id
    if not isinstance(first, int):
        raise NoPipelineError("The model's generation_config.json has no decoder_start_token_id.")
    if not listens:
        return [first]
    if not isinstance(no_times := getattr(given, "no_timestamps_token_id", None), int):
        raise NoPipelineError("The model's generation_config.json lacks no_timestamps_token_id. Copy its base model's.")
    if not languages:
        return [first, no_times]
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language, task = str(getattr(given, "language", None) or "").lower(), getattr(given, "task", None)
    forced = {} if language or task else dict(getattr(given, "forced_decoder_ids", None) or ())
    spoken = forced.get(1) or languages.get(TO_LANGUAGE_CODE.get(language, language.strip("<|>")))
    return [first, spoken, forced.get(2) or given.task_to_id[task or "transcribe"], no_times]


def _rules(given: Any, vocabulary: int) -> TokenRules:
    found = {name: value for name in TokenRules.model_fields if (value := getattr(given, name, None)) is not None}
    for name in found.keys() & {"eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"}:
        found[name] = [token for token in np.atleast_1d(found[name]).tolist() if 0 <= token < vocabulary]
    phrases = found.get("bad_words_ids", ())
    return TokenRules(**found | {"bad_words_ids": [each for each in phrases if each != found.get("eos_token_id")]})


def _check_tokens(encoder: PromptEncoder, tokenizer: Any) -> None:
    """Refuses a tokenizer whose class does more than its tokenizer.json and its template say."""
    expected: list[tuple[object, list[int]]] = [(text, tokenizer(text)["input_ids"]) for text in _PROBES]
    try:
        if tokenizer.chat_template:
            expected.append((_CHAT, tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True)["input_ids"]))
        is_same = all(encoder.encode(prompt) == tokens for prompt, tokens in expected)
    except InvalidInputsError as error:
        raise NoPipelineError(str(error)) from None
    if not is_same:
        raise NoPipelineError(
            f"The model's {type(tokenizer).__name__} gives other tokens than its tokenizer.json does, which is all "
            "that an engine holds."
        )


def _audio(extractor: Any) -> tuple[AudioSettings, Any]:
    """Returns the settings and the mel filters, once they have given the features of transformers."""
    name = type(extractor).__name__
    if name != "WhisperFeatureExtractor":
        raise NoPipelineError(f"The model listens through a {name}, and transcription knows only Whisper's features.")
    audio = AudioSettings(
        rate=extractor.sampling_rate, window=extractor.n_samples, frame=extractor.n_fft, hop=extractor.hop_length
    )
    filters, noise = extractor.mel_filters.astype(np.float32), np.random.default_rng(0).normal(0, 0.1, audio.rate)
    expected = extractor(noise, sampling_rate=audio.rate)["input_features"]
    if not np.allclose(AudioEncoder(audio, filters).features(noise.astype(np.float32)), expected, atol=1e-3):
        raise NoPipelineError(f"The model's {name} has settings that give other features than Whisper's own.")
    return audio, filters
