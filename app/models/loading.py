"""Loads a model's weights: whole, or straight into ZeRO-3 shards."""

import copy
import importlib.util
import re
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
from zerotune.models.integrity import DERIVED_BUFFERS
from zerotune.models.source import ModelSource, with_vocab_size
from zerotune.models.vocabulary import start_rows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_base(
    source: ModelSource,
    precision: str,
    device: torch.device,
    in_4bit: bool = False,
    zero3_config: dict[str, Any] | None = None,
) -> Any:
    """A new model draws on torch's seed."""
    skeleton = source.skeleton()  # A config that cannot be built is reported as such.
    if not source.is_new:
        source.refuse_wrong_weights()
        _refuse_surplus_weights(source, skeleton)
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
        if source.base_vocab_size:
            settings["config"] = with_vocab_size(source.config, source.base_vocab_size)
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
        if source.row_starts:
            _make_token_rows(model, source)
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


def _make_token_rows(model: Any, source: ModelSource) -> None:
    if source.base_vocab_size:
        model.resize_token_embeddings(source.vocab_size, mean_resizing=False)
    with gathered(
        [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()], writing=True
    ):
        start_rows(model, source.row_starts)


def _refuse_surplus_weights(source: ModelSource, skeleton: Any) -> None:
    """A checkpoint may hold parts that a task leaves out, but not layers or biases of the parts that it uses."""

    def unprefixed(name: str) -> str:
        return name.removeprefix(f"{skeleton.base_model_prefix}.")

    def numberless(name: str) -> str:
        return re.sub(r"\.\d+\.", ".N.", name)

    config = source.config.get_text_config()
    expected = set(map(unprefixed, skeleton.state_dict()))
    layer_kinds = set(map(numberless, expected))
    # What transformers knows a class to leave out, and the layers that only draft further tokens.
    ignored = list(skeleton._keys_to_ignore_on_load_unexpected or ())
    drafting = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    ignored += [rf"layers\.{config.num_hidden_layers + index}\." for index in drafting]
    for stored, _ in stored_weights(source.base):
        name = unprefixed(stored)
        if name in expected or name.endswith(DERIVED_BUFFERS) or any(re.search(part, stored) for part in ignored):
            continue
        is_lost = numberless(name) in layer_kinds or re.sub(r"\.bias$", ".weight", name) in expected
        if is_lost or isinstance(source.config, chatglm.ChatGLMConfig):  # All of ChatGLM's weights take part.
            raise UserError(
                f"The checkpoint {source.base} holds the weight {stored}, which its config does not describe. "
                "The model would run without it. Check that its files belong together."
            )


def _four_bits(dtype: torch.dtype) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError('4-bit weights need bitsandbytes. In the checkout, run: pip install ".[4bit]"')
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def gathered(parameters: Iterable[Tensor], writing: bool = False) -> AbstractContextManager[Any]:
    """Makes parameters whole for a while, if ZeRO-3 has sharded them. All ranks must call this together."""
    sharded = [parameter for parameter in dict.fromkeys(parameters) if hasattr(parameter, "ds_id")]
    if not sharded:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(sharded, modifier_rank=0 if writing else None)
