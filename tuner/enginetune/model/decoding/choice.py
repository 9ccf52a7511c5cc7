"""Chooses the next token from a decoder's scores, by the checkpoint's rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from enginetune.api.pipeline import TokenRules
from enginetune.model.prepared import Array

# Sorting a whole vocabulary takes longer than a small model's step, and top_p seldom reaches beyond this many.
_LIKELIEST = 1024


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. A top_k of 0 keeps all."""

    temperature: float
    top_k: int
    top_p: float
    seed: int | None


class SiftedStep(Protocol):
    """The scores of all rows in one step, on a GPU."""

    @property
    def groups(self) -> Array:
        """The first output of `neutral.SHORTLIST`."""

    def scores_of(self, row: int) -> Array: ...


@dataclass(slots=True)
class Shortlist:
    """The likeliest tokens of a row, as a GPU has sifted them out. `numpy.asarray` fetches the scores of all."""

    likeliest: int
    top: float
    floor: float
    """No token that is left out scores higher."""
    step: SiftedStep
    row: int

    def max(self) -> float:
        return self.top

    def listed(self) -> tuple[Array, Array]:
        """Returns the tokens that score above the floor, in ascending order, and their scores."""
        own = self.step.groups[self.row]
        scores, tokens = own[:, own[0] > self.floor]
        order = tokens.argsort()
        return tokens[order].astype(int), scores[order]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.step.scores_of(self.row), dtype)


Scores: TypeAlias = Array | Shortlist


class TokenChooser:
    """Holds the tokens of one sequence, and adds the next. Without `sampling` that is the likeliest."""

    def __init__(self, rules: TokenRules, prompt: Sequence[int], most_new: int, sampling: Sampling | None) -> None:
        self._rules, self._sampling, self._most_new = rules, sampling, most_new
        self._tokens, self._seen, self._prompt_length = list(prompt), set(prompt), len(prompt)
        banning = (rules.suppress_tokens, rules.begin_suppress_tokens, rules.bad_words_ids, rules.no_repeat_ngram_size)
        self._may_ban = any((*banning, rules.min_length, rules.min_new_tokens))
        self._random = np.random.default_rng(sampling.seed if sampling else 0)

    @property
    def count(self) -> int:
        """The number of tokens that it has chosen."""
        return len(self._tokens) - self._prompt_length

    def choose(self, logits: Scores) -> int:
        token = self._forced()
        if token is None and isinstance(logits, Shortlist):
            token = self._from_shortlist(logits)
        if token is None:
            token = self._picked(self._ruled(np.asarray(logits)))
        self._tokens.append(token)
        self._seen.add(token)
        return token

    def _from_shortlist(self, few: Shortlist) -> int | None:
        """Returns the token that all scores would give, or None if one that is left out could matter."""
        needed, penalty = self._sampling.top_k if self._sampling else 1, self._rules.repetition_penalty
        if not needed or penalty < 1 or not few.top > few.floor:
            return None
        token = few.likeliest
        if not (self._sampling or (penalty > 1 and token in self._seen) or (self._may_ban and token in self._banned())):
            return token
        tokens, scores = few.listed()
        scores = self._ruled(scores, tokens)
        return int(tokens[self._picked(scores)]) if np.count_nonzero(scores > few.floor) >= needed else None

    def _picked(self, scores: Array) -> int:
        return self._drawn(scores, self._sampling) if self._sampling else int(scores.argmax())

    def _forced(self) -> int | None:
        if self._rules.forced_eos_token_id and self.count == self._most_new - 1:
            return self._rules.forced_eos_token_id[0]
        return self._rules.forced_bos_token_id if len(self._tokens) == 1 else None

    def _ruled(self, logits: Array, listed: Array | None = None) -> Array:
        """Applies the rules to the scores of the listed tokens, or to those of all."""
        scores = logits.astype(np.float32)
        if (penalty := self._rules.repetition_penalty) != 1:
            places = _places(self._seen, listed)
            scores[places] = np.where(scores[places] < 0, scores[places] * penalty, scores[places] / penalty)
        if banned := self._banned():
            scores[_places(set(banned), listed)] = -np.inf
        return scores

    def _banned(self) -> list[int]:
        rules, tokens = self._rules, self._tokens
        banned = list(rules.suppress_tokens)
        first = max(self._prompt_length, 1 if rules.forced_bos_token_id is None else 2)
        if len(tokens) == first:
            banned += rules.begin_suppress_tokens
        if len(tokens) < max(rules.min_length, self._prompt_length + rules.min_new_tokens):
            banned += rules.eos_token_id
        phrases = rules.bad_words_ids
        if size := rules.no_repeat_ngram_size:
            phrases = [*phrases, *(tokens[start : start + size] for start in range(len(tokens) - size + 1))]
        return banned + [each[-1] for each in phrases if len(each) == 1 or tokens[1 - len(each) :] == each[:-1]]

    def _drawn(self, scores: Array, sampling: Sampling) -> int:
        weights = np.exp((scores - scores.max()).astype(np.float64) / sampling.temperature)
        tokens = _likeliest(weights, sampling.top_k) if sampling.top_k else np.arange(len(weights))
        if sampling.top_p < 1:
            wanted, few = sampling.top_p * weights[tokens].sum(), _likeliest(weights, min(_LIKELIEST, len(tokens)))
            tokens = few if weights[few].sum() >= wanted else _likeliest(weights, len(tokens))
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), wanted) + 1]
        totals = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _places(tokens: set[int], listed: Array | None) -> Array:
    if listed is None:
        return np.fromiter(tokens, int, len(tokens))
    return np.array([place for place, token in enumerate(listed.tolist()) if token in tokens], int)


def _likeliest(weights: Array, count: int) -> Array:
    """Returns the tokens with the most weight, in descending order."""
    tokens = np.argpartition(-weights, min(count, len(weights)) - 1)[:count]
    return tokens[np.argsort(-weights[tokens], kind="stable")]
