"""How a row's text becomes tokens. Training and generation share this one rendering."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2

from zerotune.config.data_options import Mode
from zerotune.data.rows import PromptRow
from zerotune.errors import UserError


class Turn(NamedTuple):
    """Unlabelled tokens, then labelled ones. A turn continues the one before unless it `restarts`."""

    prompt: list[int]
    answer: list[int]
    restarts: bool = False


class Template(ABC):
    mode: Mode
    cue_length: int  # How many closing tokens a cut prompt keeps.
    stop_ids: list[int]

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    @abstractmethod
    def turns(self, row: PromptRow) -> list[Turn]: ...

    def prompt_ids(self, row: PromptRow) -> list[int]:
        """What the model is given when it is to write the row's last answer."""
        ids: list[int] = []
        for turn in self.turns(row):
            prompt = ([] if turn.restarts else ids) + turn.prompt
            ids = prompt + turn.answer
        return prompt


class RawTemplate(Template):
    mode = "raw"
    cue_length = 4

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token to close an answer with. Set eos_token in its config.")
        self.stop_ids = [tokenizer.eos_token_id]
        wrapped = tokenizer("a", return_special_tokens_mask=True)
        self.leading = wrapped["input_ids"][: wrapped["special_tokens_mask"].index(0)]

    def turns(self, row: PromptRow) -> list[Turn]:
        rounds = [*row.history, (row.prompt + row.input, row.answer or "")]
        if row.system:
            rounds[0] = (f"{row.system}\n{rounds[0][0]}", rounds[0][1])
        turns = [Turn(self.encode(prompt), self.encode(answer) + self.stop_ids) for prompt, answer in rounds]
        return [Turn(self.leading + turns[0].prompt, turns[0].answer), *turns[1:]]


class ChatTemplate(Template):
    """The tokenizer's own template. Labels come from comparing renderings, so it needs no markers."""

    mode = "chat"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if not tokenizer.chat_template:
            raise UserError("--mode chat needs a chat template, and this tokenizer has none. Use --mode raw.")
        question, answer = _message("user", "QUESTION"), _message("assistant", "ANSWER")
        self.cue = self._render([question], generation=True).rpartition("QUESTION")[2]
        self.cue_length = len(self.encode(self.cue))
        closing = self._render([question, answer], generation=False).rpartition("ANSWER")[2]
        specials = {token.content for token in tokenizer.added_tokens_decoder.values()} | {tokenizer.eos_token}
        found = [
            (closing.find(name), -len(name), name) for name in specials if name and name.strip() and name in closing
        ]
        if found:
            start, _, self.stop = min(found)
            self.closing, self.after_stop = closing[:start] + self.stop, closing[start + len(self.stop) :]
        elif tokenizer.eos_token:
            self.stop = self.closing = tokenizer.eos_token
            self.after_stop = closing
        else:
            raise UserError("Neither the chat template nor the tokenizer has a token that ends an answer.")
        self.stop_ids = _distinct([tokenizer.convert_tokens_to_ids(self.stop), tokenizer.eos_token_id])

    def _render(self, messages: list[dict[str, str]], generation: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation)
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template refuses this: {error}") from None

    def turns(self, row: PromptRow) -> list[Turn]:
        messages = [_message("system", row.system)] if row.system else []
        turns: list[Turn] = []
        so_far = ""
        for question, answer in [*row.history, ("\n".join(filter(None, (row.prompt, row.input))), row.answer or "")]:
            messages.append(_message("user", question))
            prompt = self._render(messages, generation=True)
            messages.append(_message("assistant", answer))
            reply = self._reply(prompt, self._render(messages, generation=False), answer)
            # Some templates rewrite earlier turns, such as by dropping their reasoning.
            continues = bool(turns) and prompt.startswith(so_far)
            prompt_ids = self._encode_after(self.stop, prompt[len(so_far) :]) if continues else self.encode(prompt)
            turns.append(Turn(prompt_ids, self._encode_after(self.cue, reply), restarts=not continues))
            so_far = prompt + reply
        return turns

    def _reply(self, prompt: str, whole: str, answer: str) -> str:
        """What the model writes after `prompt`, through its stop token."""
        if whole.startswith(prompt) and whole.endswith(self.closing + self.after_stop):
            return whole[len(prompt) : len(whole) - len(self.after_stop)]
        return answer + self.closing

    def _encode_after(self, context: str, text: str) -> list[int]:
        """Encodes `text` as a continuation, so that it gets no leading space, unless a token would span the seam."""
        before, joined = self._encode_context(context), self.encode(context + text)
        return joined[len(before) :] if joined[: len(before)] == before else self.encode(text)

    @functools.cached_property
    def _encode_context(self) -> Any:
        return functools.cache(self.encode)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _distinct(ids: Iterable[int | None]) -> list[int]:
    return [token for token in dict.fromkeys(ids) if token is not None]


def template_for(mode: str, tokenizer: Any) -> Template:
    is_chat = mode == "chat" or (mode == "auto" and tokenizer.chat_template)
    return ChatTemplate(tokenizer) if is_chat else RawTemplate(tokenizer)
