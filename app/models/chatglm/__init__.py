"""ChatGLM-6B, ChatGLM2, ChatGLM3 and GLM-4, read from their published files without running their code.

Importing this package teaches transformers' Auto classes `model_type: chatglm`.
"""

from transformers import AutoConfig, AutoModelForCausalLM

from zerotune.models.chatglm.chat_templates import with_chat_template
from zerotune.models.chatglm.config import ChatGLM1Config, ChatGLM2Config, ChatGLMConfig
from zerotune.models.chatglm.model_v1 import ChatGLM1ForCausalLM
from zerotune.models.chatglm.model_v2 import ChatGLM2ForCausalLM
from zerotune.models.chatglm.native import to_native
from zerotune.models.chatglm.tokenizer import ChatGLMTokenizer, load_tokenizer, stop_token_ids
from zerotune.models.chatglm.versions import Version, version

__all__ = [
    "ChatGLM1Config",
    "ChatGLM1ForCausalLM",
    "ChatGLM2Config",
    "ChatGLM2ForCausalLM",
    "ChatGLMConfig",
    "ChatGLMTokenizer",
    "Version",
    "load_tokenizer",
    "stop_token_ids",
    "to_native",
    "version",
    "with_chat_template",
]

AutoConfig.register(ChatGLMConfig.model_type, ChatGLMConfig)
AutoModelForCausalLM.register(ChatGLM1Config, ChatGLM1ForCausalLM)
AutoModelForCausalLM.register(ChatGLM2Config, ChatGLM2ForCausalLM)
