"""The four tokenizers, built from the published vocabulary files."""

import json
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from zerotune.errors import UserError
from zerotune.models.chatglm.versions import VERSION_KEY, Version, version
from zerotune.models.chatglm.vocabulary_sentencepiece import from_sentencepiece
from zerotune.models.chatglm.vocabulary_tiktoken import from_tiktoken
from zerotune.models.chatglm.vocabulary_v1 import CONTROL_TOKENS, from_ice_text
from zerotune.models.files import read_file, read_json

# Versions 2 and 3 call the last two "sop" and "eop". Those can be ordinary pieces too, and a name has only one id.
_MARKS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_MEDIA = ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
# Those that the vocabulary file lacks take the ids after it, in this order.
_SPECIAL_TOKENS = {
    "glm": ["<unk>", "<s>", "</s>", "<pad>", *CONTROL_TOKENS],
    "glm2": ["<unk>", "<s>", "</s>", *_MARKS],
    "glm3": ["<unk>", "<s>", "</s>", *_MARKS, *_ROLES],
    "glm4": ["<|endoftext|>", *_MARKS, *_ROLES, *_MEDIA],
}
_NAMED_TOKENS = {
    "glm": {"bos_token": "<sop>", "eos_token": "<eop>", "pad_token": "<pad>", "unk_token": "<unk>"},
    "glm2": {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"},
    "glm3": {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"},
    "glm4": {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
}


class ChatGLMTokenizer(PreTrainedTokenizerFast):
    """Saves files that plain transformers reads, and the published vocabulary file beside them."""

    published_vocabulary: bytes | None = None

    @property
    def chatglm_version(self) -> Version:
        return self.init_kwargs[VERSION_KEY]

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> tuple[str, ...]:
        settings_file, *other_files = super().save_pretrained(save_directory, **kwargs)
        settings = json.loads(Path(settings_file).read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        Path(settings_file).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        if self.published_vocabulary is not None:
            vocabulary_file = Path(save_directory, _vocabulary_name(self.chatglm_version))
            vocabulary_file.write_bytes(self.published_vocabulary)
            other_files.append(str(vocabulary_file))
        return (settings_file, *other_files)


def load_tokenizer(source: str | Path) -> ChatGLMTokenizer | None:
    """The tokenizer of a folder or hub model, or None if it holds no ChatGLM tokenizer.

    Text never encodes to a special token, even where it spells one's name.
    """
    found = version(source)
    if found is None:
        return None
    settings = read_json(source, "tokenizer_config.json")
    vocabulary = read_file(source, _vocabulary_name(found))
    if settings.get(VERSION_KEY) == found and (saved := read_file(source, "tokenizer.json")):
        backend = Tokenizer.from_buffer(saved)
    elif vocabulary is not None:
        backend = _from_published(source, found, vocabulary, settings)
    else:
        return None
    tokenizer = ChatGLMTokenizer(
        tokenizer_object=backend,
        split_special_tokens=True,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **_NAMED_TOKENS[found],
        **{VERSION_KEY: found},
    )
    tokenizer.name_or_path = str(source)
    tokenizer.published_vocabulary = vocabulary
    return tokenizer


def stop_token_ids(tokenizer: ChatGLMTokenizer) -> list[int]:
    """The tokens that end an answer: with roles, also those that open the next turn."""
    has_roles = "<|user|>" in _SPECIAL_TOKENS[tokenizer.chatglm_version]
    return tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *(["<|user|>", "<|observation|>"] * has_roles)])


def _vocabulary_name(version: Version) -> str:
    return "ice_text.model" if version == "glm" else "tokenizer.model"


def _from_published(source: str | Path, version: Version, vocabulary: bytes, settings: dict[str, Any]) -> Tokenizer:
    for key in ("do_lower_case", "remove_space"):
        if version == "glm" and settings.get(key):  # The code of later versions ignores both.
            raise UserError(f"{source}: tokenizer_config.json sets {key}, which is not supported. Set it to false.")
    try:
        if version == "glm":
            backend = from_ice_text(vocabulary, settings)
        elif version == "glm4":
            backend = from_tiktoken(vocabulary)
        else:
            backend = from_sentencepiece(ModelProto.FromString(vocabulary), spellings={})
    except (DecodeError, ValueError) as error:
        raise UserError(
            f"{source}: {_vocabulary_name(version)} is not a vocabulary of {version} ({error}). Download it again; "
            "a clone without Git LFS holds only a pointer to it."
        ) from error
    backend.add_special_tokens(_SPECIAL_TOKENS[version])
    _add_further_tokens(backend, source, settings)
    marks = ["[gMASK]", "<sop>"]
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", *marks] if version == "glm" else [*marks, "$A"],
        special_tokens=[(mark, backend.token_to_id(mark)) for mark in marks],
    )
    return backend


def _add_further_tokens(backend: Tokenizer, source: str | Path, settings: dict[str, Any]) -> None:
    """Tokens that an earlier fine-tuning added after the published ones."""
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    for index, token in sorted(added.items()):
        if index < backend.get_vocab_size():
            continue
        add = backend.add_special_tokens if token.get("special") else backend.add_tokens
        add([AddedToken(token["content"], normalized=False)])
        if backend.token_to_id(token["content"]) != index:
            raise UserError(
                f"{source}: tokenizer_config.json gives {token['content']!r} the id {index}, but the vocabulary puts "
                f"it at {backend.token_to_id(token['content'])}. Use the tokenizer files that came with the weights."
            )
