"""Flags, YAML and DeepSpeed files, and the errors that users meet."""

import json
import re
import sys

import pytest
from support.launch import ROOT, metrics, shell, zerotune

from zerotune.cli import COMMANDS
from zerotune.config.ds_file import presets, run_options
from zerotune.config.options import RunOptions
from zerotune.config.parsing import parse
from zerotune.config.values import options_of
from zerotune.errors import UserError


def read(*argv, say=print):
    return run_options(parse(["--model_name_or_path", "any", *map(str, argv)], "train", "", RunOptions), say)[0]


def test_a_flag_beats_the_yaml_file_wherever_it_stands(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(
        "\ufeffSeed: 1\r\nmax_steps: 1e3\r\nlearning_rate: 1e-4\r\nsystem_prompt: no\r\nwarmup_steps: 5\r\n".encode()
    )
    options = read("--seed", 2, "--config", path, "--warmup_ratio", 0.1, "--is_skip", "--shuffle", "False")
    assert (options.batch.seed, options.batch.max_steps, options.optimizer.learning_rate) == (2, 1000, 1e-4)
    assert (options.data.system_prompt, options.schedule.warmup_steps) == ("no", None)
    assert options.data.is_skip and not options.batch.shuffle


def test_a_ds_file_beats_our_defaults_and_a_flag_beats_it(tmp_path):
    path, said = tmp_path / "ds.json", []
    optimizer = {"type": "AdamW", "params": {"lr": 0.5, "betas": "auto", "weight_decay": 0.2, "eps": "auto"}}
    path.write_text(json.dumps({"zero_optimization": {"stage": 3}, "optimizer": optimizer}))
    options = read("--ds_file", path, "--learning_rate", 0.1, say=said.append)
    assert (options.engine.zero_stage, options.optimizer.learning_rate) == (3, 0.1)
    assert (options.optimizer.weight_decay, options.optimizer.adam_beta2) == (0.2, 0.999)
    assert said == [f"--learning_rate 0.1 beats the value 0.5 in {path}."]


@pytest.mark.parametrize("name", presets())
def test_presets(name):
    engine = read("--ds_file", name).engine
    assert (f"zero{engine.zero_stage}" + "_offload" * engine.offload) == name


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("2:30", 150), ("1-00:00:01", 86401)])
def test_lengths_of_time(text, seconds):
    assert read("--time_limit", text).output.time_limit == seconds


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--learning-rate 1", "Did you mean --learning_rate"),
        ("--train_type lroa", "Did you mean lora"),
        ("--max_steps 0", "at least 1"),
        ("--max_steps 1.5", "whole number"),
        ("--learning_rate nan", "must be a number"),
        ("--time_limit soon", "length of time"),
        ("--ds_file zero4", "neither a file nor a preset"),
        ("--load_in_4bit --ds_file zero3", "ZeRO-3 cannot shard"),
        ("--from_scratch --train_type lora", "random weights frozen"),
    ],
)
def test_impossible_options(argv, words):
    with pytest.raises(UserError, match=words):
        read(*argv.split())


@pytest.mark.parametrize(
    ("text", "words"), [("seed: 1\nseed: 2", "line 2: seed is set twice"), ("sead: 1", "Did you mean seed")]
)
def test_mistakes_in_yaml(tmp_path, text, words):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        read("--config", tmp_path / "run.yaml")


MISTAKES = {
    "missing.jsonl": lambda _: {"train_path": "/no/such/missing.jsonl"},
    "line 11": lambda path: path.write_text(path.read_text() + '{"instruction": \n') and {},
    "question_text": lambda _: {"prompt_key": "question_text"},
    "--lora_dropout": lambda _: {"lora_dropout": 2},
    "Did you mean q_proj": lambda _: {"lora_module_name": "qproj"},
    "layers.9.": lambda _: {"train_type": "freeze", "freeze_module_name": "layers.9."},
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_gives_one_error_and_status_2_on_every_rank(job, words, ranks):
    zerotune("train", ranks=ranks, **job | MISTAKES[words](job["train_path"])).refused(words)


def test_other_work_in_the_output_dir_is_left_alone(job):
    job["output_dir"].mkdir()
    (job["output_dir"] / "config.yaml").write_text("mine")
    zerotune("train", ranks=2, **job).refused("other work")
    assert [(path.name, path.read_text()) for path in job["output_dir"].iterdir()] == [("config.yaml", "mine")]


def test_a_runs_config_repeats_it(tmp_path, job):
    zerotune("train", **job, lora_dropout=0.1, num_train_epochs=1.5, time_limit="2h").succeeded()
    zerotune("train", config=job["output_dir"] / "config.yaml", output_dir=tmp_path / "again").succeeded()
    first, second = ([line["loss"] for line in metrics(folder)] for folder in (job["output_dir"], tmp_path / "again"))
    assert first == second and len(first) == 5


def test_help_and_option_errors_need_no_heavy_library():
    script = """import sys, zerotune.cli
zerotune.cli.main(["--help"]), zerotune.cli.main(["train", "--sead", "1"])
print({"torch", "numpy"} & {*sys.modules})"""
    assert shell(sys.executable, "-c", script).out.endswith("set()\n")


def test_the_options_page_is_current():
    assert shell(sys.executable, ROOT / "scripts/options_page.py").out == (ROOT / "docs/options.md").read_text()


def test_the_docs_name_only_options_that_exist():
    known = options_of(*(holder for _, holders in COMMANDS.values() for holder in holders)).keys() | {
        "config",
        "help",
        "local_rank",
    }
    pages = [
        ROOT / "README.md",
        *(page for page in (ROOT / "docs").glob("*.md") if page.stem not in ("cluster", "speed")),
    ]
    named = {name for page in pages for name in re.findall(r"(?<![\w-])--([a-z]\w+)", page.read_text())}
    assert named - known == {"logdir", "num_gpus"}
