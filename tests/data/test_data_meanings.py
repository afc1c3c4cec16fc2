"""A column that changes what a row means is used, or the row is refused with the remedy."""

import json

import datasets
import pyarrow
import pytest
from data_helpers import FAULTS, PAIRS, describe_model, examples, prepare, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet
from support import tiny
from support.launch import read_rows, write_rows, zerotune

from zerotune.config.data_options import DataOptions
from zerotune.data.reading.columns import COLUMNS, MESSAGE_KEYS
from zerotune.data.reading.shapes import RowReader
from zerotune.data.rows import Conversation, Preference
from zerotune.data.templates import template_for
from zerotune.errors import UserError

USER, ANSWER = {"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "Four."}
SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = {"question": "Sum?", "answer": "Four."}
ASKED = "[user\nSum?]\n[assistant\n"
ANSWERED = ASKED + "«Four.]»"

SCALARS = st.sampled_from([None, "", "a", "[]", 0, 1, True, 1.5, USER, ANSWER, SYSTEM, {"name": "f"}])
KEYS = st.sampled_from([*sorted(MESSAGE_KEYS), "human", "type", "messages", "parameters", "properties"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=6
)


def fault(name, line):
    return read_rows((FAULTS / f"{name}.jsonl").read_text())[line - 1]


@pytest.fixture
def shown(model, file_of, tokenizer):
    """Each sequence as text, with «labels», and brackets for the marks of a turn."""

    def show(*rows, **options):
        texts = []
        for ids, labels in (
            part for example in examples(model, train_path=file_of(*rows), **options) for part in example
        ):
            marked = (
                tokenizer.decode(token) if label == -100 else f"«{tokenizer.decode(token)}»"
                for token, label in zip(ids, labels, strict=True)
            )
            texts.append("".join(marked).replace("»«", "").replace("<|im_start|>", "[").replace("<|im_end|>", "]"))
        return texts

    return show


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (fault("meaningful-columns", 1), ["[user\nThe door is green.\n\nWhat colour?]\n[assistant\n«Green.]»"]),
        (fault("meaningful-columns", 3), [ASKED + "«Good.]»", ASKED + "«Bad.]»"]),
        (
            fault("meaningful-columns", 6),
            ["[user\nTwo and two?]\n[assistant\n«<think>\nAdd them.\n</think>\n\nFour.]»"],
        ),
        (fault("refused-shapes", 1), ["[user\nThe door is green.\n\nColour?]\n[assistant\n«Green.]»"]),
        *((fault("refused-shapes", line), [ANSWERED]) for line in (2, 5, 6, 7)),
        (fault("refused-shapes", 3), [ANSWERED, ASKED + "«No.]»"]),
        (fault("refused-shapes", 4), ["[system\nBe brief.]\n" + ANSWERED]),
        (fault("dpo-system-lost", 1), [f"[system\nBe brief.]\n{ASKED}«{text}]»" for text in ("Four.", "No.")]),
        *((fault("loss-flag", line), [ASKED + "Wrong.]\n[user\nAgain.]\n[assistant\n«Right.]»"]) for line in (1, 2, 3)),
        (
            {"messages": [USER, ANSWER | {"weight": "0"}, USER, ANSWER | {"weight": "1"}]},
            [f"{ASKED}Four.]\n{ANSWERED}"],
        ),
        ({"messages": [USER, ANSWER | {"masked": True}, USER, ANSWER]}, [f"{ASKED}Four.]\n{ANSWERED}"]),
        ({"messages": [USER], "response": "Four."}, [ANSWERED]),
        ({"messages": [ANSWER]}, ["«Four.</s>»"]),
        ([USER, ANSWER], [ANSWERED]),
        (
            {"question": "Sum?", "reasoning": "Hm.", "answer": "a</think>"},
            [ASKED + "«<think>\nHm.\n</think>\n\na</think>]»"],
        ),
        ({"messages": [USER | {"weight": 1}, ANSWER], "role": "doctor", "images": "[]"}, [ANSWERED]),
        (
            {"conversation": [{"human": "Sum?", "bot": "Four.", "loss": 0}, {"input": "Sum?", "output": "Four."}]},
            [f"{ASKED}Four.]\n{ANSWERED}"],
        ),
        ({"prompt": [SYSTEM, USER], "completion": [USER, ANSWER]}, ["[system\nBe brief.]\n" + ANSWERED]),
        (
            {"prompt": [SYSTEM, USER], "chosen": [USER, ANSWER], "rejected": [USER, ANSWER]},
            ["[system\nBe brief.]\n" + ANSWERED] * 2,
        ),
        ({"context": [USER], "chosen": "Four.", "rejected": "Four."}, [ANSWERED] * 2),
        (
            {"messages": [USER, ANSWER], "documents": [{"title": "A", "text": "B."}]},
            [ANSWERED.replace("Sum?", "A\nB.\n\nSum?")],
        ),
        (PAIR | {"context": "Sum"}, [ANSWERED.replace("Sum?", "Sum\n\nSum?")]),
        (PAIR | {"choices": ["A) S", "B) u"]}, [ANSWERED.replace("Sum?", "Sum?\nA) S\nB) u")]),
        ({"query": "Sum?", "response": "Four.", "rejected_response": "No."}, [ANSWERED, ASKED + "«No.]»"]),
        (
            {"messages": [USER, ANSWER], "rejected_messages": [USER, ANSWER | {"content": "No."}]},
            [ANSWERED, ASKED + "«No.]»"],
        ),
        ({"article": "Sum?", "summary": "Four."}, [ANSWERED]),
        ({"prompt": "Sum?", "question": "Sum", "context": "Sum?", "answers": {"text": ["Four.", "4"]}}, [ANSWERED]),
        (PAIR | {"instruction": "Add."}, [ANSWERED.replace("Sum?", "Add.\nSum?")]),
        (PAIR | {"contexts": ["A.", "B."]}, [ANSWERED.replace("Sum?", "A.\n\nB.\n\nSum?")]),
        (PAIR | {"choices": ["Two.", "Four."]}, [ANSWERED.replace("Sum?", "Sum?\nA. Two.\nB. Four.")]),
        (PAIR | {"label": "True", "images": [], "text": "Sum? Four.", "id": 7}, [ANSWERED]),
        ({"segments": [{"label": False, "text": "<s>Sum? "}, {"label": True, "text": "Four."}]}, ["<s>Sum? «Four.»"]),
    ],
)
def test_shapes(shown, row, expected):
    assert shown(row) == expected


def test_masks_and_functions(model, file_of, shown):
    for mask in ("completion_mask", "assistant_masks"):
        row = {"input_ids": [5, 6, 7, 8], mask: [0, 0, 1, 1]}
        assert examples(model, train_path=file_of(row)) == [[([5, 6, 7, 8], [-100, -100, 7, 8])]]
    [text] = shown(fault("meaningful-columns", 5))
    assert "Gives the tide." in text and text.endswith('«{"name": "tide", "arguments": {"port": "North"}}]»')


def test_calls_in_messages_of_their_own_are_one_turn(shown):
    north, south = (json.dumps({"name": "tide", "arguments": {"port": port}}) for port in ("North", "South"))
    assert f"«{north}\n{south}]»" in shown(fault("split-calls", 1))[0]
    assert f"«<think>\nAsk.\n</think>\n\n{north}]»" in shown(fault("split-calls", 2))[0]


@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": "false"}, {"label": 0}, {"weight": 0.0}])
def test_a_bad_answer_is_never_imitated(model, file_of, shown, mark):
    rows = [PAIR | {"answer": "Five."} | mark, PAIR, {"messages": [ANSWER | {"weight": 0}]}]
    assert shown(*rows) == [ANSWERED]
    assert "1 dropped as marked bad" in str(prepare(model, train_path=file_of(*rows)).steps.sources[0].tally)


@pytest.mark.parametrize(
    ("row", "key", "remedy"),
    [
        (PAIR | {"images": ["a.png"]}, "images", "text only"),
        ({"messages": [USER | {"image": "a.png"}, ANSWER]}, "image", "text only"),
        ({"message_id": "a", "text": "How?", "replies": [{"text": "So."}]}, "replies", "messages"),
        ({"text": "Fine film.", "label": 1}, "label", "--text_key"),
        ({"text": "Long.", "summary": "Short."}, "summary", "--answer_key"),
        (PAIR | {"text": "A document to add up."}, "text", "--prompt_format"),
        (PAIR | {"system": "Be brief.", "system_prompt": "Be long."}, "system_prompt", "differ"),
        ({"messages": [USER, ANSWER], "input": "1 and 3"}, "input", "--prompt_format"),
        (PAIR | {"label": "sums"}, "label", "true or false"),
        (PAIR | {"solution": "Add: four."}, "solution", "--answer_key"),
        (PAIR | {"prompt": "Other?"}, "prompt", "--prompt_key"),
        (PAIR | {"choices": ["1", "2"], "answer": 1}, "choices", "--prompt_format"),
        (PAIR | {"reflection": "It is wrong."}, "reflection", "--answer_format"),
        (PAIR | {"reasoning": "on"}, "reasoning", "switch"),
        (PAIR | {"chosen": "Other."}, "chosen", "--answer_key"),
        ({"messages": [USER, ANSWER | {"loss_weight": 0.5}]}, "loss_weight", "1 or 0"),
        ({"messages": [USER | {"train": True}, ANSWER]}, "train", "only the assistant"),
        ({"messages": [USER, ANSWER | {"train_detail": [{"train": False}]}]}, "train_detail", "segments"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [1, 2]}, "seq_lengths", "singly"),
    ],
)
def test_what_cannot_be_used_is_refused_until_it_is_ignored(model, file_of, row, key, remedy):
    with refused("line 1", repr(key), remedy):
        prepare(model, train_path=file_of(row))
    tally = prepare(model, train_path=file_of(row), ignore_columns=key.upper()).steps.sources[0].tally
    assert tally.kept == 1 and key in str(tally)


@pytest.mark.parametrize("name", sorted(COLUMNS.keys() - PAIR.keys()))
def test_no_known_column_is_passed_over_in_silence(model, file_of, name):
    try:
        [source] = prepare(model, train_path=file_of(PAIR | {name: "More."})).steps.sources
    except UserError as error:
        assert "line 1" in str(error)
        return
    [plain] = prepare(model, train_path=file_of(PAIR)).steps.sources
    assert source.fingerprint != plain.fingerprint or name in source.tally.unused_columns


@given(
    st.dictionaries(
        st.sampled_from(sorted({meaning: name for name, meaning in COLUMNS.items()}.values())), VALUES, max_size=4
    ),
    st.booleans(),
)
@settings(max_examples=400, deadline=None)
def test_any_values_in_known_columns_give_a_row_or_a_message(tokenizer, record, needs_answers):
    try:
        row = RowReader(DataOptions(mode="chat"), needs_answers)(record)
        if isinstance(row, Preference):
            row = row.prompt.with_answer(row.chosen)
        if isinstance(row, Conversation) and row.answers:
            assert len(list(template_for("chat", tokenizer).turns(row))) == len(row.answers)
    except UserError as error:
        assert str(error).endswith((".", "?"))


def test_formats_fill_in_names_only(model, file_of, shown):
    row = {"Topic": "{answer} {0.__class__}", "steps": ["a", "b"], "answer": 1.5, "context": "Unused.", "note": None}
    found = shown(row, prompt_format=r"{topic}\n{{x}}\theta{note}", answer_format="{steps} = {answer}")
    assert found == ["[user\n{answer} {0.__class__}\n{x}\\theta]\n[assistant\n«a\nb = 1.5]»"]
    for options, words in [
        ({"prompt_format": "{questoin}"}, ["line 1", "Did you mean question"]),
        ({"prompt_format": "{question.upper}"}, ["no column 'question.upper'"]),
        ({"answer_format": '{"a": {answer}}'}, ["--answer_format", "double"]),
        ({"prompt_format": "question"}, ["names no column"]),
        ({"prompt_format": "{question}", "prompt_key": "question"}, ["both say"]),
    ]:
        with refused(*words):
            prepare(model, train_path=file_of(PAIR), **options)


@pytest.mark.parametrize("mode", ["raw", "chat"])
def test_special_tokens_that_a_text_spells_out_stand_once(tmp_path, mode):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if m.role != 'user' }}{% endfor %}"
    folder = describe_model(tmp_path, tiny.make_tokenizer(template, "sentencepiece"))
    for [(ids, _)] in examples(folder, train_path=FAULTS / "double-bos.jsonl", mode=mode):
        assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)


def test_train_plan_and_inspect_report_the_same(tokenizer, tmp_path, file_of):
    odd = [PAIR | {"answer": ""}, PAIR | {"question": None}, PAIR | {"answer": "a<|im_end|>b"}]
    rows = [*PAIRS, *odd, {"messages": [USER | {"sent": 1}, ANSWER], "id": 1}]
    options = {"model_name_or_path": tiny.write_model(tmp_path / "model", tokenizer=tokenizer), "max_steps": 1}
    options |= {"train_path": file_of(*rows), "eval_path": file_of(PAIRS[3], PAIR | {"question": "New?"})}
    for command in ("train", "plan", "inspect"):
        done = zerotune(command, **options, output_dir=tmp_path / "out").succeeded()
        for words in (
            "1 with an empty answer, 1 with an empty prompt, 1 with a special token's name in the text",
            "columns not used: id, sent (in messages)",
            "1 whose prompt or text is also trained on",
        ):
            assert words in done.out + done.err


ARGUMENTS = {"days": st.integers(-9, 9) | st.just(1.5), "exact": st.booleans(), "port": st.text('aé "\n', max_size=4)}
ARGUMENTS["stops"] = st.lists(st.fixed_dictionaries({"at": st.integers(0, 9)}), max_size=2)


@st.composite
def tool_rows(draw, names):
    """Parquet has one order of keys for all rows, so all take theirs from `names`."""
    name = draw(st.sampled_from(["tide", "wind"]))
    own = [key for key in names if key == names[0] or draw(st.booleans())]
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in own}}
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {key: draw(ARGUMENTS[key]) for key in own}}}
        for _ in range(draw(st.integers(1, 2)))
    ]
    messages = [USER, {"role": "assistant", "content": draw(st.sampled_from([None, "", "Wait."])), "tool_calls": calls}]
    messages += [{"role": "tool", "content": "high"} for _ in calls] + [ANSWER]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}]}


def test_json_parquet_and_arrow_give_the_same_tokens(model, tmp_path):
    @settings(max_examples=15, deadline=None)
    @given(
        st.permutations(list(ARGUMENTS)).flatmap(
            lambda names: st.tuples(st.just(names), st.lists(tool_rows(names), min_size=1, max_size=4))
        )
    )
    def agree(drawn):
        names, rows = drawn
        first = json.loads(json.dumps(rows[0]))  # It has every key, and so sets their order.
        first["tools"][0]["function"]["parameters"]["properties"] = {key: {"type": "string"} for key in names}
        values = {"days": 1, "exact": True, "port": "a", "stops": [{"at": 1}]}
        for call in first["messages"][1]["tool_calls"]:
            call["function"]["arguments"] = {key: values[key] for key in names}
        table = pyarrow.Table.from_pylist(rows := [first, *rows])
        parquet.write_table(table, tmp_path / "a.parquet")
        feather.write_feather(table, tmp_path / "a.arrow")
        write_rows(tmp_path / "exported.jsonl", table.to_pylist())
        features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
        datasets.Dataset.from_list(rows, features=features).to_parquet(tmp_path / "as-json.parquet")
        expected = examples(model, train_path=write_rows(tmp_path / "a.jsonl", rows))
        names = ["a.parquet", "a.arrow", "as-json.parquet"]
        if "1.5" not in json.dumps(rows):  # An export writes 1 as 1.0 then, and JSON's values stay as typed.
            names.append("exported.jsonl")
        for name in names:
            assert examples(model, train_path=tmp_path / name) == expected, name

    agree()


def test_parquet_adds_no_arguments_where_no_tools_are_listed(model, tmp_path):
    path = FAULTS / "parquet-null-arguments.jsonl"
    parquet.write_table(pyarrow.Table.from_pylist(read_rows(path.read_text())), tmp_path / "a.parquet")
    assert examples(model, train_path=tmp_path / "a.parquet") == examples(model, train_path=path)
