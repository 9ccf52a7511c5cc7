"""Chooses the next token from a decoder's scores, by the checkpoint's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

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


class TokenChooser:
    """Holds the tokens of one sequence, and adds the next. Without `sampling` that is the likeliest."""

    def __init__(self, rules: TokenRules, prompt: Sequence[int], most_new: int, sampling: Sampling | None) -> None:
        self._rules, self._sampling, self._most_new = rules, sampling, most_new
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._random = np.random.default_rng(sampling.seed if sampling else 0)

    @property
    def new(self) -> list[int]:
        return self._tokens[self._prompt_length :]

    def choose(self, logits: Array) -> int:
        if (token := self._forced()) is None:
            scores = self._ruled(logits)
            token = self._drawn(scores, self._sampling) if self._sampling else int(scores.argmax())
        self._tokens.append(token)
        return token

    def _forced(self) -> int | None:
        if self._rules.forced_eos_token_id and len(self._tokens) - self._prompt_length == self._most_new - 1:
            return self._rules.forced_eos_token_id[0]
        return self._rules.forced_bos_token_id if len(self._tokens) == 1 else None

    def _ruled(self, logits: Array) -> Array:
        rules, tokens, scores = self._rules, self._tokens, logits.astype(np.float32)
        if (penalty := rules.repetition_penalty) != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        banned = list(rules.suppress_tokens)
        first = max(self._prompt_length, 1 if rules.forced_bos_token_id is None else 2)
        if len(tokens) == first:
            banned += rules.begin_suppress_tokens
        if len(tokens) < max(rules.min_length, self._prompt_length + rules.min_new_tokens):
            banned += rules.eos_token_id
        phrases = rules.bad_words_ids
        if size := rules.no_repeat_ngram_size:
            phrases = [*phrases, *(tokens[start : start + size] for start in range(len(tokens) - size + 1))]
        banned += [each[-1] for each in phrases if len(each) == 1 or tokens[1 - len(each) :] == each[:-1]]
        scores[banned] = -np.inf
        return scores

    def _drawn(self, scores: Array, sampling: Sampling) -> int:
        weights = np.exp((scores - scores.max()).astype(np.float64) / sampling.temperature)
        tokens = _likeliest(weights, sampling.top_k) if sampling.top_k else np.arange(len(weights))
        if sampling.top_p < 1:
            wanted, few = sampling.top_p * weights[tokens].sum(), _likeliest(weights, min(_LIKELIEST, len(tokens)))
            tokens = few if weights[few].sum() >= wanted else _likeliest(weights, len(tokens))
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), wanted) + 1]
        totals = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _likeliest(weights: Array, count: int) -> Array:
    """Returns the tokens with the most weight, in descending order."""
    tokens = np.argpartition(-weights, min(count, len(weights)) - 1)[:count]
    return tokens[np.argsort(-weights[tokens], kind="stable")]
