"""What we need to know of any transformers model's anatomy."""

from typing import Any

from torch import Tensor, nn


def size_of(parameter: Tensor) -> int:
    """The whole parameter's size, also where ZeRO-3 has left only a shard of it."""
    return getattr(parameter, "ds_numel", parameter.numel())


def count_parameters(module: nn.Module, trainable_only: bool = False) -> int:
    return sum(size_of(parameter) for parameter in module.parameters() if parameter.requires_grad or not trainable_only)


def blocks_of(model: Any) -> list[nn.Module]:
    """The repeated layers: the list that holds the most weights; the encoder's, then the decoder's."""
    stacks = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model]
    lists = ([module for module in stack.modules() if isinstance(module, nn.ModuleList)] for stack in stacks)
    return [block for candidates in lists for block in max(candidates, key=count_parameters)]


def name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """The outermost ones."""
    if "attention" in type(module).__name__.lower():
        return [module]
    return [found for child in module.children() for found in attention_modules(child)]


def first_position(config: Any) -> int:
    """RoBERTa and its kin count positions from after the padding token's id."""
    is_kin = "roberta" in config.model_type or config.model_type in ("camembert", "mpnet", "longformer")
    return config.pad_token_id + 1 if is_kin else 0


def depths(model: Any) -> dict[nn.Parameter, int]:
    """Embeddings have depth 0, block i of N has i + 1, and what follows the blocks N + 1."""
    blocks = blocks_of(model)
    depth_of = dict.fromkeys(model.parameters(), len(blocks) + 1)
    for name, parameter in model.named_parameters():
        if "embed" in name:
            depth_of[parameter] = 0
    # Tied weights count as embeddings.
    for module in (model.get_input_embeddings(), *(m for m in model.modules() if isinstance(m, nn.Embedding))):
        depth_of |= dict.fromkeys(module.parameters(), 0)
    for index, block in enumerate(blocks):
        depth_of |= dict.fromkeys(block.parameters(), index + 1)
    return depth_of


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length - first_position(text) for length in lengths if length and length > 0), None)


def balances_experts(config: Any) -> bool:
    """Whether the model's loss has a term that depends on which rows share a forward pass."""
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def has_expert_modules(model: nn.Module) -> bool:
    """Whether experts are modules that a pass may leave out. Most models stack them in one tensor instead."""
    return any(
        name.endswith(".experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)
        for name, module in model.named_modules()
    )


def drops_attention(config: Any) -> bool:
    names = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    return any(getattr(config.get_text_config(), name, None) for name in names)


def length_thresholds(config: Any) -> dict[str, int]:
    """Row lengths past which the model computes differently, in ways that a short check cannot show."""
    text = config.get_text_config()
    thresholds = {"chunked attention": getattr(text, "attention_chunk_size", None)}
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            thresholds["length-dependent rotary scaling"] = settings["original_max_position_embeddings"]
        elif settings.get("rope_type") == "dynamic":
            thresholds["length-dependent rotary scaling"] = text.max_position_embeddings
    return {feature: length for feature, length in thresholds.items() if length}


def most_pack_tokens(config: Any) -> int | None:
    """Llama 4 scales attention by a token's index in the input, not by its position, from this index on."""
    text = config.get_text_config()
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else None
