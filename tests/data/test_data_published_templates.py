"""Every chat template that TRL ships, against transformers' own rendering."""

import datetime
import functools
import importlib.util
import json
import re
import types
from pathlib import Path

import pytest
from data_helpers import FAULTS, describe_model, examples, refused
from support import tiny

from zerotune.data.reading.messages import read_conversation
from zerotune.data.templates import template_for
from zerotune.errors import UserError

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKERS = re.compile(r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Gives the tide.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A port."}},
                "required": ["port"],
            },
        },
    }
]
# Each text holds a word of this form that no other does.
WORD = re.compile(r"zq\w+")


def say(role, word, **more):
    return {"role": role, "content": word and f"zq{word}.", **more}


def calling(*ports, **more):
    calls = [
        {"id": f"{port:x<9}", "type": "function", "function": {"name": "tide", "arguments": {"port": f"zq{port}"}}}
        for port in ports
    ]
    return say("assistant", "", tool_calls=calls) | more


def result(port):
    return say("tool", f"at{port}", tool_call_id=f"{port:x<9}", name="tide")


def thinking(word):
    return {"reasoning_content": f"zq{word}.", "thinking": f"zq{word}."}


ASK, AGAIN, ONE, TWO = say("user", "ask"), say("user", "again"), say("assistant", "one"), say("assistant", "two")
CONVERSATIONS = {
    "plain": [ASK, ONE],
    "system": [say("system", "rule"), ASK, ONE],
    "multi-turn": [say("system", "rule"), ASK, ONE, AGAIN, TWO],
    "reasoning": [ASK, ONE | thinking("first"), AGAIN, TWO | thinking("second")],
    "typed reasoning": [ASK, ONE | {"content": "<think>\nzqfirst.\n</think>\n\nzqone."}, AGAIN, TWO],
    "unopened reasoning": [ASK, ONE | {"content": "zqfirst.\n</think>\n\nzqone."}],
    "tool": [ASK, calling("north"), result("north"), ONE, AGAIN, TWO],
    "tool with text": [ASK, calling("north", content="zqwait."), result("north"), ONE],
    "tool with reasoning": [ASK, calling("north", **thinking("first")), result("north"), ONE | thinking("second")],
    "parallel tools": [ASK, calling("north", "south"), result("north"), result("south"), ONE],
}


@functools.cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def tokenizer_for(name):
    tokenizer = tiny.make_tokenizer(source_of(name))
    tokenizer.add_tokens(sorted(set(MARKERS.findall(source_of(name)))), special_tokens=True)
    return tokenizer


def words_of(*messages):
    return set(WORD.findall(json.dumps(messages).replace("\\n", " ")))


@pytest.fixture(autouse=True)
def on_the_fixed_day(monkeypatch):
    today = types.SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)


def reference(tokenizer, messages, tools, **settings):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **settings)
    except Exception:
        return ""


def labelled_turns(template, messages, tools):
    so_far = []
    for turn in template.turns(read_conversation(messages, "messages", tools=tools)):
        prompt = turn.prompt if turn.restarts else so_far + turn.prompt
        so_far = prompt + turn.answer
        assert [token in template.stop_ids for token in turn.answer] == [False] * (len(turn.answer) - 1) + [True]
        yield template.tokenizer.decode(prompt), template.tokenizer.decode(turn.answer)


def check(template, kind):
    tokenizer, messages, tools = template.tokenizer, CONVERSATIONS[kind], TOOLS if "tool" in kind else None
    places = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    turns = list(labelled_turns(template, messages, tools))
    if len(turns) > len(places):  # One call a turn: only where the template cannot write two.
        assert not words_of(messages[1]) <= words_of(reference(tokenizer, messages[:2], tools))
        assert [words_of(label) for _, label in turns] == [{"zqnorth"}, {"zqsouth"}, {"zqone"}]
        return
    for place, (prompt, label) in zip(places, turns, strict=True):
        asked = [turn for turn in messages[:place] if turn["role"] != "assistant"]
        assert words_of(*asked) <= words_of(prompt) and (not tools or "Gives the tide." in prompt)
        assert sorted(WORD.findall(label)) == sorted(words_of(messages[place]))
        own = prompt[max(prompt.rfind(word) for word in words_of(*asked)) :] + label
        assert own.count("<think>") <= own.count("</think>") <= 1 and own.count("<channel|>") <= 1
        assert not ("</think>" in own and words_of(own.partition("</think>")[2]) & {"zqfirst", "zqsecond"})

        switches = [{}, {"enable_thinking": True}, {"thinking": True}] if "reasoning" in kind else [{}]
        prompts = [reference(tokenizer, messages[:place], tools, add_generation_prompt=True, **on) for on in switches]
        whole = reference(tokenizer, messages, tools)
        can_express = words_of(*messages[:place]) - {"zqfirst", "zqwait"} <= words_of(prompts[0])
        if tools:
            can_express &= "Gives the tide." in prompts[0] and {"zqnorth", "zqatnorth"} <= words_of(whole)
        if can_express and not (kind == "typed reasoning" and place > 1):
            assert prompt in prompts
        finished = reference(tokenizer, messages[: place + 1], tools)
        if can_express and kind not in ("typed reasoning", "unopened reasoning") and finished.startswith(prompt):
            rest = finished[len(prompt) :]
            if words_of(messages[place]) <= words_of(rest):
                assert rest.startswith(label) or label.startswith(rest)


# These write a call under another header than text, and have no place for both.
REFUSED = {(name, "tool with text"): "leaves out .* text" for name in NAMES if name.startswith("muse_glimmer")}
# These open a second turn inside the first.
REFUSED |= {(f"deepseekv3_v{number}_training", "tool with reasoning"): "unclear" for number in (5, 6)}


@pytest.mark.parametrize("name", NAMES)
def test_a_label_is_the_whole_own_turn_after_the_prompt_that_inference_gives(name):
    template = template_for("chat", tokenizer_for(name))
    for kind in CONVERSATIONS:
        if words := REFUSED.get((name, kind)):
            with pytest.raises(UserError, match=words):
                check(template, kind)
        else:
            check(template, kind)


@pytest.fixture
def labels_under(tmp_path):
    def labels(name, rows):
        tokenizer = tokenizer_for(name)
        found = examples(
            describe_model(tmp_path / name, tokenizer, vocab_size=1000, max_position_embeddings=4096), train_path=rows
        )
        return [
            tokenizer.decode([label for label in labels if label != -100]) for example in found for _, labels in example
        ]

    return labels


CALL = ' to=functions.tide<|channel|>commentary json<|message|>{{"port": "{}"}}<|call|>'
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>{}<|return|>"


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        (
            "gptoss",
            "gptoss-after-tool",
            ANALYSIS.format("Ask the tool.")
            + CALL.format("North")
            + ANALYSIS.format("It is high.")
            + FINAL.format("High tide.")
            + ANALYSIS.format("I will ask.")
            + CALL.format("North")
            + FINAL.format("High tide."),
        ),
        ("gptoss", "gptoss-second-call", CALL.format("North") + CALL.format("South") + FINAL.format("High, low.")),
        ("glm4_7", "plain-answer", "</think>Four.<|user|>"),
        ("deepseek_r1_distill", "plain-answer", "\n</think>\n\nFour.<｜end▁of▁sentence｜>"),
        ("nemotron_3_nano", "plain-answer", "\n</think>\nFour.<|im_end|>"),
        ("olmo3_think", "plain-answer", "\n</think>\n\nFour.</s>"),
        ("qwen3_5_nothink", "reasoning", "Add them.\n</think>\n\nFour.<|im_end|>"),
        ("gemma4_v10", "reasoning", "<|channel>thought\nAdd them.\n<channel|>Four.<turn|>"),
        ("deepseek_r1_distill", "reasoning", "Add them.\n</think>\n\nFour.<｜end▁of▁sentence｜>"),
        ("llama3", "reasoning", "<think>\nAdd them.\n</think>\n\nFour.<|eot_id|>"),
        ("mistral_7b_v0_3", "mistral-system-space", " Four.</s> Four.</s>"),
        (
            "mistral_nemo",
            "mistral-call-ids",
            '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "North"}, "id": "call00001"}]</s>High.</s>',
        ),
    ],
)
def test_labels_letter_for_letter(labels_under, name, file, expected):
    assert "".join(labels_under(name, FAULTS / f"{file}.jsonl")) == expected


def test_calls_that_a_template_would_drop_are_refused(labels_under, file_of):
    with refused("line 1", "leaves out", "tool calls", "--chat_template"):
        labels_under("gptoss", file_of({"messages": [ASK, calling("north", "south")], "tools": TOOLS}))


def test_a_row_sets_the_templates_variables(labels_under, file_of):
    row = {"messages": [ASK, ONE]}
    path = file_of(row, row | {"chat_template_kwargs": {"enable_thinking": False}})
    assert labels_under("qwen3", path) == ["<think>\n\n</think>\n\nzqone.<|im_end|>", "zqone.<|im_end|>"]
