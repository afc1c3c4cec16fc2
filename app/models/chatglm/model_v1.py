"""ChatGLM-6B, on the module tree of the published checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GlmForCausalLM, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from zerotune.models.attention import PACKED
from zerotune.models.chatglm.aliases import Alias, WithAliases
from zerotune.models.chatglm.attention import CACHE, FusedAttention
from zerotune.models.chatglm.config import ChatGLM1Config
from zerotune.models.chatglm.positions_v1 import prompt_mask, rotary_angles, rotate, two_positions

# The square root of twice the published depth. The original code keeps it at any other depth.
_RESIDUAL_SCALE = 56**0.5


class ChatGLM1MLP(nn.Module):
    def __init__(self, config: ChatGLM1Config) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(config.hidden_size, config.inner_hidden_size)
        self.dense_4h_to_h = nn.Linear(config.inner_hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.dense_4h_to_h(nn.functional.gelu(self.dense_h_to_4h(hidden_states), approximate="tanh"))


class ChatGLM1Block(GradientCheckpointingLayer):
    def __init__(self, config: ChatGLM1Config, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.attention = FusedAttention(config, layer_idx, rotate, qkv_bias=True, output_bias=True)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.mlp = ChatGLM1MLP(config)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        normalised = self.input_layernorm(hidden_states)
        attended, _ = self.attention(normalised, **kwargs)
        normalised = self.post_attention_layernorm(normalised * _RESIDUAL_SCALE + attended)
        return normalised * _RESIDUAL_SCALE + self.mlp(normalised)


class ChatGLM1PreTrainedModel(WithAliases, PreTrainedModel):
    config_class = ChatGLM1Config
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = False  # It takes no mask, so it would make the prompt causal.
    _supports_attention_backend = True
    _input_embed_layer = "word_embeddings"
    _no_split_modules = ["ChatGLM1Block"]
    _keys_to_ignore_on_load_unexpected = [r"rotary_emb\.inv_freq"]
    _can_record_outputs = {"hidden_states": ChatGLM1Block, "attentions": FusedAttention}


class ChatGLM1Model(ChatGLM1PreTrainedModel):
    def __init__(self, config: ChatGLM1Config) -> None:
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(ChatGLM1Block(config, index) for index in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.gradient_checkpointing = False
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`position_ids` holds each token's index in its row, or, as [batch, 2, length], both of its positions."""
        cache = kwargs.pop(CACHE, None)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        positions = self._positions(input_ids, position_ids, cached=0 if cache is None else cache.get_seq_length())
        hidden_states = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        implementation = self.config._attn_implementation
        mask = None
        if implementation != PACKED and implementation in ALL_MASK_ATTENTION_FUNCTIONS:
            mask = prompt_mask(self.config, hidden_states, attention_mask, cache, positions)
        kwargs |= {
            "attention_mask": mask,
            "position_embeddings": rotary_angles(positions, self.config.head_dim, hidden_states.dtype),
            "position_ids": position_ids,
            CACHE: cache,
        }
        for block in self.layers:
            hidden_states = block(hidden_states, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.final_layernorm(hidden_states), **{CACHE: cache})

    def _positions(self, input_ids: Tensor | None, position_ids: Tensor | None, cached: int) -> Tensor:
        if position_ids is not None and position_ids.ndim == 3:
            return position_ids
        if input_ids is None or (cached and self.config.bos_token_id not in input_ids):
            raise ValueError("Without input_ids that hold <sop>, ChatGLM-6B needs position_ids of [batch, 2, length].")
        if position_ids is None:
            position_ids = cached + torch.arange(input_ids.shape[1], device=input_ids.device)
        return two_positions(input_ids, position_ids, self.config.bos_token_id)


class ChatGLM1ForCausalLM(ChatGLM1PreTrainedModel, GlmForCausalLM):
    """Takes nothing from the native class but the forward pass from hidden states to logits and loss."""

    config_class = ChatGLM1Config
    model = Alias("transformer")
    _tied_weights_keys = {"lm_head.weight": "transformer.word_embeddings.weight"}

    def __init__(self, config: ChatGLM1Config) -> None:
        PreTrainedModel.__init__(self, config)
        self.transformer = ChatGLM1Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        # With a cache the forward pass sees only the newest token, so its positions are worked out here.
        indices = kwargs.get("position_ids")
        if indices is not None:
            indices = indices[..., -input_ids.shape[1] :]
        kwargs["position_ids"] = self.transformer._positions(input_ids, indices, cached=0)
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, position_ids: Tensor, **kwargs: Any
    ) -> Any:
        """For a static cache, transformers builds the mask before the forward pass."""
        return prompt_mask(self.config, inputs_embeds, attention_mask, kwargs[CACHE], position_ids)
