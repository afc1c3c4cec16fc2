"""Conversion of ChatGLM2, ChatGLM3 and GLM-4 to the model that plain transformers loads."""

import copy

import torch
from torch import Tensor
from transformers import GlmForCausalLM
from transformers.models.glm.modeling_glm import GlmRotaryEmbedding

from zerotune.errors import UserError
from zerotune.models.chatglm.model_v2 import ChatGLM2ForCausalLM
from zerotune.models.chatglm.tokenizer import ChatGLMTokenizer, stop_token_ids

_NATIVE_NAMES = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.output_layer.": "lm_head.",
    ".self_attention.": ".self_attn.",
    ".dense.": ".o_proj.",
    ".dense_h_to_4h.": ".gate_up_proj.",
    ".dense_4h_to_h.": ".down_proj.",
}


def to_native(model: ChatGLM2ForCausalLM, tokenizer: ChatGLMTokenizer | None = None) -> GlmForCausalLM:
    """A native model on the same storage. Only projections that are interleaved by head are copied.

    Any adapter must be merged. With a tokenizer, generation also stops at role tokens, which ChatGLM3's config omits.
    """
    if not isinstance(model, ChatGLM2ForCausalLM):
        raise UserError(
            f"transformers has no native class for {type(model).__name__}, only for ChatGLM2, ChatGLM3 and GLM-4. "
            "Keep the original layout."
        )
    config = model.config.to_native()
    config.dtype = model.dtype
    with torch.device("meta"):
        native = GlmForCausalLM(config)
    native.load_state_dict(_native_weights(model), assign=True)
    native.model.rotary_emb = GlmRotaryEmbedding(config).to(model.device)
    native.generation_config = copy.deepcopy(model.generation_config)
    if tokenizer is not None:
        config.eos_token_id = native.generation_config.eos_token_id = stop_token_ids(tokenizer)
    return native.eval()


def _native_weights(model: ChatGLM2ForCausalLM) -> dict[str, Tensor]:
    split = model.transformer.layers[0].self_attention.split
    weights = {}
    for name, weight in model.state_dict().items():
        for original, native in _NATIVE_NAMES.items():
            name = name.replace(original, native)
        if ".query_key_value." in name:
            for projection, rows in zip(("q_proj", "k_proj", "v_proj"), split(weight.t()), strict=True):
                weights[name.replace("query_key_value", projection)] = rows.flatten(-2).t().contiguous()
        else:
            weights[name] = weight
    return weights
