"""Each objective's loss and update equal a plain computation with transformers."""

import json
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
from support import tiny
from support.launch import ROOT, board, metrics, read_rows, stop_after_two_steps, write_rows, zerotune
from support.reference import BATCH, EXACT, assert_same_training, load, train_plainly, update_error, weights_of
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining, AutoModelForSeq2SeqLM, AutoTokenizer

from zerotune.config.ds_file import run_options
from zerotune.data.examples import Sequence
from zerotune.data.steps import Step, seed_from
from zerotune.objectives.masked import MaskedObjective

CHANCE = random.Random(0)


def words(count):
    return " ".join(CHANCE.choices(["the", "sky", "is", "blue.", "a", "fruit", "name", "apple"], k=count))


PAIRS = [{"prompt": words(1 + n % 7), "completion": words(1 + n * 5 % 6)} for n in range(13)]
TEXTS = [{"text": words(3 + n % 6)} for n in range(13)]
PREFERENCES = [
    {"prompt": words(2 + n % 3), "chosen": "the " + words(3), "rejected": "the " + words(1 + n % 5)} for n in range(13)
]


def train(tmp_path, folder, rows, **options):
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return zerotune(
        "train", model_name_or_path=folder, train_path=data, output_dir=tmp_path / "out", **EXACT | options
    ).succeeded()


@pytest.mark.parametrize(
    ("model_type", "method", "ranks", "stage"),
    [("t5", "all", 1, 1), ("t5", "lora", 2, 3), ("mt5", "all", 2, 2), ("bart", "all", 2, 3), ("marian", "lora", 1, 1)],
)
def test_sequence_to_sequence(tmp_path, model_type, method, ranks, stage):
    base = tiny.write_translator(tmp_path / "base", model_type)
    folder = base if method == "all" else tiny.write_adapter(tmp_path / "adapter", base, auto=AutoModelForSeq2SeqLM)
    tokenizer = AutoTokenizer.from_pretrained(base)
    options = {"train_type": method, "ranks": ranks, "zero_stage": stage, "gradient_checkpointing": stage == 3}
    result = train(
        tmp_path, folder, PAIRS, **options, test_path=tmp_path / "rows.jsonl", eval_metrics="bleu", max_new_tokens=4
    )
    assert "head on labels only" in result.err and "fallback" not in result.err

    def loss_of(model, batch):
        rows = [tokenizer([row["prompt"]], text_target=[row["completion"]], return_tensors="pt") for row in batch]
        return sum(model(**row).loss * row["labels"].numel() for row in rows) / sum(
            row["labels"].numel() for row in rows
        )

    model = load(folder, AutoModelForSeq2SeqLM)
    assert_same_training(model, PAIRS, tmp_path / "out", auto=AutoModelForSeq2SeqLM, loss_of=loss_of)
    prompt = tokenizer([PAIRS[0]["prompt"]], return_tensors="pt")
    answer = tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=4)[0], skip_special_tokens=True)
    assert (
        read_rows((tmp_path / "out/predictions/test-rows-step-3.jsonl").read_text())[0]["prediction"] == answer.strip()
    )


def masked_rows(model, tokenizer, texts, seed):
    """The masks are ours; their statistics are tested below."""
    options, _ = run_options({"model_name_or_path": "any", "max_len": 512}, print)
    examples = [
        [Sequence(*[np.array(tokenizer.encode(row["text"], add_special_tokens=False), np.int32)] * 2)] for row in texts
    ]
    return MaskedObjective(model, tokenizer, options).units(Step(examples, np.zeros(len(texts), int)), seed)


@pytest.mark.parametrize(
    ("model_type", "has_pairs", "ranks", "stage"),
    [("bert", True, 1, 1), ("bert", True, 2, 3), ("bert", False, 2, 2), ("roberta", False, 1, 1)],
)
def test_masked_language_models(tmp_path, model_type, has_pairs, ranks, stage):
    auto = AutoModelForPreTraining if has_pairs else AutoModelForMaskedLM
    folder = tiny.write_encoder(tmp_path / "base", model_type, auto)
    disabled = model_type == "bert" and not has_pairs
    result = train(tmp_path, folder, TEXTS, train_type="all", ranks=ranks, zero_stage=stage, disable_nsp=disabled)
    assert "padding-free" in result.err and "fallback" not in result.err
    tokenizer, steps = AutoTokenizer.from_pretrained(folder), iter(range(1, 4))

    def loss_of(model, batch):
        units = masked_rows(model, tokenizer, batch, seed_from(1234, "units", next(steps)))
        rows = [[torch.tensor(part).long() for part in unit.sequences[0]] for unit in units]
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(part, True, filler)
            for part, filler in zip(zip(*rows, strict=True), (0, -100), strict=True)
        )
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row[0]) for row in rows])[:, None]
        inputs = {"input_ids": ids, "labels": labels, "attention_mask": mask}
        if has_pairs:
            first_lengths, is_foreign, _ = torch.tensor([unit.facts for unit in units]).long().T
            inputs |= {
                "token_type_ids": (torch.arange(ids.shape[1]) >= first_lengths[:, None]).long(),
                "next_sentence_label": is_foreign,
            }
        else:  # A random replacement may be the padding token, at which RoBERTa would stop counting.
            inputs["position_ids"] = torch.arange(ids.shape[1])[None] + (model_type == "roberta")
        return model(**inputs).loss

    assert_same_training(load(folder, auto), TEXTS, tmp_path / "out", auto=auto, loss_of=loss_of)


def test_masks_and_pairs_follow_berts_recipe(tmp_path):
    folder = tiny.write_encoder(tmp_path)
    model, tokenizer = load(folder, AutoModelForPreTraining), AutoTokenizer.from_pretrained(folder)
    texts = [{"text": f"{letter * 60}. {letter * 38}."} for letter in "abcdefghijklmnopqrstuvwxyz" * 12]
    units, fates = masked_rows(model, tokenizer, texts, seed=1), Counter()
    for unit in units:
        ids, labels = unit.sequences[0]
        original = np.where(labels == -100, ids, labels)
        assert (
            original[[0, 62, -1]].tolist() == [2, 3, 3] and (labels[[0, 62, -1]] == -100).all() and unit.facts[0] == 63
        )
        assert unit.facts[1] or original[1] == original[63]
        fates.update(np.where(ids == 4, "hidden", np.where(ids == labels, "kept", "swapped"))[labels != -100].tolist())
    assert fates.total() == 15 * len(units)
    assert [fates[fate] / fates.total() for fate in ("hidden", "kept", "swapped")] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.02
    )
    assert np.mean([unit.facts[1] for unit in units]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(("method", "ranks", "stage"), [("lora", 1, 1), ("lora", 2, 2), ("all", 2, 3)])
def test_preferences(tmp_path, llama, adapter, method, ranks, stage):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer
    from trl.trainer.dpo_trainer import add_fused_lm_head

    folder = adapter if method == "lora" else llama
    options = {
        "train_type": method,
        "ranks": ranks,
        "zero_stage": stage,
        "dpo_beta": 0.3,
        "test_path": tmp_path / "rows.jsonl",
    }
    train(tmp_path, folder, PREFERENCES, **options, max_steps=1, decay_steps=3)
    assert "Measuring" not in train(tmp_path, folder, PREFERENCES, **options, decay_steps=3).err
    assert all(line["computed_tokens"] < 0.8 * line["tokens"] for line in metrics(tmp_path / "out"))

    shown = zerotune("inspect", model_name_or_path=folder, train_path=tmp_path / "rows.jsonl", json=True).succeeded()
    sequences, pairs = read_rows(shown.out), []
    for chosen, rejected in zip(sequences[::2], sequences[1::2], strict=True):
        split = chosen["labels"].count(-100)
        pairs.append(
            {
                "prompt_ids": chosen["input_ids"][:split],
                "chosen_ids": chosen["input_ids"][split:],
                "rejected_ids": rejected["input_ids"][split:],
            }
        )
    config = DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, report_to="none")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    trainer = DPOTrainer(
        load(llama), load(llama), config, train_dataset=Dataset.from_list(PREFERENCES), processing_class=tokenizer
    )
    trainer.ref_model, model = load(folder).eval(), load(folder)
    for either in (model, trainer.ref_model):  # as the trainer does to the models that it is made with
        add_fused_lm_head(
            either.get_base_model() if method == "lora" else either,
            outputs=("log_probs", "entropy", "mean_logits", "is_top1"),
        )

    def loss_of(model, batch):
        return trainer.compute_loss(model, trainer.data_collator(batch))

    assert_same_training(model, pairs, tmp_path / "out", loss_of=loss_of)
    scoring = {
        "model_name_or_path": tmp_path / "out",
        "eval_path": tmp_path / "rows.jsonl",
        "precision": "fp32",
        "dpo_beta": 0.3,
    }
    found = [
        read_rows(text)[-1]["loss"]
        for text in ((tmp_path / "out/eval.jsonl").read_text(), zerotune("eval", **scoring, json=True).succeeded().out)
    ]
    assert found == pytest.approx([loss_of(model, pairs).item()] * 2, rel=1e-3)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3)])
def test_from_scratch(tmp_path, llama, ranks, stage):
    config = tmp_path / "small.json"
    config.write_text('{"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}')
    options = {"from_scratch": True, "tokenizer_name": llama, "max_len": 40, "ranks": ranks, "zero_stage": stage}
    (tmp_path / "start").mkdir()
    train(tmp_path / "start", config, TEXTS, **options, learning_rate=0)
    train(tmp_path, config, TEXTS, **options)
    model, tokenizer = load(tmp_path / "start/out/final"), AutoTokenizer.from_pretrained(llama)
    sizes = model.config.intermediate_size, model.config.max_position_embeddings, model.config.vocab_size
    assert sizes == (64, 40, len(tokenizer))
    assert model.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.2)
    rows = [dict.fromkeys(("input_ids", "labels"), [*tokenizer.encode(row["text"]), 2]) for row in TEXTS]
    assert_same_training(model, rows, tmp_path / "out")


def test_a_masked_model_from_scratch_with_a_vocabulary_file(tmp_path):
    config, vocabulary = tmp_path / "bert.json", tmp_path / "words.txt"
    config.write_text('{"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}')
    vocabulary.write_text("\ufeff" + "\r\n".join(tiny.WORDS) + "\r\n")
    train(tmp_path, config, TEXTS, from_scratch=True, vocab_file=vocabulary, max_len=64, num_train_epochs=8)
    losses = [line["loss"] for line in metrics(tmp_path / "out") if line["examples"] == BATCH]
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])
    assert load(tmp_path / "out/final", AutoModelForMaskedLM).config.vocab_size == len(tiny.WORDS)
    assert AutoTokenizer.from_pretrained(tmp_path / "out/final").tokenize("Ab.") == ["a", "##b", "."]


@pytest.mark.parametrize("ranks", [1, 2])
def test_lora_on_four_bits_and_its_export(tmp_path, ranks):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    base = tiny.write_model(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    adapter, rows = tiny.write_adapter(tmp_path / "adapter", base), tiny.awkward_rows()
    train(tmp_path, adapter, rows, load_in_4bit=True, ranks=ranks, zero_stage=ranks)
    model = load(adapter)
    for name, weight in model.named_parameters():
        if "base_layer" in name:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    rounded = weights_of(model)

    def trained():
        found = load(tmp_path / "out/final")
        found.load_state_dict({name: weight for name, weight in rounded.items() if "base_layer" in name}, strict=False)
        return found

    train_plainly(model, rows)
    assert update_error(rounded, weights_of(model), weights_of(trained())) < 1e-4
    zerotune(
        "export", model_name_or_path=tmp_path / "out", output_dir=tmp_path / "merged", save_dtype="fp32"
    ).succeeded()
    ids = torch.tensor([rows[0]["input_ids"]])
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, model(input_ids=ids).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples").glob("*.yaml")))
def test_the_example_configs_run(tmp_path, llama, name):
    stand_ins = {
        "translation": lambda: {"model_name_or_path": tiny.write_translator(tmp_path / "base", "t5")},
        "masked": lambda: {"model_name_or_path": tiny.write_encoder(tmp_path / "base")},
        "from_scratch": lambda: {"tokenizer_name": llama},
    }
    options = stand_ins.get(name, lambda: {"model_name_or_path": llama})()
    zerotune(
        "train",
        prepare=enter_checkout,
        config=f"examples/{name}.yaml",
        output_dir=tmp_path / "out",
        max_steps=2,
        **options,
    ).succeeded()
    assert [line["loss"] > 0 for line in metrics(tmp_path / "out")] == [True, True]


def enter_checkout():
    os.chdir(ROOT)


@pytest.mark.parametrize("objective", ["causal", "seq2seq", "masked", "dpo"])
def test_each_objective_plans_mixes_shards_evaluates_and_resumes_exactly(tmp_path, llama, objective):
    writers = {
        "seq2seq": lambda: tiny.write_translator(tmp_path / "base", "t5"),
        "masked": lambda: tiny.write_encoder(tmp_path / "base"),
    }
    rows = {"masked": TEXTS, "dpo": PREFERENCES}.get(objective, PAIRS)
    options = {"model_name_or_path": writers.get(objective, lambda: llama)(), "precision": "fp32"}
    first, second = write_rows(tmp_path / "a.jsonl", rows[:9]), write_rows(tmp_path / "b.jsonl", rows[9:])
    zerotune("shard", **options, train_path=first, shard_size=4, output_dir=tmp_path / "shards").succeeded()
    options |= {"metadata_file": next((tmp_path / "shards").rglob("*.json")), "train_path": second, "eval_path": second}
    options |= {"mix_probabilities": [0.25, 0.75], "global_batch_size": 4, "max_steps": 4, "learning_rate": 0.01}
    planned = json.loads(zerotune("plan", **options, json=True).succeeded().out)
    assert [source["probability"] for source in planned["sources"]] == [0.25, 0.75]

    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    zerotune("train", **options, ranks=2, output_dir=unbroken).succeeded()
    for _ in range(3):  # It stops after steps 2 and 4, the second time before its last evaluation.
        zerotune("train", **options, ranks=2, output_dir=broken, prepare=stop_after_two_steps).succeeded()
    for name in ("final/adapter_model.safetensors", "eval.jsonl"):
        assert (broken / name).read_bytes() == (unbroken / name).read_bytes()
    charts = board(broken)
    assert charts["source_share/b"][:3] == [(1, 0.25), (2, 0.25), (3, 0.25)] and len(charts["source_loss/b"]) == 3
