"""A rough model of memory, from which ZeRO stage, pack size and recomputation follow."""

from dataclasses import dataclass
from typing import Any

from zerotune.config.options import EngineOptions
from zerotune.data.balance import Costs
from zerotune.engine.hardware import Hardware
from zerotune.models.head import CPU_LOGITS, GPU_LOGITS
from zerotune.models.structure import blocks_of, count_parameters, depths

USABLE_SHARE = 0.8
# Larger packs are no faster.
CPU_PACK_TOKENS, GPU_PACK_TOKENS = 1024, 16384
# Values that a block keeps for its backward pass, per input and output of its matrices.
KEPT_PER_FEATURE = 2
BYTES_PER_LOGIT = 14


@dataclass(frozen=True)
class Shape:
    parameters: int
    trainable: int
    blocks: int
    backward_blocks: int  # those from the lowest trained weight up
    block_features: int
    block_products: int  # multiplications per token
    hidden: int
    vocabulary: int

    @classmethod
    def of(cls, skeleton: Any) -> "Shape":
        config, blocks = skeleton.config.get_text_config(), blocks_of(skeleton)
        experts = getattr(config, "num_experts_per_tok", None) or 1
        matrices = [
            weight.shape for name, weight in blocks.named_parameters() if weight.ndim > 1 and "lora_" not in name
        ]
        uses = [experts if len(shape) == 3 else 1 for shape in matrices]
        lowest = min(depth for parameter, depth in depths(skeleton).items() if parameter.requires_grad)
        vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
        return cls(
            count_parameters(skeleton),
            count_parameters(skeleton, trainable_only=True),
            len(blocks),
            len(blocks) + 1 - max(1, lowest),
            sum(use * (shape[-1] + shape[-2]) for shape, use in zip(matrices, uses, strict=True)) // len(blocks),
            sum(use * shape[-1] * shape[-2] for shape, use in zip(matrices, uses, strict=True)) // len(blocks),
            hidden,
            vocabulary,
        )

    @property
    def costs(self) -> Costs:
        per_token = self.blocks * self.block_products
        return Costs(self.hidden * self.vocabulary / per_token, 2 * self.hidden * self.blocks / per_token)


@dataclass(frozen=True)
class MemoryModel:
    shape: Shape
    hardware: Hardware
    options: EngineOptions  # with its precision chosen
    ranks: int
    longest_row: int

    @property
    def _value_bytes(self) -> int:
        return 4 if self.options.precision == "fp32" else 2

    def _room(self, stage: int) -> float:
        """Bytes left for activations."""
        offloads = self.options.offload and self.hardware.is_gpu

        def held(size: int, sharded_from: int, offloaded_from: int) -> float:
            return 0 if offloads and stage >= offloaded_from else size / (self.ranks if stage >= sharded_from else 1)

        weights = held(self._value_bytes * self.shape.parameters, 3, 3)
        gradients = held(self._value_bytes * self.shape.trainable, 2, 2)
        optimizer = held(16 * self.shape.trainable, 1, 1)  # fp32 weights, gradients and two moments
        head = BYTES_PER_LOGIT * (GPU_LOGITS if self.hardware.is_gpu else CPU_LOGITS)
        return USABLE_SHARE * self.hardware.memory - weights - gradients - optimizer - head

    def _tokens_that_fit(self, stage: int, recomputed: int, keeps_logits: bool = False) -> int:
        kept = self.shape.backward_blocks - recomputed + (recomputed > 0)
        values = kept * KEPT_PER_FEATURE * self.shape.block_features + (recomputed + 8) * self.shape.hidden
        per_token = self._value_bytes * values + keeps_logits * BYTES_PER_LOGIT * self.shape.vocabulary
        return int(self._room(stage) / per_token)

    def zero_stage(self) -> int:
        """Stage 1 reduces gradients once a step, later stages once a pack."""
        if self.options.zero_stage is not None:
            return self.options.zero_stage
        recomputed = 0 if self.options.gradient_checkpointing is False else self.shape.backward_blocks
        fitting = (stage for stage in (1, 2) if self._tokens_that_fit(stage, recomputed) >= self.longest_row)
        return next(fitting, 3 if self.ranks > 1 or self.options.offload else 1)

    def packing(self, keeps_logits: bool) -> tuple[int, int]:
        """Tokens per pack, and how many blocks are recomputed."""
        stage, most = self.zero_stage(), self.shape.backward_blocks
        if self.options.gradient_checkpointing is None:
            needed = max(self.longest_row, self.options.pack_tokens or 0)
            fitting = (count for count in range(most) if self._tokens_that_fit(stage, count, keeps_logits) >= needed)
            recomputed = next(fitting, most)
        else:
            recomputed = most if self.options.gradient_checkpointing else 0
        # Rows share a long prefix only if there is room beside the longest.
        wanted = max(GPU_PACK_TOKENS if self.hardware.is_gpu else CPU_PACK_TOKENS, self.longest_row * 5 // 4)
        fits = max(self.longest_row, self._tokens_that_fit(stage, recomputed, keeps_logits))
        return self.options.pack_tokens or min(wanted, fits), recomputed
