"""Attention with one fused projection for queries, keys and values, as every ChatGLM has it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import GlmModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.glm.modeling_glm import eager_attention_forward

from zerotune.models.chatglm.config import ChatGLMConfig

# transformers renamed this argument within the versions that we support.
CACHE = "cache" if "cache" in inspect.signature(GlmModel.forward).parameters else "past_key_values"

Rotation = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class FusedAttention(nn.Module):
    """Self-attention through transformers' attention interface. `rotate` turns queries and keys by cos and sin."""

    is_causal = True

    def __init__(
        self, config: ChatGLMConfig, layer_idx: int, rotate: Rotation, *, qkv_bias: bool, output_bias: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.rotate = rotate
        self.head_dim = config.head_dim
        self.scaling = config.head_dim**-0.5
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.head_counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.interleaved = not getattr(config, "multi_query_attention", False)
        self.attention_dropout = getattr(config, "attention_dropout", 0.0)
        self.hidden_dropout = getattr(config, "hidden_dropout", 0.0)
        self.query_key_value = nn.Linear(config.hidden_size, sum(self.head_counts) * self.head_dim, bias=qkv_bias)
        self.dense = nn.Linear(config.num_attention_heads * self.head_dim, config.hidden_size, bias=output_bias)

    def split(self, fused: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, keys and values in the last dimension, each [..., heads, head_dim]."""
        if self.interleaved:
            return fused.unflatten(-1, (-1, 3, self.head_dim)).unbind(-2)
        return fused.unflatten(-1, (-1, self.head_dim)).split(self.head_counts, dim=-2)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = (part.transpose(1, 2) for part in self.split(self.query_key_value(hidden_states)))
        query, key = self.rotate(query, key, *position_embeddings)
        if (cache := kwargs.pop(CACHE, None)) is not None:
            key, value = cache.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.attention_dropout if self.training else 0.0
        heads, weights = attend(
            self, query, key, value, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        output = self.dense(heads.reshape(*hidden_states.shape[:-1], -1))
        return nn.functional.dropout(output, self.hidden_dropout, self.training), weights
