"""A token that is chosen from a shortlist is the one that all scores would give."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from enginetune.api.pipeline import TokenRules
from enginetune.backends.inductor.caching.steps import ShortlistStep
from enginetune.model.decoding.choice import Sampling, Shortlist, TokenChooser

RULES = [{}, {"repetition_penalty": 1.5}, {"repetition_penalty": 0.7}, {"suppress_tokens": list(range(0, 9000, 2))}]


def shortlist_of(logits, fetched):
    scope = SimpleNamespace(tensor=lambda _: torch.from_numpy(logits)[None], device="cpu")
    groups, likeliest = ShortlistStep(None, ir.node("Shortlist", [ir.val("logits")])).run(scope)
    step = SimpleNamespace(groups=groups.numpy(), scores_of=lambda _: fetched.append(1) or logits)
    return Shortlist(int(likeliest[0, 0]), *likeliest[0, 1:].tolist(), step, 0)


@pytest.mark.parametrize("rules", [*RULES, {"no_repeat_ngram_size": 1}])
@pytest.mark.parametrize("sampling", [None, Sampling(0.8, 20, 0.9, 1), Sampling(1, 0, 0.5, 1)])
def test_the_choice_is_that_from_all_scores(rules, sampling):
    random, fetched = np.random.default_rng(0), []
    few, whole = (TokenChooser(TokenRules(**rules), [1, 2], 200, sampling) for _ in "ab")
    favoured = random.normal(size=9000)
    for _ in range(100):
        # The same tokens lead again and again. Greedy scores are coarse, so that they tie.
        logits = (3 * favoured + random.normal(size=9000)).round(6 if sampling else 0).astype(np.float32)
        assert few.choose(shortlist_of(logits, fetched)) == whole.choose(logits)
    if not rules and (not sampling or sampling.top_k):
        assert len(fetched) < 30


def test_a_score_that_is_no_number_shows_in_the_top():
    logits = np.zeros(9000, np.float32)
    logits[5000] = np.nan
    assert np.isnan(shortlist_of(logits, []).max())
