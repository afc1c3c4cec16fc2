"""Packs that run side by side give the same training as packs that run in turn."""

import os
import threading

import pytest
import torch
from support import tiny
from support.launch import metrics, read_rows, status, stop_after_two_steps, write_rows, zerotune
from support.reference import assert_exact

ROWS = tiny.awkward_rows()
TWO_THREADS = {"environment": {"OMP_NUM_THREADS": "2"}, "pack_tokens": 26}
IN_A_LANE = "a pack ran in a lane on 1 thread"


def watch_lanes():
    from zerotune.models import tiles
    from zerotune.objectives.base import Objective

    def score(*arguments):
        if threading.current_thread() is not threading.main_thread():
            os.write(2, f"a pack ran in a lane on {torch.get_num_threads()} thread\n".encode())
        return own(*arguments)

    own, Objective.score = Objective.score, score
    torch.set_num_threads(2)
    tiles.KEPT_PAIRS = 300  # The larger packs' scores are computed again in the backward pass.


def watch_lanes_and_stop():
    watch_lanes()
    stop_after_two_steps()


def fail_in_a_lane():
    from zerotune.models import fused

    def allocate_too_much(*arguments):
        return own(*arguments) if threading.current_thread() is threading.main_thread() else torch.empty(1 << 50)

    own, fused.lora_forward = fused.lora_forward, allocate_too_much
    torch.set_num_threads(2)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (1, 1), (2, 0), (2, 1)])
@pytest.mark.parametrize("method", ["lora", "all"])
def test_the_update_is_exact(tmp_path, llama, adapter, method, ranks, stage):
    options = {"train_type": method, "ranks": ranks, "zero_stage": stage, "prepare": watch_lanes} | TWO_THREADS
    result = assert_exact(tmp_path, adapter if method == "lora" else llama, ROWS, **options)
    assert IN_A_LANE in result.err and "2 packs at a time" in result.err


@pytest.mark.parametrize("changes", [{"zero_stage": 2}, {"gradient_checkpointing": True}])
def test_what_lanes_cannot_do_runs_in_turn(tmp_path, adapter, changes):
    assert "lane" not in assert_exact(tmp_path, adapter, ROWS, prepare=watch_lanes, **TWO_THREADS | changes).err.split()


@pytest.mark.parametrize(
    ("family", "dropout", "ranks", "has_lanes"),
    [("gpt2", {"attn_pdrop": 0.2}, 2, True), ("opt", {"dropout": 0.2}, 1, False)],
)
def test_a_resume_repeats_the_dropout(tmp_path, family, dropout, ranks, has_lanes):
    """OPT draws on torch's one stream itself."""
    options = {"model_name_or_path": tiny.write_model(tmp_path / "base", family, **dropout), "lora_dropout": 0.2}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", ROWS), "max_steps": 4, "ranks": ranks} | TWO_THREADS
    result = zerotune("train", **options, output_dir=tmp_path / "whole", prepare=watch_lanes).succeeded()
    assert (IN_A_LANE in result.err) == has_lanes
    for prepare, state in ((watch_lanes_and_stop, "stopped"), (watch_lanes, "finished")):
        zerotune("train", **options, output_dir=tmp_path / "parts", prepare=prepare).succeeded()
        assert status(tmp_path / "parts")["state"] == state
    first, second = ((tmp_path / name / "final/adapter_model.safetensors").read_bytes() for name in ("whole", "parts"))
    assert first == second


def test_evaluation_scores_the_same_and_leaves_dropout_on(tmp_path, adapter):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    options = {"model_name_or_path": adapter, "precision": "fp32", "eval_path": rows}
    results = [
        zerotune("eval", **options, json=True, **changes).succeeded()
        for changes in (TWO_THREADS | {"prepare": watch_lanes}, {"gradient_checkpointing": True})
    ]
    assert IN_A_LANE in results[0].err
    (ours,), (plain,) = (read_rows(result.out) for result in results)
    assert (ours["loss"], ours["accuracy"]) == pytest.approx((plain["loss"], plain["accuracy"]), rel=1e-5)

    options |= {"train_path": rows, "lora_dropout": 0.5, "max_steps": 2, "prepare": watch_lanes} | TWO_THREADS
    zerotune("train", **options, output_dir=tmp_path / "scored", eval_steps=1).succeeded()
    zerotune("train", **options | {"eval_path": None}, output_dir=tmp_path / "unscored").succeeded()
    assert metrics(tmp_path / "scored")[1]["loss"] == metrics(tmp_path / "unscored")[1]["loss"]


def test_running_out_of_memory_in_a_lane_ends_the_run_with_its_cause(job):
    result = zerotune("train", **job, **TWO_THREADS, prepare=fail_in_a_lane)
    assert result.statuses == [1] and "memory" in result.err and status(job["output_dir"])["state"] == "failed"
