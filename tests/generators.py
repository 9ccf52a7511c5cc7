"""Tiny checkpoints that generate, with random weights and a tokenizer of bytes."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMES = range(256, 262)
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('It has no tools') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_SHARED = {"vocab_size": 262, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
_LLAMA = _SHARED | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 320, "initializer_range": 0.15}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 48}
_BART = _SHARED | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
_BART |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("attention_heads", 2), ("ffn_dim", 64))}
FAMILIES = {
    "gpt2": (
        "GPT2LMHeadModel",
        _SHARED | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 96, "initializer_range": 0.3},
    ),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 12}),
    "gemma2": ("Gemma2ForCausalLM", _LLAMA | {"head_dim": 32, "sliding_window": 12, "attn_logit_softcapping": 0.5}),
    "mixtral": ("MixtralForCausalLM", _LLAMA | _EXPERTS),
    "oss": ("GptOssForCausalLM", _LLAMA | _EXPERTS | {"head_dim": 16, "sliding_window": 12}),
    "dynamic": ("LlamaForCausalLM", _LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "phi3": (
        "Phi3ForCausalLM",
        _LLAMA
        | {"original_max_position_embeddings": 60}
        | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}},
    ),
    "lfm2": ("Lfm2ForCausalLM", _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "bloom": ("BloomForCausalLM", _SHARED | {"hidden_size": 80, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}),
    "neo": (
        "GPTNeoForCausalLM",
        _SHARED
        | {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "max_position_embeddings": 96, "initializer_range": 0.2}
        | {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        _SHARED
        | {
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": START,
            "initializer_factor": 2.0,
        },
    ),
    "bart": (
        "BartForConditionalGeneration",
        _BART | {"max_position_embeddings": 96, "decoder_start_token_id": START, "forced_eos_token_id": END},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        _BART | {"max_source_positions": 150, "max_target_positions": 40, "decoder_start_token_id": START},
    ),
}


def byte_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    own.add_special_tokens(SPECIAL)
    return own


def save_generator(family, folder, seed=0, **generation):
    """Saves a checkpoint, and returns its model and its tokenizer. A Whisper listens to 3 seconds at a time."""
    name, config = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**config)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("_proj_bias"):  # Those of experts start as zeros.
            weight.detach().normal_(std=0.3)
    if family == "whisper":
        model.generation_config = transformers.GenerationConfig(
            **{key: END for key in _SHARED if key != "vocab_size"},
            decoder_start_token_id=START,
            is_multilingual=True,
            lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
            task_to_id={"transcribe": TRANSCRIBE},
            no_timestamps_token_id=NO_TIMES,
            suppress_tokens=[*range(94, 220), *range(221, 256), *range(START, NO_TIMES + 1)],
            begin_suppress_tokens=[220, END],
            max_length=40,
            forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        )
        transformers.WhisperFeatureExtractor(chunk_length=3).save_pretrained(folder)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    own = byte_tokenizer()
    if family in ("t5", "bart"):
        own.post_processor = processors.TemplateProcessing(f"$A {SPECIAL[0]}", special_tokens=[(SPECIAL[0], END)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own,
        eos_token=SPECIAL[0],
        model_max_length=96,
        chat_template=TEMPLATE if family == "llama" else None,
    )
    tokenizer.save_pretrained(folder)
    return model, tokenizer
