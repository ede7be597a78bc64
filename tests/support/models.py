"""What workers do with models of transformers: make small ones, load them, and run them."""

import gc
import hashlib
import inspect
import json

import torch
import transformers
import transformers.models.auto.modeling_auto
import transformers.models.llama.modeling_llama

import gpupool.torch

TOKENS = [[5, 17, 9, 33, 21, 8, 40, 12], [7, 7, 30, 11, 6, 25, 14, 19]]
MAX_PARAMETERS = 40_000_000
SMALL = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_key_value_heads num_experts_per_tok moe_topk
        num_conv_pos_embedding_groups""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads num_experts
        decoder_attention_heads num_local_experts n_routed_experts moe_num_experts""",
    1: "n_group topk_group first_k_dense_replace",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim",
    96: """intermediate_size ffn_dim d_ff d_inner n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim
        moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size""",
}
SMALL_VOCABULARY = 512


def _shrunken(config):
    """The settings that make a default config small."""
    settings = {}
    for size, keys in SMALL.items():
        for key in keys.split():
            if type(value := vars(config).get(key)) is int and value > size:
                settings[key] = size
    if "kv_lora_rank" in settings:
        # Latent attention has no groups of heads, and its head_dim is only the rotary part.
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
        settings["head_dim"] = settings.get("qk_rope_head_dim")
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        settings["decoder_start_token_id"] = 0
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = type(value)(**_shrunken(value))
        elif type(value) is int and value >= SMALL_VOCABULARY and key.endswith("vocab_size"):
            settings[key] = SMALL_VOCABULARY
        elif type(value) is int and value >= SMALL_VOCABULARY and key.endswith("token_id"):
            settings[key] = 3
    return settings


def save_small(kind, model_type, folder, seed=0, **settings):
    """Saves a shrunken form of an architecture, in which no weight has its initial value."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_shrunken(config_class()) | settings)
    build = getattr(transformers, kind).from_config
    with torch.device("meta"):
        if (count := build(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(seed)
    model = build(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 50
    model.save_pretrained(folder)


def _inputs(model):
    config, name = model.config, model.main_input_name
    torch.manual_seed(1)
    if name == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        shape = (
            1,
            getattr(config, "num_channels", 3),
            *([size] * 2 if type(size) is int else size),
        )
    elif name == "input_values":
        shape = (1, 4000)
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        return {"input_ids": torch.tensor(TOKENS)}
    return {name: torch.randn(shape).to(model.dtype)}


def _digest(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()[:16]}"
    if isinstance(value, dict):
        return {key: _digest(item) for key, item in value.items()}
    return [_digest(item) for item in value] if isinstance(value, list | tuple) else None


def observe(model):
    """All that a caller can tell two models apart by."""
    inputs = _inputs(model)
    takes_targets = "decoder_input_ids" in inspect.signature(model.forward).parameters
    targets = {"decoder_input_ids": torch.tensor(TOKENS)[: len(next(iter(inputs.values())))]}
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= model.named_buffers(remove_duplicate=False)
    first_names = {}
    seen = {
        "class": type(model).__name__,
        "name_or_path": model.name_or_path,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "ties": [first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()],
        "tensors": {name: [_digest(one), one.requires_grad] for name, one in tensors.items()},
        "training": [layer.training for layer in model.modules()],
    }
    with torch.no_grad():
        seen["outputs"] = _digest(model(**inputs, **targets if takes_targets else {}))
    if model.can_generate():
        seen["generation_config"] = model.generation_config.to_json_string(use_diff=False)
        try:
            options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
            seen["generated"] = _digest(model.generate(**inputs, **options))
        except gpupool.Error:
            raise
        except Exception as error:
            # Not every shrunken form can generate. Then the shared one must fail alike.
            seen["generate() raised"] = type(error).__name__
    return seen


def observe_plain(kind, source, **options):
    # What a checkpoint lacks is drawn at random.
    torch.manual_seed(0)
    return observe(getattr(transformers, kind).from_pretrained(source, **options))


def observe_shared(server, kind, source, **options):
    """If the model is refused, the reason instead. An error after that is no refusal."""
    torch.manual_seed(0)
    with gpupool.connect(server) as client:
        try:
            model = gpupool.torch.shared_pretrained(
                getattr(transformers, kind), source, device=client.device(), **options
            )
        except gpupool.InvalidArgumentError as error:
            return {"refused": str(error)}
        seen = observe(model)
        del model
        gc.collect()
    return seen


def model_types(kind):
    mapping = getattr(transformers, kind)._model_mapping
    return sorted(mapping._model_mapping)
