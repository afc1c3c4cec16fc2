"""Chat templates, for exported models that other programs prompt."""

import copy

from zerotune.models.chatglm.tokenizer import ChatGLMTokenizer

_ROUNDS = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('ChatGLM2 takes user and assistant messages in turn, and no others.') }}"
    "{% elif message.role == 'user' %}"
    "{{ '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\\n\\n问：' ~ message.content ~ '\\n\\n答：' }}"
    # An earlier answer is part of the prompt's text. The last is encoded apart, which gives it a leading space.
    "{% elif loop.last %}{{ (' ' ~ message.content if message.content else '') ~ '</s>' }}"
    "{% else %}{{ message.content ~ '\\n\\n' }}{% endif %}{% endfor %}"
)


def _turns(content_prefix: str) -> str:
    return (
        "[gMASK]<sop>{% for message in messages %}"
        "{{ '<|' ~ message.role ~ '|>' ~ (message.metadata or '') ~ '\\n' }}"
        "{% if message.content %}" + content_prefix + "{{ message.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


# ChatGLM3 encodes each content apart, which gives it a leading space.
_TEMPLATES = {"glm2": _ROUNDS, "glm3": _turns("{{ ' ' }}"), "glm4": _turns("")}


def with_chat_template(tokenizer: ChatGLMTokenizer) -> ChatGLMTokenizer:
    """A copy to save beside a native export of version 2, 3 or 4.

    A template is text, so this copy reads the names of special tokens as those tokens, in messages too.
    """
    exported = copy.deepcopy(tokenizer)
    exported.split_special_tokens = False
    exported.chat_template = _TEMPLATES[tokenizer.chatglm_version]
    return exported
