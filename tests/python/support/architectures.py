"""A tiny random model of any architecture of transformers, and inputs for it."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

BATCH, TOKENS, WIDTH, HEADS, VOCABULARY = 3, 12, 32, 2, 64
MOST_PARAMETERS = 20_000_000

# The first pattern that matches the name of a whole number in a configuration gives its new value.
_SIZES = {
    r".*vocab_size.*|codebook_size": VOCABULARY,
    r"(\w+_)?(num_)?(key_value|kv)_heads|num_query_groups": HEADS,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(mamba_)?n_groups?|topk_group|num_expert_groups?|o_groups|first_k_dense_replace": 1,
    r".*heads?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": WIDTH // HEADS,
    r".*(experts_per_tok\w*|top_?k|selected_experts)": 2,
    r".*shared_experts?": 1,
    r".*experts?(_num)?": 4,
    r"(\w+_)?(sliding_window(_size)?|attention_window_size|attention_chunk_size|local_attention|keep_window_size)": 5,
    r".*(_rank|state_size|d_state|chunk_size|hidden_size_per_layer_input)": 16,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_(size|dim)|d_model|n_embd|projection_dim|proj_dim)|dim": WIDTH,
    r".*(intermediate\w*|ffn_dim|ffn_hidden_size|d_ff|n_inner|dff|mlp_dim|feedforward\w*)": WIDTH,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"max_source_positions": TOKENS,
    r"num_frames|num_queries": 4,
}
_LAYER_COUNT = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|(en|de)coder_num_hidden_layers|depth"
_LAYER_KINDS = ("layer_types", "layers_block_type", "mlp_layer_types")
# What a default configuration leaves off, or what the patterns get wrong.
_SPECIAL = {
    "gemma4_text": {"num_kv_shared_layers": 2, "num_hidden_layers": 4}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}
_SPECIAL["gemma4_unified_text"] = _SPECIAL["gemma3n_text"] = _SPECIAL["gemma4_text"]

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


def tiny_config(architecture):
    default = hf.CONFIG_MAPPING[architecture]()
    return type(default)(**_tiny_fields(default))


def _tiny_fields(config):
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    tiny = {}
    for name, value in fields.items():
        if isinstance(value, hf.PreTrainedConfig):
            tiny[name] = _tiny_fields(value) | {"model_type": value.model_type}
        elif type(value) is float and re.search("drop|jitter|mask_time_prob", name):
            tiny[name] = 0.0
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            tiny[name] = value if 0 <= value < 4 else 3
        elif type(value) is int and re.fullmatch(_LAYER_COUNT, name):
            tiny |= _few_layers(fields, name)
        elif type(value) is int and value > 0:
            tiny |= next(({name: size} for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), {})
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int:
        tiny["image_size"] = min(fields["image_size"], fields["patch_size"] * (16 if "depths" in fields else 4))
    if "conv_dim" in fields:
        tiny["conv_dim"] = [WIDTH] * len(fields["conv_dim"])
    if "depths" in fields:
        tiny["depths"] = [min(depth, 2) for depth in fields["depths"]]
    return tiny | _SPECIAL.get(config.model_type, {})


def _few_layers(fields, count_name):
    """Keep the first layer of each kind, and at least two, in every list that has an entry per layer."""
    count = fields[count_name]
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == count}
    kept = {kinds.index(kind) for name, kinds in lists.items() if name in _LAYER_KINDS for kind in kinds}
    kept = sorted(kept if len(kept) > 1 else range(min(count, 2)))
    return {count_name: len(kept)} | {name: [value[index] for index in kept] for name, value in lists.items()}


def tiny_model(architecture, implementation):
    """The weights follow from the architecture alone, and are large enough for every layer to matter."""
    kind = model_class(architecture)
    with torch.device("meta"):
        size = kind._from_config(tiny_config(architecture), attn_implementation=implementation).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"the smallest configuration found has {size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(tiny_config(architecture), attn_implementation=implementation, dtype=torch.float32)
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
    ids = torch.randint(4, VOCABULARY, (BATCH, TOKENS))
    inputs = {}
    if "input_ids" in names:
        inputs |= {"input_ids": ids, "attention_mask": padding_mask(padding)}
    if "decoder_input_ids" in names:
        inputs |= {"decoder_input_ids": ids[:, :8], "decoder_attention_mask": padding_mask(padding, 8)}
    if "input_ids" in names and model.can_generate():
        return inputs
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    image = (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    if "pixel_values" in names:
        inputs["pixel_values"] = torch.randn(BATCH, *frames, *image)
    elif "pixel_values_videos" in names:
        inputs["pixel_values_videos"] = torch.randn(BATCH, *frames or (2,), *image)
    elif "input_features" in names and hasattr(config, "max_source_positions"):
        inputs["input_features"] = torch.randn(BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_features" in names:
        bins = getattr(config, "num_mel_bins", None) or config.feature_projection_input_dim
        inputs |= {"input_features": torch.randn(BATCH, 48, bins), "attention_mask": padding_mask(padding, 48)}
    elif "input_values" in names:
        inputs |= {"input_values": torch.randn(BATCH, 4000), "attention_mask": padding_mask(padding, 4000)}
    return inputs
