"""Takes a checkpoint's tokenizer out of transformers, so that an engine needs only the tokenizers library."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from enginetune.api.pipeline import TextInput, TextRole, TextSettings
from enginetune.api.signature import TensorSpec
from enginetune.model.encoding.texts import TextEncoder
from enginetune.model.inputs.axes import describe
from enginetune.model.pipeline.modules import Modules
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.sample_formats.texts import MOST_TOKENS, input_roles

_PROBES = ["", " It's 9:30,  isn't it?\tÇa VA, 你好 🙂\n", "word " * 40]
_PROBE_TOKENS = 32
# transformers stands for no limit by a huge number.
_NO_LIMIT = 10**7


def plain_tokenizer(tokenizer: Any) -> Tokenizer:
    """Returns a copy of the tokenizer inside one of transformers, which neither pads nor truncates."""
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        raise NoPipelineError(f"The model's {type(tokenizer).__name__} is Python code, which an engine cannot hold.")
    own: Tokenizer = Tokenizer.from_str(backend.to_str())
    own.no_padding()
    own.no_truncation()
    return own


def text_settings(
    tokenizer: Any, inputs: Sequence[TensorSpec], config: Mapping[str, Any], modules: Modules
) -> tuple[TextSettings, str]:
    """Returns the settings and the content of tokenizer.json, once those have given the tokens of transformers."""
    own = plain_tokenizer(tokenizer)
    roles: dict[str, TextRole] = input_roles(inputs)
    for spec in (spec for spec in inputs if spec.name not in roles):
        raise NoPipelineError(f"The model takes {describe(spec)}, which a tokenizer does not give.")
    if "token_type_ids" not in tokenizer.model_input_names:
        roles = {name: "zeros" if role == "token_type_ids" else role for name, role in roles.items()}
    stated = (tokenizer.model_max_length, config.get("max_position_embeddings", config.get("n_positions")))
    limits = [int(limit) for limit in stated if isinstance(limit, int | float) and 0 < limit < _NO_LIMIT]
    # A decoder with a head finds its last token by the number that its config has for padding.
    pads = (config.get("pad_token_id"), tokenizer.pad_token_id, 0)
    settings = TextSettings(
        inputs={spec.name: TextInput(role=roles[spec.name], dtype=spec.dtype) for spec in inputs},
        longest=modules.longest or min(limits, default=MOST_TOKENS),
        pad_id=next(pad for pad in pads if isinstance(pad, int) and pad >= 0),
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        prompts=dict(modules.prompts),
        default_prompt=modules.default_prompt,
    )
    _check(TextEncoder(settings.replace(longest=_PROBE_TOKENS), own.to_str()), tokenizer, roles)
    if modules.lower_case:
        others = [] if own.normalizer is None else [own.normalizer]
        own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return settings, own.to_str()


def _check(encoder: TextEncoder, tokenizer: Any, roles: Mapping[str, TextRole]) -> None:
    """Refuses a tokenizer whose class does more than its tokenizer.json says."""
    special = " ".join(tokenizer.all_special_tokens[:4])
    for texts in (*([text] for text in (*_PROBES, special)), _PROBES[1:]):
        expected = tokenizer(*texts, truncation=True, max_length=_PROBE_TOKENS)
        got, [count] = encoder.encode([texts if len(texts) > 1 else texts[0]])
        for name, role in roles.items():
            if role in expected and not np.array_equal(got[name][0, :count], expected[role]):
                raise NoPipelineError(
                    f"The model's {type(tokenizer).__name__} gives other {role} than its tokenizer.json does, which is "
                    "all that an engine holds."
                )
