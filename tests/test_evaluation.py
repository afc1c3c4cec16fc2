"""Scores equal a plain computation's on any number of ranks, and scoring leaves training as it is."""

import math
import random

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from support import tiny
from support.launch import board, metrics, read_rows, status, write_rows, zerotune
from support.reference import load
from transformers import AutoTokenizer

from zerotune.engine.scores import text_scores

QUESTIONS = [{"instruction": f"Name {'a fruit ' * (n % 5)}{n}", "output": "an apple " * (1 + n % 2)} for n in range(37)]


def plain_scores(model, rows):
    losses, hits = [], []
    for row in rows:
        labels = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels != -100]
        losses += torch.nn.functional.cross_entropy(logits, labels[labels != -100], reduction="none").tolist()
        hits += (logits.argmax(-1) == labels[labels != -100]).tolist()
    loss = sum(losses) / len(losses)
    return {"loss": loss, "perplexity": math.exp(loss), "accuracy": sum(hits) / len(hits), "examples": len(rows)}


def evaluations(folder):
    return read_rows((folder / "eval.jsonl").read_text())


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3)])
def test_scores_and_answers_equal_a_plain_computation(tmp_path, llama, adapter, ranks, stage):
    options = {"model_name_or_path": adapter, "precision": "fp32", "global_batch_size": 2}
    path = write_rows(tmp_path / "fruit.jsonl", QUESTIONS)
    rows = read_rows(zerotune("inspect", **options, train_path=path, json=True).succeeded().out)
    options |= {"eval_path": path, "eval_metrics": "chrf", "max_new_tokens": 6, "ranks": ranks, "zero_stage": stage}
    (found,) = read_rows(zerotune("eval", **options, json=True).succeeded().out)

    model, tokenizer = load(adapter).eval(), AutoTokenizer.from_pretrained(llama)
    stops, answers = tokenizer.convert_tokens_to_ids(["<|im_end|>", "</s>"]), []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question["instruction"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=6, eos_token_id=stops)[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(output, skip_special_tokens=True).strip())
    chrf = sacrebleu.corpus_chrf(answers, [[question["output"] for question in QUESTIONS]]).score
    assert chrf > 0 and found.pop("seconds") > 0 and (found.pop("name"), found.pop("split")) == ("fruit", "eval")
    assert found == pytest.approx(plain_scores(model, rows) | {"chrf": chrf}, rel=1e-5)


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluating_during_a_run(tmp_path, job, stage):
    job |= {"ranks": 2, "zero_stage": stage, "lora_dropout": 0.3, "max_steps": 5, "learning_rate": 0.02}
    zerotune("train", **job | {"output_dir": tmp_path / "unwatched"}).succeeded()
    tokens = write_rows(tmp_path / "fruit.jsonl", QUESTIONS)
    job |= {"eval_path": [job["train_path"], tokens], "test_path": job["train_path"], "eval_steps": 2, "eval_iters": 2}
    zerotune("train", **job, eval_metrics="exact_match,rouge", max_new_tokens=3).succeeded()
    folder = job["output_dir"]
    weights = [(run / "final/adapter_model.safetensors").read_bytes() for run in (folder, tmp_path / "unwatched")]
    assert weights[0] == weights[1]
    lines = evaluations(folder)
    expected = [(step, "eval", name, 8) for step in (0, 2, 4, 5) for name in ("sums", "fruit")] + [
        (5, "test", "sums-2", 10)
    ]
    assert [(line["step"], line["split"], line["name"], line["examples"]) for line in lines] == expected
    rows = read_rows(zerotune("inspect", **job | {"ranks": 1}, json=True).out)
    plain = plain_scores(load(folder / "final").eval(), rows)
    assert plain["accuracy"] > 0 and {name: lines[-1][name] for name in plain} == pytest.approx(plain, rel=1e-4)
    predictions = read_rows((folder / "predictions/test-sums-2-step-5.jsonl").read_text())
    assert [row["reference"] for row in predictions] == [f"It is {2 * n}." for n in range(10)]
    charts = board(folder)
    assert [step for step, _ in charts["eval/fruit/rougeL"]] == [0, 2, 4, 5]
    assert (
        "    It is 0." in charts["test/sums-2/answer_1/text_summary"]
        and "lora_dropout: 0.3" in charts["config/text_summary"]
    )


def test_the_best_save_is_kept_and_marked_and_the_run_stops_early(tmp_path, job):
    chance = random.Random(0)
    other = [
        {"instruction": "What is 1 and 1?", "output": "It is " + "".join(chance.sample("qzxwkj", 6))} for _ in range(4)
    ]
    job |= {"eval_path": write_rows(tmp_path / "other.jsonl", other), "eval_steps": 2, "max_steps": 200}
    job |= {"train_type": "all", "learning_rate": 0.02, "warmup_steps": 0, "save_total_limit": 1}
    assert "Finished early" in zerotune("train", **job, early_stopping_patience=3).succeeded().err
    folder = job["output_dir"]
    best = min(evaluations(folder)[1:], key=lambda line: line["loss"])
    assert (folder / "best").resolve().name.endswith(f"-step-{best['step']}") and (folder / "best/config.json").exists()
    assert metrics(folder)[-1]["step"] == best["step"] + 6 and len(list(folder.glob("epoch-*"))) == 2
    assert status(folder)["state"] == "finished"
    assert "already finished" in zerotune("train", **job, early_stopping_patience=3).succeeded().err


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_norms_per_layer(tmp_path, job, stage):
    rows = tiny.awkward_rows()[:4]
    job |= {"train_path": write_rows(tmp_path / "rows.jsonl", rows), "train_type": "all", "max_grad_norm": 0.1}
    zerotune("train", **job, ranks=2, zero_stage=stage, weight_decay=0.1, log_summaries=True).succeeded()
    before, after = load(job["model_name_or_path"]), load(job["output_dir"] / "final")
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        (before(**{key: torch.tensor([row[key]]) for key in row}).loss * count / sum(counts)).backward()
    charts = board(job["output_dir"])
    for name, path in {"layer_01": "model.layers.1", "embeddings": "model.embed_tokens", "all": ""}.items():
        gradient = torch.nn.utils.get_total_norm([weight.grad for weight in before.get_submodule(path).parameters()])
        weight = torch.nn.utils.get_total_norm(list(after.get_submodule(path).parameters()))
        found = [charts[f"{kind}_norm/{name}"][0][1] for kind in ("gradient", "weight")]
        assert found == pytest.approx([gradient.item(), weight.item()], rel=1e-4)


sentences = st.lists(st.sampled_from(["a", "The", "cat,", "sat", "42", "\n"]), max_size=30).map(" ".join)


@given(sentences, sentences)
def test_rouge_agrees_with_googles_scorer(answer, reference):
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, answer)
    assert text_scores(["rouge"], [answer], [reference]) == pytest.approx(
        {name: s.fmeasure for name, s in expected.items()}
    )


def test_scores_of_chinese_text_and_of_lines():
    answer, reference = "今天天气很好GPU", "今天天气不好GPU"
    scores = text_scores(["rouge", "bleu", "exact_match"], [answer], [reference])
    bleu = sacrebleu.corpus_bleu([answer], [[reference]], tokenize="zh").score
    assert scores == pytest.approx({"rouge1": 6 / 7, "rouge2": 4 / 6, "rougeL": 6 / 7, "bleu": bleu, "exact_match": 0})
    assert text_scores(["f1"], ["a_b\n c_d \n\nc_d", ""], ["c_d\ne_f\ng_h", ""]) == {"f1": pytest.approx((0.4 + 1) / 2)}
