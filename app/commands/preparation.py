"""What the commands share: from a model's description and data options to an encoder."""

from dataclasses import replace

from zerotune.config import derived
from zerotune.config.options import DataOptions
from zerotune.data.examples import Encoder
from zerotune.data.templates import Template, template_for
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length


def prompt_settings(source: ModelSource, mode: str, system_prompt: str | None) -> tuple[Template | None, str | None]:
    """An output of ours goes on with the mode and system prompt that it was trained with."""
    mode = source.notes.get("mode", mode) if mode == "auto" else mode
    template = None if source.tokenizer is None else template_for(mode, source.tokenizer)
    return template, source.notes.get("system_prompt") if system_prompt is None else system_prompt


def settle_data(source: ModelSource, options: DataOptions) -> tuple[DataOptions, Encoder]:
    template, system_prompt = prompt_settings(source, options.mode, options.system_prompt)
    max_len = derived.max_len(options.max_len, context_length(source.config))
    mode = template.mode if template else options.mode
    encoder = Encoder(template, source.vocab_size, max_len, options.max_src_len)
    return replace(options, mode=mode, max_len=max_len, system_prompt=system_prompt), encoder
