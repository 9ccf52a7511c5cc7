"""Turns prompts and chats into tokens, and new tokens into text."""

import functools
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import DecoderSettings

# A longer text is refused without being tokenized, which takes a hundred times its size.
_MOST_LETTERS_OF_A_TOKEN = 64
# transformers marks the assistant's turns for training with this tag, which renders nothing.
_TRAINING_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")
_LOOSE_SPACES = re.compile(r" ([.?!,]|n't|'m|'s|'ve|'re)| (') ")
_LONGEST_LOOSE = 4
_INCOMPLETE = "\ufffd"
_CONTEXT = 4


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


class PromptEncoder:
    """A checkpoint's tokenizer and chat template. Any number of threads may use it."""

    def __init__(self, settings: DecoderSettings, tokenizer: str) -> None:
        self._settings, self.tokenizer = settings, Tokenizer.from_str(tokenizer)
        self.longest = settings.longest_source or settings.longest
        """The most tokens of a prompt."""
        self.most_letters = _MOST_LETTERS_OF_A_TOKEN * self.longest

    def encode(self, prompt: Any, shown: str = "The prompt") -> list[int]:
        """Returns the tokens of a text or of a list of messages. Raises InvalidInputsError if they are too many."""
        tokens = self.encode_start(text := self.text_of(prompt, shown), adds_special=not is_chat(prompt))
        if len(tokens) > self.longest or len(text) > self.most_letters:
            count = len(tokens) if len(text) <= self.most_letters else f"over {self.longest}"
            raise InvalidInputsError(f"{shown} has {count} tokens, and this model takes {self.longest}. Shorten it.")
        if not tokens:
            raise InvalidInputsError(f"{shown} is empty, and this model has no token to start from. Give some text.")
        return tokens

    def encode_start(self, text: str, *, adds_special: bool = True) -> list[int]:
        """Returns the tokens of as much of a text as could fit."""
        # Half of a surrogate pair, as JSON can carry, is no text.
        start = text[: self.most_letters].encode("utf-16", "surrogatepass")
        [encoded] = self.tokenizer.encode_batch_fast(
            [start.decode("utf-16", "replace")], add_special_tokens=adds_special
        )
        first = self._settings.bos_token_id
        return list(encoded.ids) or ([] if first is None else [first])

    def text_of(self, prompt: Any, shown: str) -> str:
        if isinstance(prompt, str):
            return prompt
        if not (
            is_chat(prompt) and all(isinstance(each.get(key), str) for each in prompt for key in ("role", "content"))
        ):
            raise InvalidInputsError(
                f'{shown} is neither a string nor a list of messages such as {{"role": "user", "content": "Hello"}}.'
            )
        if not self._settings.chat_template:
            raise InvalidInputsError("This model has no chat template. Give the prompt as one string.")
        names = self._settings.template_tokens | {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render(names, messages=prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidInputsError(f"The model's chat template refuses these messages: {error}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        source = _TRAINING_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], self._settings.chat_template or ""
        )
        return environment.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class TextStream:
    """Turns new tokens into pieces of text. It holds back what a later token could still change.

    `before` are the tokens that the text continues. The text ends before the first of `stops`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int] = (),
        stops: Sequence[str] = (),
        *,
        cleans_spaces: bool = False,
    ) -> None:
        self._tokenizer, self.stops, self._cleans_spaces = tokenizer, stops, cleans_spaces
        self._context, self._new, self._held = list(before[-_CONTEXT:]), list[int](), ""
        self.has_stopped = False

    def add(self, *tokens: int) -> str:
        self._new += tokens
        if not (text := self._decoded()) or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._new = self._new, []
        return self._release(text, is_last=False)

    def end(self) -> str:
        return "" if self.has_stopped else self._release(self._decoded(), is_last=True)

    def _decoded(self) -> str:
        """A token's text depends on the one before it, such as for the space that begins a word."""
        known, whole = (self._tokenizer.decode(ids) for ids in (self._context, self._context + self._new))
        return str(whole[len(known) :])

    def _release(self, text: str, *, is_last: bool) -> str:
        text = self._held + text
        if self._cleans_spaces:
            text = _LOOSE_SPACES.sub(lambda found: found[1] or found[2], text)
        if ends := [text.index(stop) for stop in self.stops if stop in text]:
            self.has_stopped = True
            return text[: min(ends)]
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        kept = 0 if is_last else max([_LONGEST_LOOSE * self._cleans_spaces, *begun])
        free = max(len(text) - kept, 0)
        self._held = text[free:]
        return text[:free]
