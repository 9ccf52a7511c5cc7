"""Tokenizes texts and pairs of texts, and pads them into a batch."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tokenizers import Tokenizer

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import Side, TextRole, TextSettings
from enginetune.model.prepared import Array, Arrays

TextOrPair: TypeAlias = str | tuple[str, str]

# A whole book would take seconds to tokenize, so only its start is, and more of it only if that gave too few tokens.
_LETTERS_OF_A_TOKEN = 16
# The library keeps over 100 bytes for each token, also of those that it cuts off, so it gets this much at a time.
_LETTERS_AT_ONCE = 2**18


class _Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class TextEncoder:
    """A tokenizer with a pipeline's settings. Any number of threads may use it."""

    def __init__(self, settings: TextSettings, tokenizer: str) -> None:
        """`tokenizer` is the content of a tokenizer.json."""
        self._settings = settings
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(settings.longest, direction=settings.truncation_side)

    def padding(self, side: Side, shortest: int) -> "TextEncoder":
        """Returns an encoder that pads in another way, and shares the tokenizer."""
        other = copy.copy(self)
        other._settings = self._settings.replace(padding_side=side, shortest=shortest)
        return other

    def encode(self, items: Sequence[Any], prompt: str = "", first: int = 0) -> tuple[Arrays, Array]:
        """Returns the padded inputs, and the number of tokens in each row. Errors number the items from `first`."""
        settings = self._settings
        texts = [self._prepared(item, prompt, number) for number, item in enumerate(items, first)]
        return self._batch(list(self._tokenized(texts, settings.longest * _LETTERS_OF_A_TOKEN)), prompt)

    def encode_tokens(self, rows: Sequence[list[int]]) -> tuple[Arrays, Array]:
        """Does the same for texts that a caller has tokenized, with their special tokens. None of them is cut."""
        longest, known = self._settings.longest, self._tokenizer.get_vocab_size()
        for row in rows:
            if not 0 < len(row) <= longest:
                raise InvalidInputsError(f"A list has {len(row)} tokens. Give 1 to {longest}, or give the text.")
            if min(row) < 0 or max(row) >= known:
                raise InvalidInputsError(f"Tokens must be 0 to {known - 1}. Use the model's tokenizer, or give texts.")
        return self._batch([_Tokens(row, [0] * len(row)) for row in rows], "")

    def _batch(self, encodings: Sequence[_Tokens], prompt: str) -> tuple[Arrays, Array]:
        settings = self._settings
        counts = np.array([len(each.ids) for each in encodings], np.int64)
        width = int(counts.max(initial=max(settings.shortest, 1)))
        places = np.arange(width) - (width - counts[:, None] if settings.padding_side == "left" else 0)
        mask = (places >= 0) & (places < counts[:, None])

        def padded(rows: Iterable[list[int]], fill: int) -> Array:
            array = np.full(mask.shape, fill, np.int64)
            array[mask] = np.fromiter(itertools.chain.from_iterable(rows), np.int64, int(counts.sum()))
            return array

        make: dict[TextRole, Callable[[], Array]] = {
            "input_ids": lambda: padded((each.ids for each in encodings), settings.pad_id),
            "token_type_ids": lambda: padded((each.type_ids for each in encodings), 0),
            "attention_mask": lambda: mask,
            "position_ids": lambda: places * mask,
            "prompt_tokens": lambda: np.full(len(counts), self._prompt_tokens(prompt)),
            "zeros": lambda: np.zeros_like(mask),
        }
        return {
            name: make[each.role]().astype(each.dtype, copy=False) for name, each in settings.inputs.items()
        }, counts

    def _prepared(self, item: object, prompt: str, number: int) -> TextOrPair:
        if isinstance(item, str):
            return _cleaned(prompt + item)
        if isinstance(item, tuple | list | np.ndarray) and len(item) == 2:
            if isinstance(item[0], str) and isinstance(item[1], str):
                return _cleaned(prompt + item[0]), _cleaned(item[1])
            item = item[1] if isinstance(item[0], str) else item[0]
        raise InvalidInputsError(f"Text {number} is of the type {type(item).__name__}. Give each text as a string.")

    def _tokenized(self, texts: Sequence[TextOrPair], letters: int) -> Iterator[_Tokens]:
        starts = [self._start(text, letters) for text in texts]
        ends = itertools.accumulate(len(each) if isinstance(each, str) else sum(map(len, each)) for each in starts)
        for _, group in itertools.groupby(zip(ends, texts, starts, strict=True), lambda x: x[0] // _LETTERS_AT_ONCE):
            _, wholes, parts = zip(*group, strict=True)
            encodings = self._tokenizer.encode_batch_fast([self._trimmed(part) for part in parts])
            for whole, part, encoding in zip(wholes, parts, encodings, strict=True):
                if part != whole and len(encoding) < self._settings.longest:
                    yield from self._tokenized([whole], 4 * letters)
                else:
                    yield _Tokens(encoding.ids, encoding.type_ids)

    def _start(self, text: TextOrPair, letters: int) -> TextOrPair:
        part = slice(-letters, None) if self._settings.truncation_side == "left" else slice(letters)
        return text[part] if isinstance(text, str) else (text[0][part], text[1][part])

    def _trimmed(self, text: TextOrPair) -> TextOrPair:
        """Cuts a pair of two long texts, since the library would pair each piece of one with each of the other."""
        longest = self._settings.longest
        if isinstance(text, str) or min(len(each.encode()) for each in text) <= longest:
            return text
        first, second = self._tokenizer.encode_batch(list(text), add_special_tokens=False)
        # The longer text gets the odd token of the pair, so it has to stay the longer one.
        is_first_longer = len(text[0]) > len(text[1]) and len(first) == longest
        return self._kept(text[0], first, longest), self._kept(text[1], second, longest - is_first_longer)

    def _kept(self, text: str, encoding: Any, tokens: int) -> str:
        if len(encoding) < tokens:
            return text
        is_cut_left, offsets = self._settings.truncation_side == "left", encoding.offsets
        return text[offsets[-tokens][0] :] if is_cut_left else text[: offsets[tokens - 1][1]]

    def _prompt_tokens(self, prompt: str) -> int:
        """Returns how many tokens at the start of a row are the prompt's, with the special ones that open it."""
        if not prompt:
            return 0
        ids = self._tokenizer.encode(_cleaned(prompt)).ids
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)


def _cleaned(text: str) -> str:
    """Replaces half of an emoji, which JSON can carry and no tokenizer takes, by the replacement character."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
