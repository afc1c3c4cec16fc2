"""Loads a model's weights: whole, or straight into ZeRO-3 shards."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from zerotune.errors import UserError
from zerotune.models.source import ModelSource, reading

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MADV_PAGEOUT = 21


def load_base(source: ModelSource, precision: str, zero3_config: dict[str, Any] | None = None) -> Any:
    with reading(source.base), ExitStack() as stack:
        if zero3_config:
            sharding = HfDeepSpeedConfig(zero3_config)  # transformers shards for as long as this lives.
            stack.callback(lambda _: unset_hf_deepspeed_config(), sharding)
            if sys.platform == "linux":
                stack.enter_context(_ForgetCopiedPages())
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                source.base,
                config=source.config,
                dtype=DTYPES[precision],
                trust_remote_code=source.trust_remote_code,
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
            raise UserError(
                f"The checkpoint {source.base} {problem} {len(names)} of the weights that its config describes, "
                f"such as {min(names)}. They would be random. Check that its files are whole and belong together."
            )
    return model


def gathered(parameters: Iterable[nn.Parameter], writing: bool = False) -> AbstractContextManager[Any]:
    """Makes parameters whole for a while, if ZeRO-3 has sharded them. All ranks must call this together."""
    sharded = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not sharded:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(sharded, modifier_rank=0 if writing else None)


class _ForgetCopiedPages(TorchFunctionMode):
    """Rank 0 maps the checkpoint into memory, and would have all of it resident by the end of loading."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = args[1:2] if func is Tensor.copy_ else args[0] if func in (torch.stack, torch.cat) else ()
        for source in sources:
            # Memory that torch does not own cannot be resized.
            if isinstance(source, Tensor) and source.is_cpu and not source.untyped_storage().resizable():
                offset = source.data_ptr() % mmap.PAGESIZE
                start, length = ctypes.c_void_p(source.data_ptr() - offset), ctypes.c_size_t(source.nbytes + offset)
                ctypes.CDLL(None).madvise(start, length, MADV_PAGEOUT)
        return result
