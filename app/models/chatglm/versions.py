"""Which ChatGLM a checkpoint is: all four say `model_type: chatglm`."""

import json
from pathlib import Path
from typing import Any, Literal, get_args

from zerotune.errors import UserError
from zerotune.models.files import read_file, read_json

Version = Literal["glm", "glm2", "glm3", "glm4"]

# We write this key into config.json and tokenizer_config.json, because saving drops the other evidence.
VERSION_KEY = "chatglm_version"

_GLM4_RANKS = 151_329
_CHATGLM2_32K_ROPE_RATIO = 16


def version(source: str | Path) -> Version | None:
    """The version of a folder or hub model, or None if it is no ChatGLM. Our adapters and exports have one too."""
    config = read_json(source, "config.json")
    if config.get("model_type") == "chatglm":
        return version_of_config(config, source)
    return _recorded(read_json(source, "tokenizer_config.json"), source)


def version_of_config(config: dict[str, Any], source: str | Path) -> Version:
    """The version behind a ChatGLM config.json, from the strongest evidence that it and its neighbours hold."""
    if recorded := _recorded(config, source):
        return recorded
    if config.keys() & {"inner_hidden_size", "position_encoding_2d"}:
        return "glm"
    tokenizer_config = read_json(source, "tokenizer_config.json")
    if recorded := _recorded(tokenizer_config, source):
        return recorded
    settings = json.dumps([config, tokenizer_config]).lower()
    if "chatglm4tokenizer" in settings or config.get("padded_vocab_size", 0) > _GLM4_RANKS:
        return "glm4"
    if "<|user|>" in settings:
        return "glm3"
    # Early ChatGLM3 releases name their role tokens only in their code, which is searched here and never run.
    if code := read_file(source, "tokenization_chatglm.py"):
        return "glm3" if b"<|user|>" in code else "glm2"
    if "chatglm3" in settings or config.get("rope_ratio", 1) not in (1, _CHATGLM2_32K_ROPE_RATIO):
        return "glm3"
    return "glm2"


def _recorded(settings: dict[str, Any], source: str | Path) -> Version | None:
    recorded = settings.get(VERSION_KEY)
    if recorded not in (None, *get_args(Version)):
        raise UserError(f"{source}: {VERSION_KEY} is {recorded!r}. Set it to one of {', '.join(get_args(Version))}.")
    return recorded
