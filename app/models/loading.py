"""Loads a model's weights: whole, or straight into ZeRO-3 shards."""

import copy
import importlib.util
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from zerotune.errors import UserError
from zerotune.models import chatglm
from zerotune.models.allocator import frugal_loading
from zerotune.models.files import reading, stored_weights
from zerotune.models.source import ModelSource

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_base(
    source: ModelSource,
    precision: str,
    device: torch.device,
    in_4bit: bool = False,
    zero3_config: dict[str, Any] | None = None,
) -> Any:
    """A new model draws on torch's seed."""
    source.refuse_wrong_base()
    if isinstance(source.config, chatglm.ChatGLMConfig) and not source.is_new:
        _refuse_unknown_weights(source)
    settings = {
        "config": copy.deepcopy(source.config),
        "dtype": DTYPES[precision],
        "trust_remote_code": source.trust_remote_code,
    }
    if in_4bit:
        settings["quantization_config"] = _four_bits(DTYPES[precision])
    if not (zero3_config or source.is_new):  # Straight to the device, or each rank holds a copy on the host.
        settings["device_map"] = {"": device}
    with reading(source.base), ExitStack() as stack:
        if zero3_config:
            sharding = HfDeepSpeedConfig(zero3_config)  # transformers shards for as long as this lives.
            stack.callback(lambda _: unset_hf_deepspeed_config(), sharding)
            stack.enter_context(frugal_loading())
        if source.is_new:
            return source.auto_class.from_config(**settings)
        try:
            model, report = source.auto_class.from_pretrained(
                source.base,
                **settings,
                ignore_mismatched_sizes=True,  # so that they are reported by name
                output_loading_info=True,
            )
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise UserError(
                f"The weights of {source.base} do not fit its config: {' '.join(str(error).split())}"
            ) from None
    problems = {"lacks": report["missing_keys"], "has another shape for": [key[0] for key in report["mismatched_keys"]]}
    for problem, names in problems.items():
        if names:
            remedy = "Check that its files are whole and belong together."
            if all("pooler" in name or "seq_relationship" in name for name in names):
                remedy = "They serve next-sentence prediction: pass --disable_nsp."
            raise UserError(
                f"The checkpoint {source.base} {problem} {len(names)} of the weights that its config describes, "
                f"such as {min(names)}. They would be random. {remedy}"
            )
    # On some CPUs bitsandbytes would repack its weights at the first evaluation, into a form with wrong gradients.
    for module in model.modules() if in_4bit else ():
        module.support_avx512bf16_for_cpu = False
    return model


def _refuse_unknown_weights(source: ModelSource) -> None:
    """Other models' checkpoints often hold parts that a task leaves out. In ChatGLM's, all take part."""
    expected = source.skeleton().state_dict()
    for name, _ in stored_weights(source.base):
        if name not in expected and not name.endswith("inv_freq"):
            raise UserError(
                f"The checkpoint {source.base} holds the weight {name}, which its config does not describe. "
                "Check that its files belong together."
            )


def _four_bits(dtype: torch.dtype) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError('4-bit weights need bitsandbytes. In the checkout, run: pip install ".[4bit]"')
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def gathered(parameters: Iterable[Tensor], writing: bool = False) -> AbstractContextManager[Any]:
    """Makes parameters whole for a while, if ZeRO-3 has sharded them. All ranks must call this together."""
    sharded = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not sharded:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(sharded, modifier_rank=0 if writing else None)
