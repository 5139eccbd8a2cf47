"""A tiny random model of any architecture of transformers, and inputs for it."""

import copy
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

BATCH, TOKENS, WIDTH, HEADS, VOCABULARY = 3, 12, 32, 2, 64
LAST_TOKEN = VOCABULARY - 1  # It ends each text, for the models that pool there.
MOST_PARAMETERS = 20_000_000

# The first pattern that matches the name of a whole number in a configuration gives its new value.
_SIZES = {
    r".*vocab_size.*|codebook_size": VOCABULARY,
    r"(mamba_)?n_groups?|topk_group|num_expert_groups?|o_groups|first_k_dense_replace|indexer_kv_heads": 1,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r".*heads?|num_query_groups|index_kpool": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": WIDTH // HEADS,
    r".*(experts_per_tok\w*|top_?k|top_k_experts|selected_experts|moe_k)": 2,
    r".*shared_experts?": 1,
    r".*experts?(_num)?|num_frames|num_queries": 4,
    r"(\w+_)?(sliding_window(_size)?|attention_window_size|attention_chunk_size|local_attention|keep_window_size)": 5,
    r".*(_rank|state_size|d_state|hidden_size_per_layer_input)|(mamba_)?chunk_size": 16,
    r".*(hidden_size|hidden_dim\w*|embed_dim|embedding_(size|dim)|d_model|n_embd|projection_dim|proj_dim)|dim": WIDTH,
    r".*(intermediate\w*|ffn_dim|ffn_hidden_size|d_ff|n_inner|dff|mlp_dim|feedforward\w*)": WIDTH,
    r"codebook_dim|condition_dim|upsample_groups|(intra_)?bottleneck_size|num_filters|base_channels": WIDTH,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"max_source_positions": TOKENS,
}
# Some default configurations leave these as None, and cannot be built so.
_REQUIRED = r"head_dim|num_key_value_heads|vocab_size|moe_intermediate_size|(num|n|top_k)_\w*experts(_per_tok)?"
_LAYER_COUNT = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|(en|de)coder_num_hidden_layers|depth"
_LAYER_KINDS = ("layer_types", "layers_block_type", "mlp_layer_types")
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KEYS["layer_types"] = ["sliding_attention", "full_attention"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
# What a default configuration leaves off, or what the patterns get wrong.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "bridgetower_vision_model": {"hidden_size": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision", "num_hidden_layers": 0, "hidden_size": WIDTH}},
    "esm": {"pad_token_id": 1},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": WIDTH, "activation_sparsity_pattern": None},
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": WIDTH},
    "sapiens2": {"num_key_value_heads_per_layer": [HEADS, 1]},
    "step3p5": {"sliding_window": 5},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
_NEED_IMAGES = ("git", "pp_formulanet")

_MAPPINGS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
ARCHITECTURES = sorted({name for mapping in _MAPPINGS for name in mapping})


def model_class(architecture):
    """Prefer the class that generates, but not for an encoder such as BERT."""
    is_encoder = architecture in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and architecture not in _MAPPINGS[0]
    name = next(mapping[architecture] for mapping in _MAPPINGS[:: -1 if is_encoder else 1] if architecture in mapping)
    return getattr(hf, name if isinstance(name, str) else name[0])


def tiny_config(architecture, settings=None):
    default = hf.CONFIG_MAPPING[architecture]()
    return type(default)(**_tiny_fields(default) | (settings or {}))


def _tiny_fields(config):
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    tiny = {}
    for name, value in fields.items():
        if isinstance(value, hf.PreTrainedConfig):
            tiny[name] = _tiny_fields(value) | {"model_type": value.model_type}
        elif type(value) is float and re.search("drop|jitter|mask_time_prob", name):
            tiny[name] = 0.0
        elif name == "eos_token_id":
            tiny[name] = LAST_TOKEN
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            tiny[name] = value if 0 <= value < 4 else 3
        elif type(value) is int and re.fullmatch(_LAYER_COUNT, name) and "depths" not in fields:
            tiny |= _few_layers(fields, name)
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(_REQUIRED, name)):
            tiny |= next(({name: size} for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), {})
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int and "depths" not in fields:
        tiny["image_size"] = min(fields["image_size"], 4 * fields["patch_size"])
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        tiny["head_dim"] = tiny.get("qk_rope_head_dim", 0)
    rope = fields.get("rope_parameters") or {}
    if "rope_theta" in rope and "mrope_section" in (*rope, *(config.ignore_keys_at_rope_validation or ())):
        pairs = tiny.get("qk_rope_head_dim", int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1))) // 2
        third = (pairs + 2) // 3
        tiny["rope_parameters"] = rope | {"mrope_section": [third, third, pairs - 2 * third]}
    if "conv_dim" in fields:
        tiny["conv_dim"] = [WIDTH] * len(fields["conv_dim"])
    if "depths" in fields:  # Stages, whose widths and heads must stay in step.
        tiny = {name: value for name, value in tiny.items() if not re.search("hidden_size|embed_dim|layers", name)}
        tiny["depths"] = [min(depth, 2) for depth in fields["depths"]]
        if type(fields.get("embed_dim")) is int and "num_heads" in fields:
            tiny["embed_dim"] = 4 * fields["num_heads"][0]
    if "vision_feature_layer" in fields:
        tiny["vision_feature_layer"] = [-1] if isinstance(fields["vision_feature_layer"], list | tuple) else -1
    return tiny | _SPECIAL.get(config.model_type, {})


def _few_layers(fields, count_name):
    """Keep the first layer of each kind, and at least two, in every list that has an entry per layer."""
    count = fields[count_name]
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == count}
    kept = {kinds.index(kind) for name, kinds in lists.items() if name in _LAYER_KINDS for kind in kinds}
    kept = sorted(kept if len(kept) > 1 else range(min(count, 2)))
    return {count_name: len(kept)} | {name: [value[index] for index in kept] for name, value in lists.items()}


def tiny_model(architecture, implementation, kind=None, settings=None):
    """The weights follow from the architecture alone, and are large enough for every layer to matter."""
    kind, config = kind or model_class(architecture), tiny_config(architecture, settings)
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config), attn_implementation=implementation).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"the smallest configuration found has {size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                noise = torch.randn_like(weight)
                weight.copy_(noise * weight[0].numel() ** -0.5 if weight.dim() > 1 else weight + 0.1 * noise)
    return model.eval()


def padding_mask(padding, length=TOKENS):
    is_real = torch.arange(length) < torch.tensor([[12], [9], [6]]) * length // 12
    return {"none": torch.ones_like(is_real), "right": is_real, "left": is_real.flip(1)}[padding].long()


def inputs_for(model, padding):
    """A model that generates text from text and more, such as images, is given only the text."""
    torch.manual_seed(0)
    config, names = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(4, LAST_TOKEN, (BATCH, TOKENS))
    ids[:, -1] = LAST_TOKEN
    inputs = {}
    if "input_ids" in names:
        inputs |= {"input_ids": ids, "attention_mask": padding_mask(padding)}
    if "decoder_input_ids" in names:
        inputs |= {"decoder_input_ids": ids[:, :8], "decoder_attention_mask": padding_mask(padding, 8)}
    if hasattr(config, "canvas_length"):  # The decoder's mask covers the prompt too.
        inputs["decoder_attention_mask"] = torch.cat([padding_mask(padding), padding_mask("none", 8)], 1)
    needs_images = _is_required(names, "pixel_values") or config.model_type in _NEED_IMAGES
    if "input_ids" in names and model.can_generate() and not needs_images:
        return inputs
    return inputs | (_images(config, names) or _sounds(config, names, padding))


def _is_required(names, name):
    return name in names and names[name].default is inspect.Parameter.empty


def _images(config, names):
    vision = getattr(config, "vision_config", config)
    channels = getattr(vision, "num_channels", 3)
    if _is_required(names, "grid_thw"):  # Patches of two images, one after the other.
        patch = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return {next(iter(names)): torch.randn(24, patch), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    side = getattr(vision, "image_size", None) or 64
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    shape = (BATCH, *frames, channels, *((side, side) if isinstance(side, int) else side))
    name = next((name for name in ("pixel_values", "pixel_values_videos") if name in names), None)
    return {name: torch.randn(shape)} if name else {}


def _sounds(config, names, padding):
    if "input_features" in names and {"max_source_positions", "num_mel_bins"} <= vars(config).keys():
        return {"input_features": torch.randn(BATCH, config.num_mel_bins, 2 * config.max_source_positions)}
    if "input_features" in names:
        audio = getattr(config, "encoder_config", config)
        bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "feature_projection_input_dim", 80)
        return {"input_features": torch.randn(BATCH, 48, bins), "attention_mask": padding_mask(padding, 48)}
    if "input_values" in names and "padding_mask" in names:  # A codec.
        return {"input_values": torch.randn(BATCH, 1, 8000), "padding_mask": padding_mask(padding, 8000)}
    if "input_values" in names:
        return {"input_values": torch.randn(BATCH, 4000), "attention_mask": padding_mask(padding, 4000)}
    return {}
