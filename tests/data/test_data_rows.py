"""Row shapes, limits and counts, for causal models."""

import json

import pytest
from data_helpers import PAIRS, examples, inspected, prepare, refused, sequence
from support.launch import zerotune

from zerotune.commands.preparation import read_prompts
from zerotune.config.data_options import DataOptions
from zerotune.config.options import ModelOptions
from zerotune.models.source import ModelSource

USER, ASSISTANT = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
OTHER = {"role": "assistant", "content": "No."}
ASKED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
LONG = {"prompt": "0123456789", "completion": "9876543210"}  # A token a digit.


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"instruction": "Why?", "input": None, "output": "So.", "history": [], "system": ""}, {}),
        ({"prompt": "Why?", "completion": "So.", "story": "unused"}, {}),
        ({"prompt": "Why?", "response": "So."}, {}),
        ({"content": "Why?", "summary": "So."}, {}),
        ({"instruction": None, "output": None, "messages": None, "question": "Why?", "answer": "So."}, {}),
        ({"q": "Why?", "a": "So.", "answer": "No."}, {"prompt_key": "Q", "answer_key": "a"}),
        ({"prompt": [USER], "completion": [ASSISTANT]}, {}),
        ({"messages": [USER, ASSISTANT, USER]}, {}),
        ({"messages": json.dumps([USER, ASSISTANT])}, {}),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Why?"}]}, ASSISTANT | {"tool_calls": None}]}, {}),
        ({"conversations": [{"from": "Human", "value": "Why?"}, {"From": "gpt", "value": "So."}], "tools": "[]"}, {}),
    ],
)
def test_shapes_of_one_exchange(model, file_of, encode, row, options):
    assert examples(model, train_path=file_of(row), **options) == [[sequence(encode(ASKED), encode("So.<|im_end|>"))]]


def test_input_history_and_system(model, file_of, encode, tokenizer):
    row = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Why?", "So."]]}
    path = file_of(row, row | {"system": "Own"})
    assert examples(model, train_path=path, system_prompt="Usual") == [
        [
            sequence(
                encode(f"<|im_start|>system\n{system}<|im_end|>\n{ASKED}"),
                encode("So.<|im_end|>"),
                encode("\n" + ASKED.replace("Why?", "Add\n1 2")),
                encode("3<|im_end|>"),
            )
        ]
        for system in ("Usual", "Own")
    ]
    raw = sequence(encode("Why?"), encode("So.</s>"), encode("Add1 2"), encode("3</s>"))
    assert examples(model, train_path=path, mode="raw")[0] == [raw]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, OTHER | {"weight": 0}, USER, ASSISTANT]},
        {"prompt": [USER, OTHER, USER], "completion": [ASSISTANT]},
    ],
)
def test_turns_that_are_only_context(model, file_of, encode, row):
    expected = sequence(encode(f"{ASKED}No.<|im_end|>\n{ASKED}"), encode("So.<|im_end|>"))
    assert examples(model, train_path=file_of(row)) == [[expected]]


def test_token_rows_are_as_given(model, file_of):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7], "labels": [-100, 9, 7]},
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]},
    ]
    expected = [[([5, 6, 7], [5, 6, 7])], [([5, 6, 7], [-100, 9, 7])], [([5, 6], [5, 6])]]
    assert examples(model, train_path=file_of(*rows)) == expected
    [source] = prepare(model, train_path=file_of(*rows)).steps.sources
    facts = source.lengths.tolist(), source.longest, source.label_count, source.seen_ids.tolist()
    assert facts == ([3, 3, 2], 3, 5, [5, 6, 7])
    for bad, word in ([{"input_ids": [5, 2**40]}, "vocabulary"], [{"input_ids": [5, 6], "labels": [5]}, "Align"]):
        with refused("line 1", word):
            prepare(model, train_path=file_of(bad))


@pytest.mark.parametrize("length", [3, 7, 8, 9, 16, 30])
def test_text_is_split_not_cut(model, file_of, encode, length):
    text = ("0123456789" * 3)[:length]
    found = examples(model, train_path=file_of({"body": text}), text_key="body", max_len=8, is_skip=True)
    assert all(2 <= len(ids) <= 8 and labels == ids for [(ids, labels)] in found)
    assert [token for [(ids, _)] in found for token in ids] == encode(text + "</s>")


@pytest.mark.parametrize(
    ("options", "prompt", "answer", "cut"),
    [
        ({"max_len": 21, "max_src_len": 10}, "0123456789", "9876543210</s>", 0),
        ({"max_len": 20}, "0123456789", "9876543210", 1),
        ({"max_len": 12}, "0123456789", "98", 1),
        ({"max_src_len": 6}, "016789", "9876543210</s>", 1),
        ({"max_src_len": 6, "max_len": 9}, "016789", "987", 1),
        ({"max_tgt_len": 4}, "0123456789", "9876", 1),
    ],
)
def test_truncation(model, file_of, encode, options, prompt, answer, cut):
    settings = {"train_path": file_of(LONG), "mode": "raw", **options}
    assert examples(model, **settings) == [[sequence(encode(prompt), encode(answer))]]
    assert prepare(model, **settings).steps.sources[0].tally.cut == cut


def test_a_cut_prompt_keeps_the_chat_cue(model, file_of, encode):
    cue = encode("<|im_end|>\n<|im_start|>assistant\n")
    prompt = encode("<|im_start|>user\n012") + cue
    [[(ids, labels)]] = examples(model, train_path=file_of(LONG), max_src_len=len(prompt))
    assert ids[: labels.count(-100)] == prompt
    with refused("--max_src_len"):
        prepare(model, train_path=file_of(LONG), max_src_len=len(cue))


def test_every_row_is_counted(model, file_of):
    rows = [{"prompt": "1", "completion": "2", "id": 1}, LONG, {"prompt": "0" * 30, "completion": "1"}]
    path = file_of(*rows, {"prompt": "1", "completion": None}, {})
    for is_skip, expected in ((False, (5, 2, 1, 1, 2)), (True, (5, 1, 0, 2, 2))):
        tally = prepare(model, train_path=path, mode="raw", max_len=15, is_skip=is_skip).steps.sources[0].tally
        assert (tally.rows, tally.kept, tally.cut, tally.skipped, tally.unlabelled) == expected
    assert str(tally).endswith("2 dropped as too long, 2 dropped without labels; columns not used: id")
    with refused("No row is left", "--max_len"):
        prepare(model, train_path=file_of(LONG), max_len=5)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"instruction": "Why?", "input": "", "chosen": "So.", "rejected": "No."},
        {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [OTHER]},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, OTHER]},
        {"prompt": "Why?", "messages": [USER, ASSISTANT], "chosen": [USER, ASSISTANT], "rejected": [USER, OTHER]},
        {"conversations": [{"from": "human", "value": "Why?"}], "chosen": {"from": "gpt", "value": "So."}}
        | {"rejected": {"from": "gpt", "value": "No."}},
    ],
)
def test_preference_shapes(model, file_of, encode, row):
    pair = [sequence(encode(ASKED), encode(f"{answer}<|im_end|>")) for answer in ("So.", "No.")]
    assert examples(model, train_path=file_of(row)) == [pair]
    assert prepare(model, train_path=file_of(row)).options.data.objective == "dpo"


def test_preferences_label_only_the_last_answer(model, file_of, encode):
    [pair] = examples(model, train_path=file_of({"prompt": [USER, OTHER, USER], "chosen": "So.", "rejected": "No."}))
    prompt = encode(f"{ASKED}No.<|im_end|>\n{ASKED}")
    assert pair == [sequence(prompt, encode(f"{answer}<|im_end|>")) for answer in ("So.", "No.")]
    [pair] = examples(model, train_path=file_of({"chosen": "It is blue", "rejected": "It is black"}), mode="raw")
    assert pair == [sequence(encode("It is"), encode(f" {answer}</s>")) for answer in ("blue", "black")]


def test_objectives_that_do_not_fit(model, file_of):
    preference, pair = {"prompt": "Why?", "chosen": "So.", "rejected": "No."}, PAIRS[0]
    for rows, objective, words in [
        ([preference, pair], "auto", ["line 2", "dpo"]),
        ([pair, preference], "auto", ["line 2", "causal"]),
        ([pair], "dpo", ["line 1", "chosen"]),
        ([pair], "seq2seq", ["causal model"]),
        ([{"chosen": [USER, ASSISTANT], "rejected": [USER | {"content": "How?"}, OTHER]}], "auto", ["same prompt"]),
    ]:
        with refused(*words):
            prepare(model, train_path=file_of(*rows), objective=objective)


def test_questions_have_the_answer_as_typed(model, file_of, encode):
    answer = " A long  answer, " * 9
    path = file_of({"prompt": "0" * 99, "completion": "dropped"}, {"prompt": "Why?", "completion": answer})
    prepared = prepare(model, training=False, train_path="absent.json", eval_path=[path, path], max_len=30)
    assert [found.name for found in prepared.eval_sets] == [path.stem, f"{path.stem}-2"]
    [question] = prepared.questions(prepared.eval_sets[1])
    assert (question.prompt.tolist(), question.answer) == (encode(ASKED), answer)
    prepared = prepare(model, training=False, eval_path=file_of({"text": "a b"}), eval_names="web")
    assert prepared.eval_sets[0].name == "web"
    with refused("line 1", "plain text"):
        prepared.questions(prepared.eval_sets[0])
    with refused("--eval_names", "2 names for 1"):
        prepare(model, training=False, eval_path=path, eval_names=["a", "b"])


def test_prompts_for_generation_need_no_answers(model, file_of, encode):
    rows = [{"instruction": "Why?"}, {"question": "Why?", "answer": None}, {"question": "Why?", "answer": "So."}]
    rows += [{"messages": [USER]}, {"messages": [USER, ASSISTANT]}, {"text": "Why?"}]
    rows += [{"prompt": "Why?", "chosen": "So.", "rejected": None}, {"messages": [USER], "rejected_response": "No."}]
    found = list(read_prompts(ModelSource.find(ModelOptions(str(model))), DataOptions(), file_of(*rows)))
    assert [(record, ids) for _, record, ids in found] == [(row, encode(ASKED)) for row in rows]


def test_inspect_shows_what_training_reads(model, file_of):
    path = file_of(*PAIRS)
    lines = inspected(model, train_path=path, json=True)
    assert [[(line["input_ids"], line["labels"])] for line in lines] == examples(model, train_path=path)
    assert inspected(model, train_path=path, json=True, rows=2) == lines[:2]
    shown = inspected(model, train_path=file_of({"prompt": "\x1b[2J", "completion": "So."}, *PAIRS))
    assert shown.count("--- ") == 3 and "assistant\n⟦So.<|im_end|>⟧" in shown and "\x1b" not in shown


def test_inspect_as_a_command(model, file_of):
    done = zerotune("inspect", model_name_or_path=model, train_path=file_of(*PAIRS), json=True).succeeded()
    assert len(done.out.splitlines()) == 10 and "10 rows, 10 kept" in done.err
    zerotune("inspect", model_name_or_path=model).refused("--train_path is required")
