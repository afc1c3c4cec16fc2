"""Finds what `--model_name_or_path` names, and reads everything about it but the weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from zerotune.config.options import ModelOptions
from zerotune.errors import UserError
from zerotune.models import chatglm

# Beside saved weights: how prompts were rendered in training.
NOTES_FILE = "zerotune.json"
NOTES_FORMAT = 1
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the libraries' complaints about a model's files into one line."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. If you trust that code, pass --trust_remote_code."
        raise UserError(f"Cannot load --model_name_or_path {name}: {cause}") from None


@dataclass(frozen=True)
class ModelSource:
    base: str
    adapter: str | None
    trust_remote_code: bool
    config: Any
    tokenizer: Any | None
    notes: dict[str, Any]

    @classmethod
    def find(cls, options: ModelOptions) -> "ModelSource":
        name, trust = _locate(options.model_name_or_path), options.trust_remote_code
        with reading(name):
            adapter_config = _read_json(name, "adapter_config.json")
            notes = _read_json(name, NOTES_FILE) if Path(name).is_dir() else {}
            base = _locate(adapter_config["base_model_name_or_path"] or "") if adapter_config else name
            if adapter_config and adapter_config["peft_type"] != "LORA":
                raise UserError(f"{name} is a {adapter_config['peft_type']} adapter, and only LoRA adapters load.")
            if notes.get("format", NOTES_FORMAT) > NOTES_FORMAT:
                raise UserError(f"{name} was written by a newer zerotune. Upgrade to read it.")
            config = AutoConfig.from_pretrained(base, trust_remote_code=trust)
            tokenizer = _tokenizer(name, config, trust) or _tokenizer(base, config, trust)
        if getattr(config, "quantization_config", None):
            raise UserError(f"{base} is quantised. Name the model's 16-bit or 32-bit weights instead.")
        return cls(base, name if adapter_config else None, trust, config, tokenizer, notes)

    @property
    def kind(self) -> Literal["causal", "seq2seq", "masked"]:
        if self.config.is_encoder_decoder:
            return "seq2seq"
        has_masked_head = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return "masked" if has_masked_head and not getattr(self.config, "is_decoder", False) else "causal"

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def skeleton(self) -> Any:
        """The model with shapes but no weights."""
        with reading(self.base), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=self.trust_remote_code)


def _tokenizer(name: str, config: Any, trust: bool) -> Any | None:
    if isinstance(config, chatglm.ChatGLMConfig):
        return chatglm.load_tokenizer(name)
    if any(_file(name, file) for file in TOKENIZER_FILES):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    return None


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        if any((path / file).exists() for file in ("config.json", "adapter_config.json")):
            return str(path.resolve())
        if (path / "final").is_dir():  # A run's output_dir stands for its result.
            return _locate(str(path / "final"))
        raise UserError(f"The folder {name} holds no model: it has neither config.json nor adapter_config.json.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise UserError(f"The model {name} is not a folder. Give a model's folder, or its name on the hub.")
    return name


def _file(name: str, file: str) -> str | None:
    return cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _read_json(name: str, file: str) -> dict[str, Any]:
    path = _file(name, file)
    return json.loads(Path(path).read_bytes()) if path else {}
