"""Small models of any family of transformers, made from its default config."""

import itertools
import re

import torch
import transformers

VOCABULARY, POSITIONS, LAYERS = 97, 48, 4
_MOST_PARAMETERS = 30_000_000

# The first pattern that matches a whole key gives its value, if the default is a larger number.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(\w+_token_(id|index)|\w+_index)": 1,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": POSITIONS,
    r"(\w+_)?(hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_blocks)": LAYERS,
    r"first_k_dense_replace|num_dense_layers|(\w+_)?(n|topk)_groups?|n_shared_experts": 1,
    r"\w*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k(_experts)?|selected_experts)": 2,
    r"\w*(n|num)_(\w+_)?experts": 4,
    r"index_num_heads": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 6,
    r"\w*(key_value|kv|key)_heads?": 2,
    r"\w*(attention_heads|n_heads?|num_heads|value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*(head_dim|d_head|headdim|kv_channels|dim_head|head_size)": 16,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width": 48,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|dim_ff|dff|n_inner|d_inner|d_ff)": 24,
    r"\w*(lora_rank|state_size|d_state|per_layer_input)": 8,
    r"\w*sliding_window\w*|(attention_)?window_size|attention_chunk_size|local_attention": 6,
    r"num_kv_shared_layers|num_nextn_predict_layers|\w*(dropout\w*|pdrop|layerdrop|jitter\w*)": 0,
}
# Some defaults leave these out, though the code needs them.
_NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
# Families differ in which sizes must agree. Each of these is tried in turn.
_VARIATIONS = (
    {},
    {r"\w*(key_value|kv)_heads?": 4, r"head_dim": 8},
    {r"\w*(head_dim|kv_channels|d_head)": 12},
    {r"\w*(key_value|kv)_heads?": 4},
    {r"hidden_size": 64},
    {r"num_heads": 6},
    {r"mamba_d_ssm": 96},
    {r"\w*(head_dim|kv_channels)": 12, r"\w*(key_value|kv)_heads?": 4},
)


def _shrunk(settings, sizes, cuts_lists, fills):
    layers = max((n for key, n in settings.items() if "layer" in key and type(n) is int), default=0)
    small = {}
    for key, value in settings.items():
        size = next((n for pattern, n in sizes if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("_config"):
            named = {name: value[name] for name in ["model_type"] if value.get(name)}
            small[key] = named | _shrunk(value, sizes, cuts_lists, fills)
        elif value is None and re.fullmatch(_NEEDED, key) and fills:
            small[key] = size
        elif type(value) in (int, float) and size is not None and value > size:
            small[key] = type(value)(size)
        elif cuts_lists and isinstance(value, list) and len(value) == layers > LAYERS:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            small[key] = (kinds * LAYERS)[:LAYERS]
    return small | ({"is_decoder": True} if "is_decoder" in settings else {})


def shrunk_model(family, **changes):
    """In training mode, with weights so large that every part matters."""
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    build = transformers.AutoModelForCausalLM.from_config
    failures = []
    for variation in _VARIATIONS:
        for fills, cuts_lists in itertools.product((False, True), (True, False)):
            settings = _shrunk(defaults, [*variation.items(), *_SIZES.items()], cuts_lists, fills)
            try:
                config = transformers.AutoConfig.for_model(family, **settings | changes)
                with torch.device("meta"):
                    count = build(config).num_parameters()
                if count > _MOST_PARAMETERS:
                    raise ValueError(f"it still has {count} parameters")
                torch.manual_seed(0)
                model = build(config, dtype=torch.float32).train()
                with torch.no_grad():
                    model(input_ids=torch.full((2, 10), 3), use_cache=False)
                    for weight in model.parameters():
                        weight += torch.randn_like(weight) / (6 if weight.dim() > 1 else 20)
                return model
            except Exception as error:  # transformers refuses sizes in many ways.
                failures.append(error)
    raise LookupError(f"no small config of {family} runs in transformers") from failures[0]
