"""A model of memory, from which the ZeRO stage, the pack size and recomputation follow."""

from dataclasses import dataclass, replace

from zerotune.config.ds_config import BUCKET_ELEMENTS, LIVE_ELEMENTS, MOST_16_BIT_TERMS
from zerotune.config.options import RunOptions
from zerotune.data.balance import Packer
from zerotune.engine.hardware import Hardware
from zerotune.engine.optimizer import GROUP_ELEMENTS
from zerotune.engine.shape import Shape
from zerotune.models.head import CPU_LOGITS, GPU_LOGITS
from zerotune.models.tiles import KEPT_PAIRS
from zerotune.objectives.base import Objective

USABLE_SHARE = 0.85  # The rest allows for this model's error.
# Larger packs are no faster, and smaller ones than these are slower than recomputing.
CPU_PACK_TOKENS, GPU_PACK_TOKENS = 1024, 16384
CPU_LEAST_TOKENS, GPU_LEAST_TOKENS = 128, 1024
CPU_SHARING_TOKENS = 4096  # Where rows share much, each further pack computes the shared part again.
SMALL_BLOCK = 1 << 23  # Below this many products a token, the cost of each call asks for packs twice as large.
CPU_LANES, CPU_LEAST_LANE_TOKENS = 2, 512
PROCESS_BYTES, CUDA_BYTES = 0.72e9, 1e9  # the libraries, before any model
WITH_HOLES = 1.2  # Activations come and go in many sizes, and leave holes between them.
MASTER_BYTES = 12  # fp32 weight and two moments
FOUR_BIT_BYTES = 0.5 + 4 / 64  # with a scale for every 64 weights


@dataclass(frozen=True)
class Setting:
    stage: int
    recomputed: int  # blocks
    pack_tokens: int
    lanes: int = 1  # packs at a time


@dataclass(frozen=True)
class MemoryModel:
    shape: Shape
    hardware: Hardware
    options: RunOptions  # with its precision chosen
    longest_unit: int
    step_tokens: int  # about the most that one rank computes in a step
    step_rows: int  # likewise
    shares_much: bool
    # What a model that is off the fast path keeps besides.
    keeps_logits: bool = False
    keeps_all_scores: bool = False
    packs_single_rows: bool = False

    @property
    def _value(self) -> int:
        return 4 if self.options.engine.precision == "fp32" else 2

    @property
    def _offloads(self) -> bool:
        return self.options.engine.offload and self.hardware.is_gpu

    def device_bytes(self, setting: Setting) -> float:
        """The peak on one rank's device: in the backward pass, or in the optimizer's step."""
        shape, stage, value, ranks = self.shape, setting.stage, self._value, self.hardware.ranks
        own = shape.trainable / (ranks if stage else 1)
        weights: float = value * shape.parameters
        if self.options.tuning.load_in_4bit:
            weights -= (value - FOUR_BIT_BYTES) * shape.blocks * shape.block_weights
        if stage == 3:
            gathered = min(shape.parameters, LIVE_ELEMENTS + BUCKET_ELEMENTS + shape.hidden * shape.vocabulary)
            weights = (0 if self._offloads else weights / ranks) + value * gathered
        masters = 0 if self._offloads else (MASTER_BYTES - 4 * (stage == 0 and value == 4)) * own
        bucket = value * min(shape.trainable, BUCKET_ELEMENTS) * (stage > 0)
        # ZeRO flattens one group's gradient at a time and widens it to fp32. Stage 0 widens all at once.
        stepping = (
            (value + 4) * min(own, max(GROUP_ELEMENTS, shape.hidden * shape.vocabulary))
            if stage
            else 4 * own * (value == 2)
        )
        held = (CUDA_BYTES if self.hardware.is_gpu else PROCESS_BYTES) + weights + masters + bucket
        held += self._gradient_bytes(setting)
        computing = setting.lanes * WITH_HOLES * self._activation_bytes(setting)
        if setting.lanes > 1:  # Each makes a gradient of its own, and one more may be waiting.
            computing += (setting.lanes + 1) * value * shape.trainable
        return held + max(stepping * (not self._offloads), computing)

    def sums_in_fp32(self, setting: Setting) -> bool:
        """Whether a step may have so many packs that their gradients would drift in a 16-bit sum."""
        packs = self.step_rows
        # From stage 2 on, DeepSpeed must be told before the self-check has found whether rows can share a pack.
        if setting.stage < 2 and not self.packs_single_rows:
            packs = min(packs, 2 * self.step_tokens // setting.pack_tokens)  # Packs are at least half full.
        return self._value == 2 and packs > MOST_16_BIT_TERMS

    def _gradient_bytes(self, setting: Setting) -> float:
        trainable, in_fp32 = self.shape.trainable, self.sums_in_fp32(setting)
        if setting.stage < 2:  # The sum stands beside the latest packs' gradient.
            return (self._value + 4 if in_fp32 else self._value) * trainable
        if self._offloads and not (in_fp32 and setting.stage == 2):  # Stage 2 keeps an fp32 sum on the device.
            return 0
        return (4 if in_fp32 else self._value) * trainable / self.hardware.ranks

    def _activation_bytes(self, setting: Setting) -> float:
        shape, value, on_gpu = self.shape, self._value, self.hardware.is_gpu
        tokens = max(self.longest_unit, min(setting.pack_tokens, self.step_tokens // setting.lanes))
        scores = 0 if on_gpu else shape.heads * min(KEPT_PAIRS, tokens * (self.longest_unit // 3 + 64))
        if self.keeps_all_scores:  # in fp32, and in their own type
            scores = shape.heads * tokens * self.longest_unit * (value + 4) // value
        block = tokens * (shape.attention_values + shape.feed_forward_values) + scores
        recomputed_block = {
            "full": tokens * shape.hidden,
            "full_attn": tokens * (shape.feed_forward_values + 2 * shape.hidden),
            "core_attn": block - scores,
        }[self.options.engine.recompute_granularity]
        # One more block's worth is in flight, in either direction.
        whole = shape.backward_blocks - setting.recomputed + 1 + (setting.recomputed > 0)
        kept = whole * block + setting.recomputed * recomputed_block
        logits = tokens * shape.vocabulary
        if self.keeps_logits:
            return value * kept + (2 * value + 8) * logits
        head = (value + 8) * min(logits, GPU_LOGITS) if on_gpu else value * min(logits, CPU_LOGITS)
        return value * kept + head + shape.trains_head * 2 * value * shape.hidden * shape.vocabulary

    def host_bytes(self, stage: int) -> float:
        """For all the ranks of a host with GPUs, while a save is taken."""
        shape, share = self.shape, self.hardware.neighbours / self.hardware.ranks
        offloaded = (
            (MASTER_BYTES + 4) * shape.trainable + (stage == 3) * self._value * shape.parameters
        ) * self._offloads
        return (
            self.hardware.neighbours * 3 * PROCESS_BYTES
            + share * (offloaded or MASTER_BYTES * shape.trainable)
            + self.model_bytes
        )

    @property
    def model_bytes(self) -> int:
        return self.shape.saved * (4 if self.options.output.save_dtype == "fp32" else 2)

    @property
    def resume_bytes(self) -> int:
        return MASTER_BYTES * self.shape.trainable

    @property
    def _enough_tokens(self) -> int:
        on_cpu = CPU_PACK_TOKENS * (2 if self.shape.block_products < SMALL_BLOCK else 1)
        return self.options.engine.pack_tokens or (GPU_PACK_TOKENS if self.hardware.is_gpu else on_cpu)

    def packer(self, objective: Objective, setting: Setting) -> Packer:
        return Packer(
            objective.route.layout,
            objective.reading,
            setting.pack_tokens,
            self.shape.costs,
            self.hardware.ranks,
            setting.stage >= 2,
            self._enough_tokens,
        )

    def fits(self, setting: Setting) -> bool:
        return self.device_bytes(setting) <= USABLE_SHARE * self.hardware.memory

    def stages(self) -> list[int]:
        """The fastest first: stage 1 reduces gradients once a step, later ones once a pack."""
        engine, hardware = self.options.engine, self.hardware
        # A lone CPU has nothing to shard, and ZeRO's copies take a tenth of its step.
        is_lone_cpu = hardware.ranks == 1 and not (hardware.is_gpu or engine.offload or engine.precision == "fp16")
        return [0] * is_lone_cpu + ([1, 2] if self.options.tuning.load_in_4bit else [1, 2, 3])

    def at(self, stage: int, recompute: bool | None) -> Setting:
        """Recomputes as little as lets a useful pack fit, then takes the largest pack that does."""
        on_gpu, most = self.hardware.is_gpu, self.shape.backward_blocks
        asked = self.options.engine.pack_tokens
        least = asked or max(self.longest_unit, GPU_LEAST_TOKENS if on_gpu else CPU_LEAST_TOKENS)
        counts = range(most + 1) if recompute is None else [most * recompute]
        recomputed = next((count for count in counts if self.fits(Setting(stage, count, least))), counts[-1])
        # Rows share a long prefix only if there is room beside the longest.
        roomy = max(self._enough_tokens, CPU_SHARING_TOKENS * self.shares_much, self.longest_unit * 5 // 4)
        setting = Setting(stage, recomputed, least)
        # Lanes need whole weights, no loss scale, and no recomputation, which rewinds torch's one random stream.
        is_free = not (on_gpu or stage > 1 or recomputed or self.options.engine.precision == "fp16")
        wide = Setting(stage, 0, asked or max(self.longest_unit, CPU_LEAST_LANE_TOKENS), CPU_LANES)
        if is_free and self.hardware.threads % CPU_LANES == 0 and self.fits(wide):
            setting = wide
        tokens = asked or roomy
        while not asked and tokens > self.longest_unit and not self.fits(replace(setting, pack_tokens=tokens)):
            tokens = max(self.longest_unit, tokens * 7 // 8)
        return replace(setting, pack_tokens=tokens)

    def choose(self) -> Setting:
        """The fastest that fits, or else the smallest."""
        engine = self.options.engine
        stages = self.stages() if engine.zero_stage is None else [engine.zero_stage]
        settings = [self.at(stage, engine.gradient_checkpointing) for stage in stages]
        return next(filter(self.fits, settings), min(settings, key=self.device_bytes))
