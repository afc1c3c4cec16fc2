"""Finds what `--model_name_or_path` names, and reads everything about it but the weights."""

import copy
import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from tokenizers import AddedToken
from transformers import AutoConfig, AutoTokenizer

from zerotune import run_folder
from zerotune.config.data_options import DataOptions
from zerotune.config.options import ModelOptions, RunOptions
from zerotune.errors import UserError
from zerotune.models import chatglm
from zerotune.models.files import find_file, interpreting, read_json
from zerotune.models.integrity import refuse_changed_files, weights_checksum, weights_fingerprint
from zerotune.models.scratch import new_config, wordpiece_tokenizer
from zerotune.models.vocabulary import CHATML, RowStarts, add_tokens, markers_of, read_template, stored_row_starts

# Beside saved weights: how they were trained, as far as using them needs to know.
NOTES_FILE = "zerotune.json"
NOTES_FORMAT = 2
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
ADAPTER_METHODS = {"LORA": "lora", "PREFIX_TUNING": "ptuning"}


@dataclass(frozen=True)
class ModelSource:
    base: str
    config: Any
    tokenizer: Any | None
    trust_remote_code: bool
    adapter: str | None = None
    adapter_method: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    is_new: bool = False
    wants_pair_head: bool = False
    # Tokens that the base's weights may have no trained row for. `config` has room for them.
    row_starts: RowStarts = field(default_factory=dict)
    base_vocab_size: int | None = None  # where that is less than `config` says
    given_token_ids: tuple[int, ...] = ()  # of --add_tokens and --chat_template; their rows train under any method

    @classmethod
    def find(cls, options: ModelOptions) -> "ModelSource":
        name, trust = _locate(options.model_name_or_path), options.trust_remote_code
        refuse_changed_files(name, weights=False)
        with interpreting(name):
            adapter = read_json(name, "adapter_config.json")
            notes = read_json(name, NOTES_FILE)
            if notes.get("format", NOTES_FORMAT) > NOTES_FORMAT:
                raise UserError(f"{name} was written by a newer zerotune. Upgrade to read it.")
            if adapter and adapter["peft_type"] not in ADAPTER_METHODS:
                raise UserError(f"{name} is a {adapter['peft_type']} adapter. Only LoRA and prefix tuning load.")
            if options.base_model and not adapter:
                raise UserError(f"--base_model is for an adapter, and {name} is a whole model. Leave it out.")
            base = _locate_base(name, options.base_model or adapter["base_model_name_or_path"]) if adapter else name
            if adapter:
                refuse_changed_files(base, weights=False)
            config = AutoConfig.from_pretrained(base, trust_remote_code=trust)
            tokenizer = _tokenizer(name, config, trust) or _tokenizer(base, config, trust)
        if getattr(config, "quantization_config", None):
            raise UserError(f"{base} is quantised. Name the model's 16-bit or 32-bit weights instead.")
        method = ADAPTER_METHODS[adapter["peft_type"]] if adapter else None
        source = cls(base, config, tokenizer, trust, name if adapter else None, method, notes)
        return source.with_room_for(stored_row_starts(notes))

    @classmethod
    def for_run(cls, options: RunOptions) -> "ModelSource":
        source = cls._new(options) if options.scratch.from_scratch else cls.find(options.model)
        if options.data.chat_template or options.data.add_tokens:
            source = source._extended(options.data, options.tuning.train_type)
        return replace(source, wants_pair_head=not options.objectives.disable_nsp)

    def _extended(self, options: DataOptions, train_type: str) -> "ModelSource":
        """Gives the tokenizer the options' template and tokens."""
        if self.tokenizer is None or isinstance(self.config, chatglm.ChatGLMConfig):
            raise UserError(
                f"--chat_template and --add_tokens need a tokenizer that can grow, and {self.base} has none."
            )
        markers = []
        if name := options.chat_template:
            if self.kind != "causal" or options.mode not in ("auto", "chat"):
                raise UserError("--chat_template is for a causal model, in --mode chat. Leave one of them out.")
            own = self.tokenizer.chat_template
            self.tokenizer.chat_template, owner = _find_template(name, self.trust_remote_code)
            markers = markers_of(self.tokenizer, owner) if self.tokenizer.chat_template != own else []
        tokens = [*markers, *(AddedToken(text, normalized=False) for text in options.add_tokens if text)]
        starts = add_tokens(self.tokenizer, tokens)
        new = [start for start in starts.values() if start.is_new]
        if new and (train_type == "ptuning" or (self.adapter and train_type == "lora")):
            remedy = "Use --train_type lora" if train_type == "ptuning" else "Run zerotune export on the adapter first"
            raise UserError(f"This run could not train the rows of {len(new)} new tokens. {remedy}.")
        # An adapter has learnt to suit the rows that it was trained with.
        kept = {token: start for token, start in starts.items() if start.is_new or not self.adapter}
        return replace(self, given_token_ids=tuple(starts)).with_room_for(kept)

    def with_room_for(self, tokens: RowStarts) -> "ModelSource":
        """Many models have spare rows already."""
        grown = replace(self, row_starts=self.row_starts | tokens)
        if all(token < self.vocab_size for token in tokens):
            return grown
        config = with_vocab_size(self.config, max(tokens) + 1)
        return replace(grown, config=config, base_vocab_size=self.base_vocab_size or self.vocab_size)

    @classmethod
    def _new(cls, options: RunOptions) -> "ModelSource":
        name, trust, scratch = options.model.model_name_or_path, options.model.trust_remote_code, options.scratch
        path = Path(name).expanduser().resolve()
        name = str(path) if path.is_file() else _locate(name)
        with interpreting(name):
            stated = json.loads(path.read_bytes()) if path.is_file() else read_json(name, "config.json")
            if scratch.vocab_file:
                tokenizer = wordpiece_tokenizer(scratch.vocab_file)
            else:
                holder = scratch.tokenizer_name or (str(path.parent) if path.is_file() else name)
                tokenizer = _tokenizer(str(Path(holder).expanduser()), None, trust)
                if scratch.tokenizer_name and tokenizer is None:
                    raise UserError(f"--tokenizer_name {holder} holds no tokenizer. Give a model's folder or hub name.")
            return cls(name, new_config(name, stated, tokenizer, options.data.max_len), tokenizer, trust, is_new=True)

    @property
    def name(self) -> str:
        return self.adapter or self.base

    @property
    def recorded_base(self) -> str | None:
        """Where the adapter's base was when it was trained."""
        return read_json(self.name, "adapter_config.json").get("base_model_name_or_path")

    def __str__(self) -> str:
        """Which weights these are."""
        if self.is_new:
            return f"{self.base}, from scratch"
        is_best = (Path(self.name).parent / run_folder.BEST).resolve() == Path(self.name)
        named = f"{self.name} (its run's best save)" if is_best else self.name
        return f"{named}, an adapter on {self.base}" if self.adapter else named

    @property
    def kind(self) -> Literal["causal", "seq2seq", "masked"]:
        if self.config.is_encoder_decoder:
            return "seq2seq"
        has_masked_head = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return "masked" if has_masked_head and not getattr(self.config, "is_decoder", False) else "causal"

    @property
    def has_pair_head(self) -> bool:
        is_bert = type(self.config) in transformers.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING
        return self.wants_pair_head and is_bert and self.kind == "masked"

    @property
    def auto_class(self) -> Any:
        head = {"causal": "CausalLM", "seq2seq": "Seq2SeqLM", "masked": "MaskedLM"}[self.kind]
        return getattr(transformers, f"AutoModelFor{'PreTraining' if self.has_pair_head else head}")

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config(encoder=self.config.is_encoder_decoder or None).vocab_size

    @functools.cached_property
    def base_fingerprint(self) -> str:
        if self.is_new:
            return json.dumps(self.config.to_diff_dict() | {"transformers_version": None}, sort_keys=True)
        return weights_fingerprint(self.base)

    @functools.cached_property
    def checksums(self) -> list[str]:
        """Of the base's weights, and of the adapter's if there is one. All ranks ask for this together."""
        return [] if self.is_new else [weights_checksum(name) for name in (self.base, self.adapter) if name]

    def refuse_wrong_weights(self) -> None:
        """All ranks call this."""
        for name in filter(None, (self.base, self.adapter)):
            refuse_changed_files(name, weights=True)
        if not self.adapter:
            return
        if "base_checksum" in self.notes:
            is_right = self.notes["base_checksum"] == self.checksums[0]
        else:
            is_right = self.notes.get("base_fingerprint", self.base_fingerprint) == self.base_fingerprint
        if not is_right:
            raise UserError(
                f"{self.base} is not the base that the adapter {self.adapter} was trained on: its weights differ. "
                "Name the right one with --base_model."
            )

    def skeleton(self) -> Any:
        """The model with shapes but no weights."""
        with interpreting(self.base), torch.device("meta"):
            return self.auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code)


def with_vocab_size(config: Any, size: int) -> Any:
    config = copy.deepcopy(config)
    (config if config.is_encoder_decoder else config.get_text_config()).vocab_size = size
    return config


def _find_template(name: str, trust: bool) -> tuple[Any, Any | None]:
    """The template, and the tokenizer that it belongs to if it is a model's."""
    path = Path(name).expanduser()
    if path.is_file():
        return read_template(path), None
    if name.lower() == "chatml":
        return CHATML, None
    if not path.is_dir() and ("/" not in name or path.suffix in (".jinja", ".j2", ".txt")):
        raise UserError(f"--chat_template {name} is neither a file, nor a model's folder or hub name, nor chatml.")
    holder = str(path) if (path / "tokenizer_config.json").exists() else _locate(name)
    with interpreting(holder):
        owner = _tokenizer(holder, None, trust)
    if owner is None or not owner.chat_template:
        raise UserError(f"--chat_template {name} has no chat template to take. Name a chat model, or chatml.")
    return owner.chat_template, owner


def _tokenizer(name: str, config: Any, trust: bool) -> Any | None:
    if isinstance(config, chatglm.ChatGLMConfig):
        return chatglm.load_tokenizer(name)
    if any(find_file(name, file) for file in TOKENIZER_FILES):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    return None


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        if any((path / file).exists() for file in ("config.json", "adapter_config.json")):
            return str(path.resolve())
        if run_folder.is_run(path):
            return _locate(str(run_folder.result_of(path.resolve())))
        raise UserError(f"The folder {name} holds no model: it has neither config.json nor adapter_config.json.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise UserError(f"The model {name} is not a folder. Give a model's folder, or its name on the hub.")
    return name


def _locate_base(adapter: str, name: str | None) -> str:
    try:
        return _locate(name or "/")
    except UserError:
        if name and run_folder.is_run(Path(name)):
            raise
        raise UserError(f"The base of the adapter {adapter} is not at {name}. Name it with --base_model.") from None
