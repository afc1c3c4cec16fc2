"""The `raw` mode, for each kind of model: text as it is, with no roles."""

from collections.abc import Iterator
from typing import Any

from zerotune.data.rows import Conversation
from zerotune.data.templates.base import Template, Turn, distinct, special_tokens_around, without_ends
from zerotune.data.templates.rewriting import exchanges
from zerotune.errors import UserError


class RawTemplate(Template):
    mode = "raw"
    cue_length = 4
    counts_leading_tokens = True  # towards --max_src_len

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token to close an answer with. Set eos_token in its config.")
        self.stop_ids = [tokenizer.eos_token_id]

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        head, prompt = ([], self.wrapping[0]) if self.counts_leading_tokens else (self.wrapping[0], [])
        is_first = True
        for question, answer, is_learnt in exchanges(conversation):
            asked = self.encode(question)
            # Text that was rendered elsewhere has its special tokens already.
            prompt = prompt + (without_ends(asked, prompt, []) if is_first and prompt == self.wrapping[0] else asked)
            answer_ids = without_ends(self.encode(answer), [], self.stop_ids) + self.stop_ids
            if is_learnt:
                yield Turn(prompt, answer_ids, is_first, head)
                head, prompt, is_first = [], [], False
            else:
                prompt += answer_ids


def joined_exchanges(conversation: Conversation) -> Iterator[tuple[str, str]]:
    """Each answer that is learnt, with all that came before it as one text."""
    so_far = ""
    for question, answer, is_learnt in exchanges(conversation):
        if is_learnt:
            yield so_far + question, answer
        so_far += f"{question}\n{answer}\n"


class Seq2SeqTemplate(Template):
    """The prompt is the encoder's input, and the answer the decoder's target."""

    mode = "raw"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.stop_ids = distinct([tokenizer.eos_token_id])
        self.cue_length = len(self.wrapping[1])
        try:
            self.target_wrapping = special_tokens_around(tokenizer, "text_target")
        except KeyError:
            raise UserError("The tokenizer needs a target language. Set tgt_lang in tokenizer_config.json.") from None

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        (before, after), (opening, closing) = self.wrapping, self.target_wrapping
        for source, target in joined_exchanges(conversation):
            prompt = before + without_ends(self.encode(source), before, after) + after
            answer = opening + without_ends(self.encode_target(target), opening, closing or self.stop_ids)
            yield Turn(prompt, answer + (closing or self.stop_ids), restarts=True)


class MaskedTemplate(Template):
    mode = "raw"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.stop_ids = []

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        raise UserError("a masked model fills in text, and does not answer prompts. Use a causal or seq2seq model.")
