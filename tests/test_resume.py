"""The same command goes on from the newest whole save, as if nothing had happened."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest
from safetensors.torch import load_file
from support import tiny
from support.launch import ROOT, Job, allow_fp16, board, metrics, status, stop_after_two_steps, write_rows, zerotune
from support.reference import EXACT, load, update_error, weights_of

KILLS = int(os.environ.get("ZEROTUNE_KILLS", 5))
ROWS = tiny.awkward_rows()


@pytest.fixture
def run(tmp_path, llama):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return EXACT | {"model_name_or_path": llama, "train_path": data, "output_dir": tmp_path / "out", "shuffle": True}


def saves(folder):
    return sorted(path.name for path in folder.glob("epoch-*"))


def final_bytes(folder):
    (path,) = (folder / "final").glob("*.safetensors")
    return path.read_bytes()


def without_time(folder):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics(folder)]


def forget_after(folder, step):
    """Leaves the folder as a kill before the next save would."""
    for path in [folder / "final", *(path for path in folder.glob("epoch-*") if int(path.name.split("-")[-1]) > step)]:
        shutil.rmtree(path)
    (folder / "status.json").unlink()


def test_killed_at_random_moments_it_ends_bit_for_bit_the_same(tmp_path, run):
    steps = 8 * KILLS
    run |= {"ranks": 2, "zero_stage": 2, "lora_dropout": 0.2, "max_steps": steps, "save_model_step": 2}
    run |= {"eval_path": run["train_path"], "eval_steps": 5, "save_total_limit": 3}
    zerotune("train", **run | {"output_dir": tmp_path / "unbroken"}).succeeded()
    chance, folder, cut_saves = random.Random(0), run["output_dir"], 0
    for kill in range(KILLS):
        job = Job("train", **run).wait_for_step(folder, 7 * kill + chance.randint(3, 7))
        deadline = time.monotonic() + (1 if kill % 2 else chance.uniform(0, 0.1))
        while time.monotonic() < deadline and not (kill % 2 and list(folder.glob(".partial-*epoch*"))):
            pass
        for process in job.processes[:: chance.choice([1, -1])]:
            process.kill()
        job.wait()
        cut_saves += bool(list(folder.glob(".partial-*")))
    assert "resume" in zerotune("train", **run).succeeded().err and cut_saves
    assert final_bytes(folder) == final_bytes(tmp_path / "unbroken")
    assert without_time(folder) == without_time(tmp_path / "unbroken")
    assert (folder / "eval.jsonl").read_text() == (tmp_path / "unbroken/eval.jsonl").read_text()
    assert [step for step, _ in board(folder)["train/loss"]] == list(range(1, steps + 1))
    assert len(saves(folder)) == 3 and not list(folder.glob(".partial-*"))


@pytest.mark.parametrize("method", ["lora", "all"])
def test_ranks_and_stage_may_change_at_every_resume(tmp_path, run, adapter, method):
    start = adapter if method == "lora" else run["model_name_or_path"]
    run |= {"model_name_or_path": start, "train_type": method, "layer_decay": 0.8, "max_steps": 10}
    run |= {"global_batch_size": None, "per_device_train_batch_size": 3}
    zerotune("train", **run | {"output_dir": tmp_path / "unbroken"}, ranks=2).succeeded()
    for ranks, stage in [(2, 2), (1, 3), (2, 0), (2, 3), (1, 2)]:
        zerotune("train", **run, ranks=ranks, zero_stage=stage, prepare=stop_after_two_steps).succeeded()
    weights = (weights_of(load(folder)) for folder in (start, tmp_path / "unbroken/final", tmp_path / "out/final"))
    assert update_error(*weights) < 1e-4
    assert [line["tokens"] for line in metrics(tmp_path / "out")] == [
        line["tokens"] for line in metrics(tmp_path / "unbroken")
    ]


@pytest.mark.parametrize(
    ("precision", "stage", "method"), [("fp16", 1, "lora"), ("bf16", 0, "freeze"), ("bf16", 3, "ptuning")]
)
def test_16_bit_runs_resume_bit_for_bit_with_their_loss_scale(tmp_path, run, precision, stage, method):
    (tmp_path / "ds.json").write_text('{"fp16": {"loss_scale_window": 2, "initial_scale_power": 4}}')
    run |= {"precision": precision, "zero_stage": stage, "train_type": method, "ds_file": tmp_path / "ds.json"}
    run |= {"max_steps": 6, "prepare": allow_fp16, "prefix_projection": True}
    folder = run["output_dir"]
    zerotune("train", **run).succeeded()
    expected = final_bytes(folder), without_time(folder)
    forget_after(folder, 3)
    assert "epoch-1-step-3" in zerotune("train", **run).succeeded().err
    assert (final_bytes(folder), without_time(folder)) == expected


def test_saves_load_as_they_are_and_only_two_keep_their_resume_state(run):
    folder = run["output_dir"]
    zerotune("train", **run, max_steps=5, save_model_step=2).succeeded()
    assert saves(folder) == ["epoch-1-step-2", "epoch-1-step-3", "epoch-2-step-4", "epoch-2-step-5"]
    assert [(folder / name / "resume").exists() for name in saves(folder)] == [False, False, True, True]
    assert any("lora_B" in name for name in weights_of(load(folder / "epoch-1-step-2")))
    assert all("lora_" in name for path in folder.rglob("*.safetensors") for name in load_file(path))
    assert not (folder / "final/resume").exists()


def test_a_finished_run_says_so_refuses_changes_and_trains_for_longer(tmp_path, run):
    run |= {"warmup_steps": None, "warmup_ratio": 0.5, "max_steps": 4}
    folder = run["output_dir"]
    zerotune("train", **run).succeeded()
    before = final_bytes(folder)
    assert "already finished" in zerotune("train", **run).succeeded().err
    changes = {
        "training data": {"train_path": write_rows(tmp_path / "fewer.jsonl", ROWS[1:])},
        "model's weights": {"model_name_or_path": tiny.write_model(tmp_path / "other")},
        "--global_batch_size was 6 and is now 5": {"global_batch_size": 5},
        "--learning_rate": {"learning_rate": 1e-5},
        "already past": {"max_steps": 2},
    }
    for words, change in changes.items():
        zerotune("train", **run | change).refused(words)
    assert final_bytes(folder) == before and status(folder)["state"] == "finished"

    result = zerotune("train", **run | {"max_steps": 8}).succeeded()
    assert "learning rate is 0.00667 in place of 0" in result.err
    assert [line["lr"] for line in metrics(folder)] == pytest.approx(
        [0, 0.005, 0.01, 0.005, *(n / 600 for n in (4, 3, 2, 1))]
    )
    assert final_bytes(folder) != before


@pytest.mark.parametrize("name", ["resume/rank-00000-0.safetensors", "resume/state.json"])
def test_a_truncated_file_costs_the_steps_since_the_save_before(run, name):
    run |= {"max_steps": 5, "save_model_step": 2}
    folder = run["output_dir"]
    zerotune("train", **run).succeeded()
    expected = final_bytes(folder), without_time(folder)
    forget_after(folder, 5)
    os.truncate(folder / "epoch-2-step-5" / name, 100)
    result = zerotune("train", **run).succeeded()
    assert f"{name} is missing or cut short" in result.err and f"from {folder}/epoch-2-step-4" in result.err
    assert (final_bytes(folder), without_time(folder)) == expected


def fill_disk_of_rank_1():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_write_that_fails_leaves_the_last_save_whole(run):
    run |= {"max_steps": 30, "ranks": 2, "save_total_limit": 1}
    folder = run["output_dir"]
    zerotune("train", **run, prepare=stop_after_two_steps).succeeded()
    zerotune("train", **run, prepare=fill_disk_of_rank_1).refused("Cannot write", "same command", status=1)
    assert saves(folder) == ["epoch-1-step-2"] and not list(folder.glob(".partial-*"))
    assert status(folder)["state"] == "failed"
    zerotune("train", **run).succeeded()
    assert [line["step"] for line in metrics(folder)] == list(range(1, 31)) and saves(folder) == ["epoch-10-step-30"]


def test_two_jobs_cannot_share_a_folder_and_a_killed_one_blocks_nobody(run):
    run["max_steps"] = 10**6
    folder = run["output_dir"]
    first = Job("train", **run).wait_for_step(folder, 4)
    zerotune("train", **run).refused("Another job")
    assert zerotune("status", output_dir=folder).out == "running\n"
    first.processes[0].kill()
    first.wait()
    assert zerotune("status", output_dir=folder).out.startswith("killed")
    zerotune("train", **run, prepare=stop_after_two_steps).succeeded()


def test_a_save_in_format_1_still_resumes(tmp_path):
    """The folder was written once, by two ranks at stage 2, and is never to be made anew."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/resume-format-1", tmp_path / "copy")
    options = json.loads((fixture / "options.json").read_text())
    options |= {"model_name_or_path": fixture / "model", "train_path": fixture / "rows.jsonl"}
    assert "epoch-1-step-2" in zerotune("train", **options, output_dir=fixture / "run").succeeded().err
    zerotune("train", **options, output_dir=tmp_path / "anew").succeeded()
    folders = (fixture / "model", tmp_path / "anew/final", fixture / "run/final")
    assert update_error(*(weights_of(load(folder)) for folder in folders)) < 1e-3


def test_a_round_robin_save_in_format_1_resumes_as_it_was_written(tmp_path):
    """Its slices were named in the wrong order. It too is never to be made anew."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/resume-format-1", tmp_path / "copy")
    options = json.loads((fixture / "options.json").read_text())
    options |= {"model_name_or_path": fixture / "model", "train_path": fixture / "rows.jsonl"}
    zerotune("train", **options, output_dir=tmp_path / "anew").succeeded()
    options |= {"output_dir": fixture / "round-robin-run", "ds_file": ROOT / "tests/fixtures/ds_files/round-robin.json"}
    zerotune("train", **options).refused("2 ranks with round_robin_gradients")
    assert "epoch-1-step-2" in zerotune("train", **options, ranks=2).succeeded().err
    folders = (fixture / "model", tmp_path / "anew/final", fixture / "round-robin-run/final")
    assert update_error(*(weights_of(load(folder)) for folder in folders)) < 1e-3


def always_overdue():
    from zerotune.engine.saver import Saver

    Saver.is_overdue = lambda _: os.environ["RANK"] == "1"


def test_spare_saves_cover_long_gaps_and_do_not_pile_up(run):
    zerotune("train", **run, ranks=2, max_steps=8, prepare=always_overdue).succeeded()
    assert saves(run["output_dir"]) == ["epoch-1-step-3", "epoch-2-step-6", "epoch-3-step-7", "epoch-3-step-8"]
