"""Reads a job's prompts or recordings, or makes some up."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from enginetune.api.errors import InvalidInputsError, InvalidSamplesError
from enginetune.api.pipeline import AudioSettings
from enginetune.api.spec import SamplesSource
from enginetune.model.encoding import audio
from enginetune.model.encoding.prompts import PromptEncoder, is_chat
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.prepared import Array
from enginetune.model.sample_formats import records
from enginetune.model.sample_formats.arrays import shuffled, visible_files
from enginetune.model.sample_formats.recordings import recording_paths
from enginetune.model.sources import Source

MOST_USED = 32
_MADE_UP_RECORDINGS = 4
_MADE_UP_PROMPTS = (
    "The harbour was quiet that morning, and the only boat still out belonged to",
    "Explain in a few sentences why bread rises, and what happens to it in the oven.",
    "def median(values):\n    ordered = sorted(values)\n",
    "Translate into German: The train to the coast leaves at a quarter past nine.",
    "Question: A crate holds 24 bottles. How many bottles are in 7 crates?\nAnswer:",
    "Summarize: The council voted on Tuesday to repair the old bridge, which has been closed since the flood.",
    "Dear neighbours, the water will be turned off on Friday from 8 to 12 because",
    "Three things to check before a long hike in the mountains:\n1.",
)


@dataclass(frozen=True)
class Window:
    """The features of a part of a recording."""

    features: Array
    label: str | None = None
    """Its words, if the recording has a transcript and no other window."""


def read_prompts(
    source: Source | None, given: SamplesSource | None, encoder: PromptEncoder
) -> tuple[list[list[int]], list[str]]:
    """Returns the tokens of some prompts, cut to the longest that the model takes, and notes."""
    prompts = _prompts(source, given) if source and given else list(_MADE_UP_PROMPTS)
    try:
        drawn = [prompts[number] for number in shuffled(len(prompts))[:MOST_USED]]
        tokens = [encoder.encode_start(encoder.text_of(p, "A sample"), adds_special=not is_chat(p)) for p in drawn]
    except InvalidInputsError as error:
        raise InvalidSamplesError(str(error)) from None
    cut = sum(len(each) > encoder.longest for each in tokens) if source else 0
    notes = [f"{cut} of the {len(tokens)} prompts that were drawn are too long, and an engine refuses such."]
    return [each[: encoder.longest] for each in tokens if each], notes if cut else []


def _prompts(source: Source, given: SamplesSource) -> list[object]:
    suffix, shown = source.path.suffix.lower(), source.show(source.path)
    if suffix not in records.SUFFIXES:
        raise NoPipelineError(
            f"Samples for generation are prompts in a .txt, .jsonl or .csv file, and {shown} is none."
        )
    if not (file := source.get(source.path)):
        raise InvalidSamplesError(f"The samples {shown} do not exist. Check the path.")
    table = records.read_records(file, suffix, shown)
    if "messages" in table.columns and not given.columns:
        return table.column("messages")
    columns = [table.column(name) for name in table.text_columns(given.columns or (), None)]
    return ["\t".join(map(str, texts)) for texts in zip(*columns, strict=True)]


def read_windows(source: Source | None, settings: AudioSettings, encoder: audio.AudioEncoder) -> list[Window]:
    """Returns windows from all over the recordings: the first of each, and then further ones."""
    if not source:
        return [Window(encoder.features(_hum(settings, seed))) for seed in range(_MADE_UP_RECORDINGS)]
    if not (paths := recording_paths(source)):
        raise NoPipelineError(
            f"Samples for transcription are WAV or FLAC files, and {source.show(source.path)} has none."
        )
    files = set() if paths == [source.path] else set(visible_files(source))
    readers = [_windows(source, paths[n], files, encoder) for n in shuffled(len(paths))[:MOST_USED]]
    try:
        in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*readers)))
        windows = list(itertools.islice(in_turns, MOST_USED))
    except InvalidInputsError as error:
        raise InvalidSamplesError(str(error)) from None
    if not windows:
        raise InvalidSamplesError(f"The recordings at {source.show(source.path)} are silent. Give some with speech.")
    return windows


def _windows(
    source: Source, path: PurePosixPath, files: set[PurePosixPath], encoder: audio.AudioEncoder
) -> Iterator[Window]:
    if not (file := source.get(path)):
        raise InvalidSamplesError(f"The recording {source.show(path)} does not exist. Check the path.")
    windows = encoder.windows(file, f"The recording {source.show(path)}")
    first, transcript = list(itertools.islice(windows, 2)), path.with_suffix(".txt")
    if len(first) == 1 and transcript in files and (text := source.get(transcript)):
        try:
            yield Window(first[0], records.decode(text.read_bytes()))
        except ValueError as error:
            raise InvalidSamplesError(f"Cannot read {source.show(transcript)}: {error}.") from None
    else:
        yield from map(Window, itertools.chain(first, windows))


def _hum(settings: AudioSettings, seed: int) -> Array:
    """Returns a sound with the pitch and the syllables of a voice."""
    draw, seconds = np.random.default_rng(seed), np.arange(settings.window // 2) / settings.rate
    phase = 2 * np.pi * np.cumsum(draw.uniform(100, 200) + 30 * np.sin(2 * seconds)) / settings.rate
    voice = sum(np.sin(number * phase) * np.sin(draw.uniform(5, 25) * seconds) / number for number in range(1, 25))
    return np.asarray(0.1 * voice + draw.normal(0, 0.003, len(seconds)), np.float32)
