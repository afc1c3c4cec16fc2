"""Every command takes the weights that the user meant, and nothing that a user wants is deleted."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.launch import read_rows, status, stop_after_two_steps, write_rows, zerotune
from support.reference import load

PAIRS = [{"prompt": f"Say {n}", "chosen": f"It is {n}.", "rejected": "No."} for n in range(8)]


def evaluations(folder, split="eval"):
    return [line for line in read_rows((folder / "eval.jsonl").read_text()) if line["split"] == split]


def loss_of(**options):
    return read_rows(zerotune("eval", **options, json=True).succeeded().out)[0]["loss"]


def saves(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("epoch-*"))


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture
def overfitting(tmp_path, job):
    """Its best save is an early one."""
    chance = random.Random(0)
    rows = [{"instruction": "What is 1 and 1?", "output": "It is " + "".join(chance.sample("qzxwkj", 6))}] * 4
    job |= {"eval_path": write_rows(tmp_path / "other.jsonl", rows), "eval_steps": 2, "best_metric": "loss"}
    return job | {"train_type": "all", "learning_rate": 0.02, "warmup_steps": 0, "max_steps": 16}


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 3)])
def test_a_run_stands_for_its_best_save(tmp_path, overfitting, ranks, stage):
    folder, rows = overfitting["output_dir"], overfitting["eval_path"]
    zerotune("train", **overfitting, test_path=rows, ranks=ranks, zero_stage=stage).succeeded()
    best, last = min(evaluations(folder)[1:], key=lambda line: line["loss"]), evaluations(folder)[-1]
    (test,) = evaluations(folder, "test")
    assert best["step"] < 12 and (test["step"], test["loss"]) == (best["step"], pytest.approx(best["loss"]))
    for name, line in (("", best), ("final", last)):
        found = loss_of(model_name_or_path=folder / name, eval_path=rows, precision="fp32")
        assert found == pytest.approx(line["loss"], rel=1e-5)
    for command, more in (
        ("export", {"output_dir": tmp_path / "copy", "save_dtype": "fp32"}),
        ("generate", {"prompt": "Hi"}),
    ):
        result = zerotune(command, model_name_or_path=folder, **more).succeeded()
        assert f"Weights: {(folder / 'best').resolve()} (its run's best save)" in result.err
    torch.testing.assert_close(
        *(load_file(path / "model.safetensors") for path in (tmp_path / "copy", folder / "best"))
    )


@pytest.mark.parametrize("change", ["another set", "no criterion"])
def test_the_best_save_outlives_its_criterion(overfitting, change):
    folder = overfitting["output_dir"]
    zerotune("train", **overfitting, save_total_limit=1).succeeded()
    best = (folder / "best").resolve()
    overfitting |= {"eval_path": overfitting["train_path"]} if change == "another set" else {"best_metric": None}
    zerotune("train", **overfitting | {"max_steps": 24}, save_total_limit=1).succeeded()
    assert load(best) and load(folder / "best")
    assert ((folder / "best").resolve() == best) == (change == "no criterion")


def test_a_run_that_was_extended_and_stopped_has_no_result(job):
    folder = job["output_dir"]
    zerotune("train", **job, max_steps=3).succeeded()
    zerotune("train", **job, max_steps=9, prepare=stop_after_two_steps).succeeded()
    zerotune("generate", model_name_or_path=folder, prompt="Hi").refused("not finished", folder / "epoch-2-step-4")


def test_many_epochs_keep_few_saves_and_plan_knows_their_size(job):
    job |= {"global_batch_size": 16, "max_steps": 60}
    zerotune("train", **job).succeeded()
    assert saves(job["output_dir"]) == [12, 24, 36, 48, 59, 60]
    plan = json.loads(zerotune("plan", **job, json=True).succeeded().out)
    size = sum(path.stat().st_size for path in job["output_dir"].rglob("*.safetensors"))
    assert plan["kept_saves"] == 5 and size < plan["disk_bytes"] < 1.5 * size
    assert json.loads(zerotune("plan", **job, save_model_step=8, json=True).out)["kept_saves"] == 10


def test_eval_of_a_run_from_scratch_scores_what_it_trained(job):
    folder = job["output_dir"]
    zerotune("train", **job, from_scratch=True, eval_path=job["train_path"], learning_rate=0.01).succeeded()
    for named in (None, folder):
        found = loss_of(config=folder / "config.yaml", model_name_or_path=named)
        assert found == pytest.approx(evaluations(folder)[-1]["loss"], rel=1e-5)
    zerotune("eval", **job | {"output_dir": None}, from_scratch=True, eval_path=job["train_path"]).refused("random")


@pytest.mark.parametrize(
    "method", [{"load_in_4bit": True}, {"train_type": "ptuning", "seed": 5}, {"train_type": "all"}]
)
def test_eval_of_preference_tuning_gives_trainings_figure_after_a_move(tmp_path, method):
    base = tiny.write_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(), hidden_size=64, intermediate_size=64)
    pairs, folder = write_rows(tmp_path / "pairs.jsonl", PAIRS), tmp_path / "out"
    options = {"eval_path": pairs, "precision": "fp32"}
    training = {"train_path": pairs, "output_dir": folder, "dpo_beta": 0.3, "max_steps": 2} | method
    zerotune("train", model_name_or_path=base, **options, **training).succeeded()
    options |= {"model_name_or_path": folder}
    moved = shutil.move(base, tmp_path / "moved")
    if method.get("train_type") == "all":
        zerotune("eval", **options).refused("began with", base, "--reference_model")
        tiny.write_model(base, hidden_size=64)
        zerotune("eval", **options).refused("no longer", "--reference_model")
    options["reference_model" if method.get("train_type") == "all" else "base_model"] = moved
    assert loss_of(**options) == pytest.approx(evaluations(folder)[-1]["loss"], rel=1e-4)


def test_eval_saves_its_predictions_and_training_may_follow(job):
    job |= {"eval_path": job["train_path"], "eval_metrics": "exact_match", "max_new_tokens": 2}
    zerotune("eval", **job).succeeded()
    (path,) = (job["output_dir"] / "predictions").iterdir()
    zerotune("train", **job).succeeded()
    assert [row["reference"] for row in read_rows(path.read_text())] == [f"It is {2 * n}." for n in range(10)]


def test_an_output_on_the_hub_keeps_its_system_prompt(tmp_path, job):
    zerotune("train", **job, train_type="all", system_prompt="Be brief.").succeeded()
    repository, commit = tmp_path / "hub/models--someone--tuned", "0" * 40
    shutil.copytree(job["output_dir"] / "final", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {
        "train_path": job["train_path"],
        "prepare": use_the_hub_cache,
        "environment": {"HUB": str(tmp_path / "hub")},
    }
    assert "Be brief." in zerotune("inspect", model_name_or_path="someone/tuned", **options).succeeded().out


def use_the_hub_cache():
    import os

    from huggingface_hub import constants

    constants.HF_HUB_CACHE = os.environ["HUB"]


@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_base_that_differs_in_one_weight_is_refused(tmp_path, job, name):
    job["model_name_or_path"] = base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    zerotune("train", **job, prepare=stop_after_two_steps).succeeded()
    weights = load_file(base / "model.safetensors")
    weights[name][17] += 0.5
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    zerotune("train", **job, ranks=2).refused("model's weights has changed")
    zerotune("generate", model_name_or_path=job["output_dir"] / "epoch-1-step-2", prompt="Hi").refused(
        "is not the base"
    )


def test_a_widened_base_is_the_same_base(tmp_path, job):
    narrow = load(job["model_name_or_path"]).half()
    job["model_name_or_path"] = base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    narrow.save_pretrained(base)
    zerotune("train", **job, prepare=stop_after_two_steps).succeeded()
    narrow.float().save_pretrained(base)
    zerotune("train", **job, ranks=2).succeeded()
    assert status(job["output_dir"])["state"] == "finished"


def test_a_changed_config_is_refused_on_resume(tmp_path, job):
    job["model_name_or_path"] = base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    zerotune("train", **job, prepare=stop_after_two_steps).succeeded()
    change_config(base, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    zerotune("train", **job).refused("rope_parameters.rope_theta was 10000.0 and is now 500.0")


@pytest.mark.parametrize(
    ("change", "name"), [({"num_hidden_layers": 1}, "layers.1."), ({"attention_bias": False}, "_proj.bias")]
)
def test_a_config_that_leaves_weights_out_is_refused(tmp_path, job, change, name):
    base = tiny.write_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(), attention_bias=True)
    change_config(base, **change)
    zerotune("train", **job | {"model_name_or_path": base}).refused(name, "does not describe")


@pytest.mark.parametrize(
    "change", [{"hidden_size": "big"}, {"num_attention_heads": 0}, {"hidden_act": "none"}, {"vocab_size": -1}]
)
def test_an_invalid_config_gives_one_error(tmp_path, job, change):
    change_config(base := shutil.copytree(job["model_name_or_path"], tmp_path / "base"), **change)
    zerotune("train", **job | {"model_name_or_path": base}).refused(base)
    zerotune("export", model_name_or_path=base, output_dir=tmp_path / "copy").refused(base)


@pytest.mark.parametrize(("rate", "steps"), [(1e39, 2), (1e30, 1), (1e30, 9)])
def test_a_diverged_model_is_no_result(job, rate, steps):
    zerotune("train", **job, learning_rate=rate, max_steps=steps, save_model_step=1).refused("diverged", status=1)
    folder = job["output_dir"]
    assert status(folder)["state"] == "failed" and not (folder / "final").exists() and saves(folder) in ([], [1])
    assert all(
        weight.isfinite().all() for path in folder.glob("*/*.safetensors") for weight in load_file(path).values()
    )


def test_options_without_effect_are_named(job):
    idle = {"freeze_module_name": "mlp", "pre_seq_len": 4, "dpo_beta": 0.5, "power": 2, "max_new_tokens": 3}
    lines = zerotune("train", **job, **idle, lora_dim=4).succeeded().err.splitlines()
    assert {line.split()[1][2:] for line in lines if "has no effect" in line} == idle.keys()
    assert "--lora_dim has no effect" in zerotune("plan", **job, train_type="all", lora_dim=4).out
