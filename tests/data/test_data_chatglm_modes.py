"""The ChatGLM modes, against layouts written out by hand and encoded by sentencepiece and tiktoken."""

import sys
from pathlib import Path

import pytest
from data_helpers import examples, prepare, refused, sequence

sys.path.append(str(Path(__file__).parents[1] / "chatglm"))
import chatglm_folders  # noqa: E402

QUESTION, ANSWER = "请从下面的句子里抽取三元组。sop <|user|>", "发动机的故障原因是水温过高。\nThe quick brown fox"
ROW = {"instruction": QUESTION[:5], "input": QUESTION[5:], "output": ANSWER}
WITH_HISTORY = ROW | {"system": "Be brief.", "history": [["你好", "你好，世界！"]]}


class Version:
    def __init__(self, folder, name):
        self.folder = chatglm_folders.write_folder(folder / name, name)
        self.encode, ids = chatglm_folders.reference_encoder(name), chatglm_folders.special_ids(name)
        self.marks = [ids["[gMASK]"], ids["<sop>"]]
        self.end = [ids[{"glm": "<eop>", "glm4": "<|endoftext|>"}.get(name, "</s>")]]
        self.system, self.user, self.assistant, self.observation = ([ids.get(role)] for role in chatglm_folders.ROLES)

    def line(self, text, metadata=""):
        return self.encode(f"{metadata}\n") + self.encode(text)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatglm")
    return {name: Version(folder, name) for name in chatglm_folders.VERSIONS}


@pytest.mark.parametrize("limits", [{}, {"max_src_len": 12, "max_len": 24}])
@pytest.mark.parametrize(
    ("name", "mode", "form", "cue"),
    [
        ("glm", "auto", "[Round 1]\n问：{}\n答：", 3),
        ("glm", "raw", "{}", 4),
        ("glm2", "auto", "[Round 1]\n\n问：{}\n\n答：", 4),
        ("glm2", "raw", "{}", 4),
        ("glm3", "raw", "{}", 4),
    ],
)
def test_modes_without_roles(versions, file_of, name, mode, form, cue, limits):
    v = versions[name]
    prompt, answer = v.encode(form.format(QUESTION)), v.encode(ANSWER)
    if limits:
        assert len(prompt) > 12 and len(answer) > 9
        prompt, answer = prompt[: 12 - cue] + prompt[-cue:], answer[: 24 - 3 - 12]
    if name == "glm":
        expected = sequence(prompt + v.marks[:1], v.marks[1:] + answer + v.end)
    else:
        expected = sequence(v.marks + prompt, answer + v.end)
    assert examples(v.folder, train_path=file_of(ROW), mode=mode, **limits) == [[expected]]


@pytest.mark.parametrize("limits", [{}, {"max_src_len": 12, "max_len": 26}])
def test_glm3_cuts_as_the_older_project_does(versions, file_of, limits):
    v = versions["glm3"]
    source, target = v.user + v.line(QUESTION), v.assistant + v.line(ANSWER)
    if limits:
        source, target = source[:12], target[: 26 - 6 - 12]
    expected = sequence(v.marks + source + target[:1], target[1:] + v.end)
    assert examples(v.folder, train_path=file_of(ROW), **limits) == [[expected]]


def test_earlier_rounds_are_part_of_the_prompt(versions, file_of):
    v = versions["glm"]
    first, second = "Be brief.\n[Round 1]\n问：你好\n答：", "Be brief.\n[Round 0]\n问：你好\n答：你好，世界！\n"
    rounds = [(first, "你好，世界！"), (f"{second}[Round 1]\n问：{QUESTION}\n答：", ANSWER)]
    expected = [sequence(v.encode(text) + v.marks[:1], v.marks[1:] + v.encode(reply) + v.end) for text, reply in rounds]
    assert examples(v.folder, train_path=file_of(WITH_HISTORY)) == [expected]

    v, first = versions["glm2"], "Be brief.\n\n[Round 1]\n\n问：你好\n\n答："
    rounds = [(first, "你好，世界！"), (f"{first}你好，世界！\n\n[Round 2]\n\n问：{QUESTION}\n\n答：", ANSWER)]
    expected = [sequence(v.marks + v.encode(text), v.encode(reply) + v.end) for text, reply in rounds]
    assert examples(v.folder, train_path=file_of(WITH_HISTORY)) == [expected]


def test_a_wrapped_prompt_is_not_wrapped_again(versions, file_of):
    path = file_of(ROW, {"prompt": f"[Round 1]\n\n问：{QUESTION}\n\n答：", "completion": ANSWER})
    plain, wrapped = examples(versions["glm2"].folder, train_path=path)
    assert plain == wrapped


@pytest.mark.parametrize("name", ["glm3", "glm4"])
def test_an_answer_ends_in_the_next_role(versions, file_of, name):
    v = versions[name]
    expected = sequence(
        v.marks + v.system + v.line("Be brief.") + v.user + v.line("你好") + v.assistant,
        v.line("你好，世界！") + v.user,
        v.line(QUESTION) + v.assistant,
        v.line(ANSWER) + (v.end if name == "glm3" else v.user),
    )
    assert examples(v.folder, train_path=file_of(WITH_HISTORY)) == [[expected]]
    assert prepare(v.folder, train_path=file_of(ROW)).template.stop_ids == v.end + v.user + v.observation


@pytest.mark.parametrize(("name", "arguments"), [("glm3", "```python\ntool_call(x='a')\n```"), ("glm4", '{"x": "a"}')])
def test_tool_calls(versions, file_of, name, arguments):
    v = versions[name]
    turns = {"human": "Go", "function_call": '{"name": "f", "arguments": {"x": "a"}}', "observation": "1", "gpt": "Ok"}
    path = file_of({"conversations": [{"from": k, "value": t} for k, t in turns.items()], "tools": [{"name": "f"}]})
    [[(ids, labels)]] = examples(v.folder, train_path=path)
    last = v.line("Ok") + (v.end if name == "glm3" else v.user)
    ending = sequence(v.assistant, v.line(arguments, "f") + v.observation, v.line("1") + v.assistant, last)
    assert (ids[-len(ending[0]) :], labels[-len(ending[0]) :]) == ending
    assert ids[:3] == v.marks + v.system
    assert '"name": "f"' in prepare(v.folder, train_path=path).template.tokenizer.decode(ids)


@pytest.mark.parametrize("name", chatglm_folders.VERSIONS)
def test_generation_is_given_the_prompt_of_training(versions, file_of, name):
    path = file_of(WITH_HISTORY)
    prepared = prepare(versions[name].folder, train_path=path, eval_path=path)
    assert prepared.options.data.mode == name
    contents = [("system", "Be brief."), ("user", "你好"), ("assistant", "你好，世界！"), ("user", QUESTION)]
    prompt = prepared.template.chat_prompt_ids([{"role": role, "content": text} for role, text in contents])
    [question] = prepared.questions(prepared.eval_sets[0])
    assert question.prompt.tolist() == prompt == prepared.steps.sources[0][0][-1].input_ids[: len(prompt)].tolist()
    assert prompt[-1] == {"glm": versions[name].marks[1], "glm2": prompt[-1]}.get(name, versions[name].assistant[0])


def test_what_chatglm_cannot_take(versions, file_of):
    first = versions["glm"]
    for row in ({"input_ids": [20, 21, 22]}, {"text": "你好"}):
        with refused("line 1", "<sop>"):
            prepare(first.folder, train_path=file_of(row))
    assert len(examples(first.folder, train_path=file_of({"input_ids": [20, *first.marks, 22]}))) == 1
    with refused("--mode glm3", "glm2"):
        prepare(versions["glm2"].folder, train_path=file_of(ROW), mode="glm3")
