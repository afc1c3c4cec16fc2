"""P-tuning v2: trained keys and values that stand before every row, in every layer. Saved as PEFT's prefix tuning."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import DynamicCache

# For each layer, keys and values of [1, heads, length, channels].
Prefix = list[tuple[Tensor, Tensor]]
SAVED_NAME = "prompt_embeddings"


class PrefixEncoder(nn.Module):
    def __init__(self, config: Any, length: int, projection: bool) -> None:
        super().__init__()
        text = config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        channels = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.length, self.layers, self.heads, self.channels = length, text.num_hidden_layers, heads, channels
        width = self.layers * 2 * heads * channels
        # Small, so that an untrained prefix disturbs the model little.
        self.embedding = nn.Parameter(
            torch.randn(length, text.hidden_size) if projection else 0.02 * torch.randn(length, width)
        )
        self.projection = nn.Sequential()
        if projection:
            hidden = text.hidden_size
            self.projection.extend([nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, width)])

    def forward(self) -> Tensor:
        return self.projection(self.embedding).clone()  # ZeRO-3 frees the parameter when this returns.

    def by_layer(self) -> Prefix:
        parts = self().view(1, self.length, 2 * self.layers, self.heads, self.channels).permute(2, 0, 3, 1, 4).unbind()
        return list(zip(parts[::2], parts[1::2], strict=True))

    def as_cache(self, config: Any, rows: int) -> Any:
        """The way in that the model's own forward offers."""
        cache = DynamicCache(config=config)
        for layer, pair in enumerate(self.by_layer()):
            cache.update(*(part.expand(rows, -1, -1, -1) for part in pair), layer)
        return cache

    def save(self, weights: list[Tensor], base: str, folder: Path) -> Tensor:
        """Writes what `weights`, in the order of our parameters, amount to. The projection only serves training."""
        prefix, *projection = weights
        if projection:
            first, first_bias, second, second_bias = (weight.float() for weight in projection)
            prefix = (torch.tanh(prefix.float() @ first.T + first_bias) @ second.T + second_bias).to(prefix.dtype)
        peft.PrefixTuningConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            inference_mode=True,
            num_virtual_tokens=self.length,
            num_layers=self.layers,
            num_attention_heads=self.heads,
            token_dim=self.heads * self.channels,
            num_transformer_submodules=1,
        ).save_pretrained(folder)
        save_file({SAVED_NAME: prefix}, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        return prefix


def prefix_of(model: Any) -> PrefixEncoder | None:
    return getattr(model, "prefix_encoder", None)
