"""The sizes of a tuned model from which its compute and memory follow. A skeleton is enough to read them."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from zerotune.data.balance import Costs
from zerotune.models.structure import attention_modules, blocks_of, count_parameters, depths
from zerotune.models.tuning import transformers_model
from zerotune.models.writing import saved_tensors


@dataclass(frozen=True)
class Shape:
    parameters: int
    trainable: int
    saved: int
    blocks: int
    backward_blocks: int  # those from the lowest trained weight up
    block_weights: int  # in one block's linear layers, without adapters and stacked experts
    block_products: int  # multiplications per token
    trains_blocks: bool
    trains_head: bool
    # Values per token that one block's two halves keep for the backward pass.
    attention_values: int
    feed_forward_values: int
    hidden: int
    heads: int
    vocabulary: int

    @classmethod
    def of(cls, skeleton: Any) -> "Shape":
        """`skeleton` may be PEFT's wrapper."""
        model = transformers_model(skeleton)
        config, blocks = model.config.get_text_config(), blocks_of(model)
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        vocabulary, hidden = model.get_output_embeddings().weight.shape
        attention = [weight for block in blocks for part in attention_modules(block) for weight in _matrices(part)]
        matrices = [weight for block in blocks for weight in _matrices(block)]
        in_attention = set(attention)

        def features(weights: list[nn.Parameter]) -> int:
            """The matrices' inputs and outputs, but for those on the residual stream's side."""
            return sum(
                (chosen if weight.ndim == 3 else 1) * max(0, sum(weight.shape[-2:]) - hidden) for weight in weights
            ) // len(blocks)

        inner = features([weight for weight in matrices if weight not in in_attention])
        lowest = min(
            (depth for parameter, depth in depths(model).items() if parameter.requires_grad), default=len(blocks) + 1
        )
        return cls(
            count_parameters(model),
            count_parameters(model, trainable_only=True),
            sum(tensor.numel() for tensor in set(saved_tensors(skeleton).values())),
            len(blocks),
            len(blocks) + 1 - max(1, lowest),
            sum(weight.numel() for weight in matrices if weight.ndim == 2) // len(blocks),
            sum((chosen if weight.ndim == 3 else 1) * weight.shape[-2:].numel() for weight in matrices) // len(blocks),
            any(weight.requires_grad for weight in matrices),
            model.get_output_embeddings().weight.requires_grad,
            features(attention) + 2 * hidden,  # with a norm's input and output
            inner * 4 // 3 + 2 * hidden,  # with the activation's output too
            hidden,
            getattr(config, "num_attention_heads", 1),
            vocabulary,
        )

    @property
    def costs(self) -> Costs:
        per_token = self.blocks * self.block_products
        return Costs(self.hidden * self.vocabulary / per_token, 2 * self.hidden * self.blocks / per_token)

    def operations(self, tokens: int, labels: int) -> int:
        """In the matrix products that training needs. Attention's scores and recomputation do not count."""
        passes = self.blocks + self.backward_blocks * (1 + self.trains_blocks)
        return 2 * (
            tokens * passes * self.block_products + labels * (2 + self.trains_head) * self.hidden * self.vocabulary
        )


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in module.named_parameters() if weight.ndim > 1 and "lora_" not in name]
