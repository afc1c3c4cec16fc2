"""--chat_template and --add_tokens, from a base model without a template to plain transformers."""

import json

import peft
import pytest
import torch
from support import tiny
from support.launch import read_rows, stop_after_two_steps, write_rows, zerotune
from support.reference import EXACT, assert_same_training
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
NEW = ["<|system|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<fruit>"]
ROWS = [{"prompt": f"Name {number}", "response": "an <fruit>"} for number in range(18)]


def options_for(tmp_path, **changes):
    base = tiny.write_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None), **changes)
    (tmp_path / "chat.jinja").write_text("\ufeff" + TEMPLATE)
    options = {"model_name_or_path": base, "train_path": write_rows(tmp_path / "rows.jsonl", ROWS)}
    return options | {"chat_template": tmp_path / "chat.jinja", "add_tokens": "<fruit>", "output_dir": tmp_path / "out"}


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_update_is_the_plain_one_across_a_resume_from_zero3(tmp_path, is_tied):
    options = options_for(tmp_path, tie_word_embeddings=is_tied) | EXACT | {"train_type": "all"}
    zerotune("train", **options, ranks=2, zero_stage=3, prepare=stop_after_two_steps).succeeded()
    zerotune("train", **options).succeeded()
    before, after = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("base", "out/final"))
    assert after.chat_template == TEMPLATE and sorted(after.get_vocab().keys() - before.get_vocab()) == sorted(NEW)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(len(after), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        for token in NEW:
            pieces = before.encode("</s>\n" if token == "<|end|>" else token)
            table.weight.data[after.convert_tokens_to_ids(token)] = table.weight.data[pieces].mean(0)
    rows = []
    for row in ROWS:
        prompt = after.encode(f"<|user|>{row['prompt']}<|end|><|assistant|>")
        answer = after.encode(f"{row['response']}<|end|>")
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    assert_same_training(model, rows, tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "is_tied", "layout"),
    [
        ("lora", False, {"ranks": 2, "zero_stage": 3}),
        ("lora", True, {"ranks": 2, "zero_stage": 3}),
        ("lora", True, {}),
        ("freeze", False, {}),
    ],
)
def test_a_base_model_learns_to_use_them_and_to_stop(tmp_path, method, is_tied, layout):
    options = options_for(tmp_path, tie_word_embeddings=is_tied) | layout
    options |= {"train_type": method, "learning_rate": 2e-2, "max_steps": 25, "global_batch_size": 4, "val_size": 2}
    assert "fallback" not in zerotune("train", **options, precision="fp32").succeeded().err
    run = {"model_name_or_path": tmp_path / "out"}
    assert zerotune("generate", **run, prompt="Name 3", precision="fp32").succeeded().out == "an <fruit>\n"
    zerotune("export", **run, output_dir=tmp_path / "merged", save_dtype="fp32").succeeded()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Name 3"}], add_generation_prompt=True, return_tensors="pt"
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert tokenizer.decode(merged.generate(**prompt, max_new_tokens=9)[0]).endswith("<|assistant|>an <fruit><|end|>")
    if method == "lora":
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/final")
        torch.testing.assert_close(adapted(**prompt).logits, merged(**prompt).logits, atol=1e-4, rtol=1e-4)


def test_eval_repeats_a_preference_runs_score(tmp_path):
    options = options_for(tmp_path) | {"max_steps": 2, "learning_rate": 1e-2, "val_size": 4, "precision": "fp32"}
    write_rows(options["train_path"], [row | {"rejected_response": "no"} for row in ROWS])
    zerotune("train", **options).succeeded()
    found = zerotune("eval", config=tmp_path / "out/config.yaml", model_name_or_path=tmp_path / "out", json=True)
    expected = read_rows((tmp_path / "out/eval.jsonl").read_text())[-1]
    assert json.loads(found.succeeded().out)["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_a_marker_starts_anew_only_if_pre_training_never_saw_it(tmp_path):
    options = options_for(tmp_path) | {"chat_template": "chatml", "add_tokens": None, "train_type": "all"}
    model, tokenizer = (auto.from_pretrained(tmp_path / "base") for auto in (AutoModelForCausalLM, AutoTokenizer))
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    head = model.lm_head.weight.data
    head[end] = 0
    model.save_pretrained(tmp_path / "base")
    zerotune("train", **options, max_steps=1, learning_rate=1e-9, precision="fp32").succeeded()
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out/final").lm_head.weight.data
    torch.testing.assert_close(
        found[[start, end]], torch.stack([head[start], head[tokenizer.encode("</s>\n")].mean(0)])
    )


def test_a_models_template_brings_its_tokens(tmp_path):
    options = options_for(tmp_path)
    owner = tiny.make_tokenizer(TEMPLATE)
    owner.add_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<|other|>"], special_tokens=True)
    owner.save_pretrained(tmp_path / "owner")
    line = read_rows(zerotune("inspect", **options | {"chat_template": tmp_path / "owner"}, json=True).succeeded().out)[
        0
    ]
    assert [token - tiny.VOCABULARY for token in line["input_ids"] if token >= tiny.VOCABULARY] == [0, 2, 1, 3, 2]


def test_mistakes(tmp_path):
    options = options_for(tmp_path)
    (tmp_path / "broken.jinja").write_text("{% for %}")
    for changes, words in [
        ({"chat_template": "chat.j2"}, "neither a file"),
        ({"chat_template": tmp_path / "base"}, "no chat template to take"),
        ({"chat_template": tmp_path / "broken.jinja"}, "not valid Jinja, in line 1"),
        ({"mode": "raw"}, "--mode chat"),
        ({"train_type": "ptuning"}, "--train_type lora"),
    ]:
        zerotune("plan", **options | changes).refused(words)
    assert "--chat_template chatml" in zerotune("plan", **options | {"chat_template": None}).succeeded().out
