"""How a row's text becomes tokens. Training and generation share this one rendering."""

from typing import Any

from zerotune.data.templates.base import Template
from zerotune.data.templates.chat import ChatTemplate
from zerotune.data.templates.chatglm import CHATGLM_TEMPLATES, RawChatGLM1Template, RawChatGLMTemplate
from zerotune.data.templates.plain import MaskedTemplate, RawTemplate, Seq2SeqTemplate
from zerotune.errors import UserError

__all__ = ["Template", "template_for"]


def template_for(mode: str, tokenizer: Any, kind: str = "causal") -> Template:
    if kind != "causal":
        if mode not in ("auto", "raw"):
            raise UserError(f"--mode {mode} is for causal models, and this is a {kind} model. Leave it out.")
        return Seq2SeqTemplate(tokenizer) if kind == "seq2seq" else MaskedTemplate(tokenizer)
    version = tokenizer.init_kwargs.get("chatglm_version")
    if mode == "auto":
        mode = version or ("chat" if tokenizer.chat_template else "raw")
    if mode == "chat":
        return ChatTemplate(tokenizer)
    if mode == "raw" and version:
        return RawChatGLM1Template(tokenizer) if version == "glm" else RawChatGLMTemplate(tokenizer)
    if mode == "raw":
        return RawTemplate(tokenizer)
    if mode != version:
        found = f"that of {version}" if version else "none of ChatGLM's"
        raise UserError(f"--mode {mode} needs that ChatGLM version's tokenizer, and this is {found}. Use --mode auto.")
    return CHATGLM_TEMPLATES[mode](tokenizer)
