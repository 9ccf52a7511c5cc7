"""The parts of a decoding loop that need no model. transformers is the oracle where it has the same part."""

import io

import numpy as np
import pytest
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import AudioSettings, TokenRules
from enginetune.backends.onnxruntime.caches import CacheMemory
from enginetune.graph.precision.groups import round_in_groups
from enginetune.model.decoding.choice import Sampling, TokenChooser
from enginetune.model.encoding.audio import AudioEncoder
from enginetune.model.encoding.prompts import TextStream
from tests.generators import byte_tokenizer

RATE = 16000


@pytest.mark.parametrize(
    ("rules", "processor"),
    [
        ({"repetition_penalty": 1.7}, transformers.RepetitionPenaltyLogitsProcessor(1.7)),
        ({"no_repeat_ngram_size": 1}, transformers.NoRepeatNGramLogitsProcessor(1)),
        ({"no_repeat_ngram_size": 3}, transformers.NoRepeatNGramLogitsProcessor(3)),
        ({"bad_words_ids": [[0], [1, 1], [1, 2, 1]]}, transformers.NoBadWordsLogitsProcessor([[0], [1, 1], [1, 2, 1]])),
        ({"min_length": 9, "eos_token_id": [0]}, transformers.MinLengthLogitsProcessor(9, 0)),
        ({"min_new_tokens": 9, "eos_token_id": [0]}, transformers.MinNewTokensLengthLogitsProcessor(1, 9, 0)),
        ({"suppress_tokens": [0, 2]}, transformers.SuppressTokensLogitsProcessor([0, 2])),
        ({"begin_suppress_tokens": [0, 1, 2]}, transformers.SuppressTokensAtBeginLogitsProcessor([0, 1, 2], 1)),
        ({"forced_bos_token_id": 30}, transformers.ForcedBOSTokenLogitsProcessor(30)),
        ({"forced_eos_token_id": [30]}, transformers.ForcedEOSTokenLogitsProcessor(31, 30)),
    ],
)
def test_each_rule_chooses_the_tokens_of_transformers(rules, processor):
    scores = np.random.default_rng(0).normal(size=(30, 40)).astype(np.float32) + 3 * np.exp(-np.arange(40) / 3) - 1
    expected = [5]
    for step in torch.from_numpy(scores):
        expected.append(int(processor(torch.tensor([expected]), step[None].clone()).argmax()))
    chooser = TokenChooser(TokenRules(**rules), [5], 30, None)
    assert [chooser.choose(step) for step in scores] == expected[1:] != scores.argmax(1).tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 0, 1), (1, 3, 1), (1, 0, 0.6), (3, 0, 0.99), (2, 5, 0.7)]
)
def test_tokens_are_drawn_as_often_as_transformers_would(temperature, top_k, top_p):
    scores = np.random.default_rng(0).permutation(-2 * np.log1p(np.arange(3000))).astype(np.float32)
    warped = torch.from_numpy(scores)[None] / temperature
    for warper in (transformers.TopKLogitsWarper(top_k or len(scores)), transformers.TopPLogitsWarper(float(top_p))):
        warped = warper(None, warped)
    expected, chooser = (
        warped.softmax(-1)[0].numpy(),
        TokenChooser(TokenRules(), [0], 9999, Sampling(temperature, top_k, top_p, 1)),
    )
    shares = np.bincount([chooser.choose(scores) for _ in range(1500)], minlength=len(scores)) / 1500
    assert not shares[expected == 0].any()
    assert np.abs(shares - expected).max() < 0.04


def pieces(tokenizer, text, before="", **options):
    stream, found = TextStream(tokenizer, tokenizer.encode(before).ids, **options), []
    for token in tokenizer.encode(text).ids:
        found += [] if stream.has_stopped else [stream.add(token)]
    return [piece for piece in (*found, stream.end()) if piece]


def test_a_stream_never_splits_a_letter_or_shows_a_part_of_a_stop():
    assert pieces(byte_tokenizer(), "é🙂 a") == ["é", "🙂", " ", "a"]
    assert pieces(byte_tokenizer(), "a EN ENDS b", stops=["END", "b"]) == ["a", " ", "EN "]
    assert "".join(pieces(byte_tokenizer(), "the EN", stops=["END"])) == "the EN"
    assert "".join(pieces(byte_tokenizer(), "It is n't , is it ?", cleans_spaces=True)) == "It isn't, is it?"


def test_a_text_that_continues_a_prompt_keeps_its_first_space():
    words = Tokenizer(models.WordLevel({"▁once": 0, "▁upon": 1, "▁a": 2}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert pieces(words, "upon a", before="once") == [" upon", " a"]
    assert pieces(words, "upon a") == ["upon", " a"]


@pytest.fixture(scope="module")
def audio():
    filters = transformers.WhisperFeatureExtractor().mel_filters.astype(np.float32)
    return AudioEncoder(AudioSettings(rate=RATE, window=30 * RATE, frame=400, hop=160), filters)


def tones(seconds, rate=RATE):
    times = np.arange(int(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * 440 * times) + 0.2 * np.sin(2 * np.pi * 1250 * times)


def saved(samples, rate, **options):
    soundfile.write(content := io.BytesIO(), samples, rate, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype"),
    [(8000, 1, "WAV", "PCM_16"), (44100, 2, "FLAC", "PCM_24"), (48000, 6, "WAVEX", "FLOAT"), (11025, 1, "WAV", "ULAW")],
)
def test_a_file_of_any_rate_and_channels_gives_the_same_sound(audio, rate, channels, kind, subtype):
    content = saved(np.tile(tones(3, rate)[:, None], channels), rate, format=kind, subtype=subtype)
    [part] = audio.parts(content, "It")
    assert np.abs(part - tones(3))[500:-500].max() < 0.02


@pytest.mark.parametrize("stated", [0x7FFFF000, 0xFFFFFFFF, 32044])
def test_a_wav_file_from_a_pipe_or_with_a_miscounted_header_is_read_whole(audio, tmp_path, stated):
    content = bytearray(saved(tones(1), RATE, format="WAV"))
    content[4:8] = content[40:44] = stated.to_bytes(4, "little")
    (tmp_path / "talk.wav").write_bytes(content)
    np.testing.assert_allclose(*audio.parts(tmp_path / "talk.wav", "It"), tones(1), atol=1e-4)


def test_arrays_of_integers_or_of_channels_give_the_same_sound(audio):
    for given in ((tones(1) * 32768).astype(np.int16), np.stack([tones(1)] * 2), torch.tensor(tones(1))[:, None]):
        np.testing.assert_allclose(*audio.parts(given, "It"), tones(1), atol=1e-4)


def test_a_long_recording_is_cut_at_its_pauses_and_loses_no_sample(audio):
    sound = tones(100).astype(np.float32)
    for second in (10, 23, 51, 72):
        sound[second * RATE : (second + 1) * RATE] *= 0.01
    parts = list(audio.parts(saved(sound, RATE, format="WAV", subtype="FLOAT"), "It"))
    assert np.array_equal(np.concatenate(parts), sound)
    assert (np.cumsum([len(part) for part in parts]) // RATE).tolist() == [23, 51, 72, 100]
    assert len(list(audio.windows(np.concatenate([np.zeros(70 * RATE), tones(5)]), "It"))) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"RIFF", "cannot be read"),
        (saved(np.random.default_rng(0).normal(0, 0.1, 5 * RATE), RATE, format="FLAC")[:40000], "cannot be read"),
        (saved(tones(2), RATE, format="WAV")[:40000], "is cut off: it has 40,000 of its 64,044 bytes"),
        (saved(tones(2), RATE, format="RF64")[:40000], "is cut off: it has 40,000 of its 64,104 bytes"),
        (saved(np.zeros(0), RATE, format="WAV"), "is empty"),
        ("nowhere.wav", "does not exist"),
        (np.array([0, np.nan]), "holds NaN"),
        ({"raw": 1}, "is no recording"),
    ],
    ids=["header", "cut FLAC", "cut WAV", "cut RF64", "empty", "path", "nan", "dict"],
)
def test_a_broken_recording_is_refused(audio, given, message):
    with pytest.raises(InvalidInputsError, match=f"Talk {message}"):
        list(audio.windows(given, "Talk"))


def test_a_cache_grows_in_place_only_while_no_longer_view_of_it_lives():
    memory, first = CacheMemory.holding([np.ones((1, 2, 3, 8), np.float32)] * 2, 4)
    same, second = CacheMemory.holding(first, 5)
    assert same is memory
    last_token = second[1][:, :, 4:]
    del second
    assert CacheMemory.holding(first, 5)[0] is not memory
    del last_token
    assert CacheMemory.holding(first, 5)[0] is memory
    assert CacheMemory.holding(first[::-1], 5)[0] is not memory
    larger, views = CacheMemory.holding(first, 1000)
    assert larger is not memory
    assert (views[0][:, :, :3] == 1).all()
    assert not views[0].flags.writeable


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.085)])
def test_weights_in_groups_come_back_closely_beside_an_outlier_and_zeros(bits, most):
    weight = np.random.default_rng(0).normal(size=(100, 50)).astype(np.float32)
    weight[0], weight[:, 3] = 1000, 0
    levels, scales, zeros = round_in_groups(weight, bits, 32)
    back = ((levels.astype(np.float32) - zeros[..., None]) * scales[..., None]).reshape(50, -1).T
    assert levels.max() == 2**bits - 1
    assert not back[100:].any()
    assert np.linalg.norm((back[:100] - weight)[32:]) < most * np.linalg.norm(weight[32:])
