"""Ids and labels against transformers' own chat rendering, for templates in the styles of well-known models."""

import datetime
import itertools
import json
import random

import pytest
import tokenizers
from data_helpers import describe_model, examples, prepare, refused
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from transformers import PreTrainedTokenizerFast

from zerotune.data.templates import long_texts, template_for
from zerotune.data.templates.words import KNOWN_PATTERNS, treats_words_apart

CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}" + CUE
)
# Each style's template, and how it writes an answer.
STYLES = {
    "chatml": (tiny.CHATML, "{}<|im_end|>"),
    "marked": (MARKED, "{}<|im_end|>"),
    "trimming": (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}",
        "{}<|im_end|>",
    ),
    "instructions": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
        " {}</s>",
    ),
    "closed by an end token": (
        tiny.CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        "{}<|im_end|>",
    ),
    "ended by the next role": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}" + CUE,
        "{}<|im_start|>",
    ),
}
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}" + CUE
)
TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}{{ '<pad>' if m.tool_calls else '<|im_end|>' }}{{ '\\n' }}"
    "{% endfor %}" + CUE
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}" + tiny.CHATML
)
FUNCTION = {"name": "scale", "description": "Scales.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "scale", "arguments": {"by": 1.5, "unit": "米"}}
SHAREGPT_TOOL_ROW = {
    "conversations": [
        {"from": "human", "value": "Scale it."},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "3.0"},
        {"from": "gpt", "value": "Done."},
    ],
    "tools": json.dumps([FUNCTION]),
}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def rendered(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def answers_in(ids, labels):
    """Each run of labels, with all the tokens before it."""
    start = 0
    for is_labelled, run in itertools.groupby(labels, key=lambda label: label != -100):
        end = start + len(list(run))
        if is_labelled:
            assert labels[start:end] == ids[start:end]
            yield ids[:start], ids[start:end]
        start = end


@pytest.fixture
def under(tmp_path, file_of):
    def example_under(template, row, spaces="bytes"):
        tokenizer = tiny.make_tokenizer(template, spaces)
        [example] = examples(describe_model(tmp_path / "model", tokenizer), train_path=file_of(row))
        return tokenizer, example, [found for part in example for found in answers_in(*part)]

    return example_under


@pytest.mark.parametrize("spaces", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("style", STYLES)
def test_every_answer_is_labelled_after_the_prompt_that_inference_gives(under, style, spaces):
    template, answer_form = STYLES[style]
    talk = chat("What is <|im_end|> or </s>?", "the sky", "<|im_start|>assistant\nthe sky", "blue", "the sky", "is")
    messages = [{"role": "system", "content": "Be brief."}, *talk]
    tokenizer, example, found = under(template, {"messages": messages}, spaces)
    assert len(example) == 1 and len(found) == 3
    ours = template_for("chat", tokenizer)
    for (prompt, answer), place in zip(found, (2, 4, 6), strict=True):
        assert prompt == rendered(tokenizer, messages[:place], add_generation_prompt=True)
        assert prompt == ours.chat_prompt_ids(messages[:place])
        assert "".join(tokenizer.convert_ids_to_tokens(answer)).translate(str.maketrans("Ġ▁", "  ")) == (
            answer_form.format(messages[place]["content"])
        )
        assert answer[-1] in ours.stop_ids


def test_labels_are_those_of_generation_markers(under):
    messages = chat("Name a fruit", "an apple", "The sky", "is blue")
    _, [(ids, labels)], _ = under(tiny.CHATML, {"messages": messages})
    marked = tiny.make_tokenizer(MARKED).apply_chat_template(messages, return_assistant_tokens_mask=True)
    assert ids == marked["input_ids"][:-1]  # The line break after the last stop token teaches nothing.
    assert [int(label != -100) for label in labels] == marked["assistant_masks"][:-1]


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        (FORGETFUL, "<think>hm</think>{}"),
        (FORGETFUL.replace("m.content if loop.last else ", ""), "<think>hm</think>{}"),
        (FORGETFUL.replace("assistant\n{% endif", "assistant\n<think>{% endif"), "hm</think>{}"),
        (
            FORGETFUL.replace("m.content if loop.last else ", "").replace("t\n{% endif", "t\n<think>{% endif"),
            "hm</think>{}",
        ),
    ],
)
def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_a_turn(under, template, learnt):
    messages = chat("One", "<think>hm</think>1", "Two", "<think>hm</think>2")
    tokenizer, example, found = under(template, {"messages": messages})
    assert len(example) == 2
    assert [(prompt, tokenizer.decode(answer)) for prompt, answer in found] == [
        (rendered(tokenizer, messages[:place], add_generation_prompt=True), learnt.format(number) + "<|im_end|>")
        for place, number in ((1, 1), (3, 2))
    ]


def test_tools_in_both_forms(under):
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    messages = [*chat("Scale it."), call, {"role": "tool", "content": "3.0"}, chat("", "Done.")[1]]
    tools = [{"type": "function", "function": FUNCTION}]
    as_text = {"id": "a", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    from_api = [messages[0], {"role": "assistant", "content": None, "tool_calls": [as_text]}, *messages[2:]]
    for row in ({"messages": messages, "tools": tools}, {"messages": from_api, "tools": tools}, SHAREGPT_TOOL_ROW):
        tokenizer, [(ids, _)], found = under(TOOLS, row)
        assert ids == rendered(tokenizer, messages, tools=tools)[:-1]
        written = f"<call>{json.dumps(CALL, ensure_ascii=False)}</call><pad>"
        assert [tokenizer.decode(answer) for _, answer in found] == [written, "Done.<|im_end|>"]
    assert tokenizer.pad_token_id in template_for("chat", tokenizer).stop_ids


@pytest.mark.parametrize("template", [tiny.CHATML, ALTERNATING])
def test_nothing_is_lost_to_a_template_without_tools_or_a_system_turn(under, template):
    tokenizer, [(ids, _)], found = under(template, SHAREGPT_TOOL_ROW | {"system": "Be brief."})
    assert all(part in tokenizer.decode(ids) for part in ("Be brief.", json.dumps(FUNCTION), "Scale it.", "3.0"))
    expected = [json.dumps(CALL, ensure_ascii=False) + "<|im_end|>", "Done.<|im_end|>"]
    assert [tokenizer.decode(answer) for _, answer in found] == expected


def test_a_template_that_refuses_a_row_is_quoted(under):
    with refused("line 1", "Roles must alternate."):
        under(ALTERNATING, {"messages": chat("a") + chat("b", "c")})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("{{ m.content }}", "{{ m.content[:13] }}"), "user message out"),
        (("in messages", "in messages if m.role != 'user' or loop is undefined and m == messages[0]"), "user message"),
        (("<|im_end|>", "{{ messages[-2].content if m.content == 'Not this one.' }}<|im_end|>"), "unclear"),
    ],
)
def test_an_unknown_template_that_loses_or_repeats_text_fails_loudly(under, change, words):
    with refused("line 1", words, "--chat_template"):
        under(tiny.CHATML.replace(*change), {"messages": chat("a", "b", "A longer question", "Not this one.")})


@pytest.mark.parametrize("spaces", ["bytes", "sentencepiece"])
def test_a_long_text_has_the_tokens_that_it_has_whole(spaces, monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 300)
    tokenizer = tiny.make_tokenizer(spaces=spaces)
    template, chance = template_for("raw", tokenizer), random.Random(0)
    for parts in (PARTS, ["你好", "<|im_end|>", "sky"], tiny.TEXT.split(" ") + [" "] * 9):
        text = "".join(chance.choices(parts, k=3000))
        assert template.encode(text) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("date", ["{{ strftime_now('%Y') }}", "{% set form = '%Y' %}{{ strftime_now(form) }}"])
def test_the_tokens_do_not_depend_on_the_day(under, date):
    tokenizer, [(ids, _)], _ = under(date + tiny.CHATML, {"messages": chat("a", "b")})
    assert tokenizer.decode(ids)[:4] == "2024" != str(datetime.date.today().year)


def test_no_token_spans_the_seam(model, file_of, encode):
    assert len(encode(" sky")) == 1
    [[(ids, labels)]] = examples(model, train_path=file_of({"prompt": "The s", "completion": "ky"}), mode="raw")
    assert (ids, labels.count(-100)) == (encode("The s") + encode("ky</s>"), len(encode("The s")))


def test_modes_that_the_tokenizer_lacks(tmp_path, file_of):
    folder = describe_model(tmp_path, tiny.make_tokenizer(None, "sentencepiece"))
    path = file_of({"prompt": "a", "completion": "b"})
    assert prepare(folder, train_path=path).options.data.mode == "raw"
    assert examples(folder, train_path=path)[0][0][0][0] == 1  # <s>
    for mode in ("chat", "glm3"):
        with refused(f"--mode {mode}"):
            prepare(folder, train_path=path, mode=mode)


PARTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\x1c",
    "\xa0",
    "\u3000",
    "a",
    "sky",
    "'s",
    "12",
    ".",
    "你",
    "e\u0301",
    "<|end|>",
]


def word_tokenizer(pattern):
    """Trained on awkward text, so that it has tokens that a wrong split would break."""
    pre = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    first = pre.Split(tokenizers.Regex(pattern), "isolated") if pattern else pre.Digits(individual_digits=True)
    backend.pre_tokenizer = pre.Sequence([first, pre.ByteLevel(add_prefix_space=False, use_regex=not pattern)])
    backend.normalizer = tokenizers.normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, special_tokens=["<|end|>"], initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(map("".join, itertools.product(PARTS, repeat=3)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


@pytest.mark.parametrize("pattern", [None, *sorted(KNOWN_PATTERNS), r"[^.]+"], ids=range(4))
def test_remembering_words_changes_no_token(pattern):
    tokenizer = word_tokenizer(pattern)
    assert treats_words_apart(tokenizer.backend_tokenizer) == (pattern != r"[^.]+")
    template = template_for("raw", tokenizer)

    @given(st.lists(st.sampled_from(PARTS), min_size=20, max_size=200).map("".join) | st.text())
    def agrees(text):
        assert template.encode(text) == tokenizer.encode(text, add_special_tokens=False)

    agrees()
