"""The published config.json, kept under its own keys and readable under transformers' names."""

import json
from pathlib import Path
from typing import Any, ClassVar

from transformers import GlmConfig, PreTrainedConfig

from zerotune.errors import UserError
from zerotune.models.chatglm.versions import VERSION_KEY, version_of_config

ROTARY_BASE = 10_000.0


class ChatGLMConfig(PreTrainedConfig):
    """What the two architectures share. Reading a file gives the subclass that fits it.

    Defaults are those of the original code, as a published file may rely on them.
    """

    model_type = "chatglm"
    # Settings that change the computation, each with the one value that we implement.
    fixed_settings: ClassVar[dict[str, Any]] = {"quantization_bit": 0, "pre_seq_len": None, "vision_config": None}
    # Some published files repeat a size under transformers' name. The original code obeys its own key.
    repeated_keys: ClassVar[tuple[str, ...]] = ("num_hidden_layers",)

    num_layers: int = 28
    hidden_size: int = 4096
    num_attention_heads: int = 32
    layernorm_epsilon: float = 1e-5
    use_cache: bool = True

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Any:
        kwargs["name_or_path"] = str(pretrained_model_name_or_path)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        version = version_of_config(config_dict, kwargs.get("name_or_path", ""))
        subclass = ChatGLM1Config if version == "glm" else ChatGLM2Config
        if cls is not subclass:
            return subclass.from_dict(config_dict | {VERSION_KEY: version}, **kwargs)
        settings = {key: value for key, value in config_dict.items() if key not in cls.repeated_keys}
        settings.pop("_name_or_path", None)  # It would hide where the file was really read.
        return super().from_dict(settings | {VERSION_KEY: version}, **kwargs)

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        for key, supported in self.fixed_settings.items():
            value = getattr(self, key, supported)
            if bool(value) != bool(supported):
                raise UserError(
                    f"{self.name_or_path or 'ChatGLM'}: config.json sets {key} to {json.dumps(value)}, which is not "
                    f"supported. Use a checkpoint in which it is {json.dumps(supported)}."
                )

    def __setattr__(self, key: str, value: Any) -> None:
        # Saving a model puts our class name here, but serving stacks choose their code by the published one.
        if key == "architectures":
            value = self.architectures or ["ChatGLMModel"]
        super().__setattr__(key, value)

    def to_diff_dict(self) -> dict[str, Any]:
        settings = super().to_diff_dict() | {key: getattr(self, key) for key in self.repeated_keys}
        # The original code builds its layers in `torch_dtype`, and the transformers it runs on know no other name.
        return settings | {"torch_dtype": settings.get("dtype")}


class ChatGLM1Config(ChatGLMConfig):
    """ChatGLM-6B."""

    attribute_map = {
        "num_hidden_layers": "num_layers",
        "intermediate_size": "inner_hidden_size",
        "max_position_embeddings": "max_sequence_length",
    }
    fixed_settings = ChatGLMConfig.fixed_settings | {"position_encoding_2d": True}

    chatglm_version: str = "glm"
    vocab_size: int = 150_528
    inner_hidden_size: int = 16_384
    max_sequence_length: int = 2048
    bos_token_id: int = 150_004
    eos_token_id: int = 150_005
    pad_token_id: int = 0
    tie_word_embeddings: bool = True

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def num_key_value_heads(self) -> int:
        return self.num_attention_heads

    @property
    def bidirectional_until_token_id(self) -> int:
        """<sop>. The tokens before it all see each other."""
        return self.bos_token_id


class ChatGLM2Config(ChatGLMConfig):
    """ChatGLM2, ChatGLM3 and GLM-4."""

    attribute_map = {
        "num_hidden_layers": "num_layers",
        "vocab_size": "padded_vocab_size",
        "intermediate_size": "ffn_hidden_size",
        "max_position_embeddings": "seq_length",
        "head_dim": "kv_channels",
        "rms_norm_eps": "layernorm_epsilon",
    }
    fixed_settings = ChatGLMConfig.fixed_settings | {
        "add_bias_linear": False,
        "rmsnorm": True,
        "post_layer_norm": True,
        "apply_residual_connection_post_layernorm": False,
        "fp32_residual_connection": False,
    }
    repeated_keys = ("num_hidden_layers", "vocab_size")
    hidden_act: ClassVar[str] = "silu"

    chatglm_version: str = "glm2"
    padded_vocab_size: int = 65_024
    ffn_hidden_size: int = 13_696
    seq_length: int = 2048
    kv_channels: int = 128
    multi_query_attention: bool = False
    multi_query_group_num: int = 1
    add_qkv_bias: bool = False
    rope_ratio: float = 1
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    eos_token_id: int | list[int] = 2
    pad_token_id: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        # The original code never ties the head, whatever the file says.
        super().__post_init__(**kwargs | {"tie_word_embeddings": False})

    @property
    def num_key_value_heads(self) -> int:
        return self.multi_query_group_num if self.multi_query_attention else self.num_attention_heads

    def to_native(self) -> GlmConfig:
        """The same network in transformers' terms."""
        if self.chatglm_version == "glm2" and self.rope_ratio != 1:  # chatglm2-6b-32k divides positions instead.
            rotary = {"rope_type": "linear", "rope_theta": ROTARY_BASE, "factor": float(self.rope_ratio)}
        else:
            rotary = {"rope_type": "default", "rope_theta": ROTARY_BASE * self.rope_ratio}
        same = ["hidden_size", "num_attention_heads", "num_key_value_heads", "attention_dropout", "dtype"]
        return GlmConfig(
            **{key: getattr(self, key) for key in [*same, *self.attribute_map]},
            rope_parameters=rotary | {"partial_rotary_factor": 0.5},
            attention_bias=self.add_qkv_bias,
            eos_token_id=self.eos_token_id,
            pad_token_id=self.pad_token_id,
        )
