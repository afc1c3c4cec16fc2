"""ChatGLM2, ChatGLM3 and GLM-4: transformers' Glm model on the module tree of the published checkpoints.

The constructors skip their native parents', which would allocate the native tree as well.
"""

from torch import Tensor, nn
from transformers.models.glm.modeling_glm import (
    GlmDecoderLayer,
    GlmForCausalLM,
    GlmMLP,
    GlmModel,
    GlmPreTrainedModel,
    GlmRMSNorm,
    GlmRotaryEmbedding,
    apply_rotary_pos_emb,
)

from zerotune.models.chatglm.aliases import Alias, WithAliases
from zerotune.models.chatglm.attention import FusedAttention
from zerotune.models.chatglm.config import ChatGLM2Config


class ChatGLM2MLP(WithAliases, GlmMLP):
    gate_up_proj = Alias("dense_h_to_4h")
    down_proj = Alias("dense_4h_to_h")

    def forward(self, hidden_states: Tensor) -> Tensor:
        return nn.functional.dropout(super().forward(hidden_states), self.config.hidden_dropout, self.training)


class ChatGLM2Block(WithAliases, GlmDecoderLayer):
    self_attn = Alias("self_attention")

    def __init__(self, config: ChatGLM2Config, layer_idx: int) -> None:
        super(GlmDecoderLayer, self).__init__()
        self.input_layernorm = GlmRMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.self_attention = FusedAttention(
            config, layer_idx, apply_rotary_pos_emb, qkv_bias=config.add_qkv_bias, output_bias=False
        )
        self.post_attention_layernorm = GlmRMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.mlp = ChatGLM2MLP(config)


class ChatGLM2PreTrainedModel(WithAliases, GlmPreTrainedModel):
    config_class = ChatGLM2Config
    base_model_prefix = "transformer"
    _no_split_modules = ["ChatGLM2Block"]
    _keys_to_ignore_on_load_unexpected = [r"rotary_pos_emb\.inv_freq"]
    _can_record_outputs = {"hidden_states": ChatGLM2Block, "attentions": FusedAttention}


class ChatGLM2Model(ChatGLM2PreTrainedModel, GlmModel):
    """Gives hidden states. It holds the head, as the checkpoints do, but does not call it."""

    config_class = ChatGLM2Config
    embed_tokens = Alias("embedding.word_embeddings")
    rotary_emb = Alias("rotary_pos_emb")
    layers = Alias("encoder.layers")
    norm = Alias("encoder.final_layernorm")

    def __init__(self, config: ChatGLM2Config) -> None:
        GlmPreTrainedModel.__init__(self, config)
        self.embedding = nn.Module()
        self.embedding.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary_pos_emb = GlmRotaryEmbedding(config.to_native())
        self.encoder = nn.Module()
        self.encoder.layers = nn.ModuleList(ChatGLM2Block(config, index) for index in range(config.num_layers))
        self.encoder.final_layernorm = GlmRMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.output_layer = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.gradient_checkpointing = False
        self.post_init()


class ChatGLM2ForCausalLM(ChatGLM2PreTrainedModel, GlmForCausalLM):
    config_class = ChatGLM2Config
    model = Alias("transformer")
    lm_head = Alias("transformer.output_layer")
    _tied_weights_keys = None

    def __init__(self, config: ChatGLM2Config) -> None:
        GlmPreTrainedModel.__init__(self, config)
        self.transformer = ChatGLM2Model(config)
        self.post_init()
