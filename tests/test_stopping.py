"""A run saves and stops when it must, and ends promptly when it fails."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
from support.launch import COMMANDS, ROOT, Job, allow_fp16, flags, free_port, metrics, status, zerotune
from support.reference import load, weights_of

ENDLESS = {"max_steps": 10**6}


def assert_stopped_and_saved(folder, words, requeue):
    last = metrics(folder)[-1]
    assert status(folder).items() >= {"state": "stopped", "step": last["step"], "requeue": requeue}.items()
    assert words in status(folder)["message"]
    assert (folder / f"epoch-{last['epoch']}-step-{last['step']}/resume/state.json").exists()
    assert not (folder / "final").exists()


@pytest.mark.parametrize("cause", ["SIGTERM", "SIGUSR1", "STOP"])
def test_a_signal_to_one_rank_or_a_stop_file_stops_all(job, cause):
    folder = job["output_dir"]
    running = Job("train", ranks=2, **job | ENDLESS).wait_for_step(folder, 2)
    if cause == "STOP":
        (folder / "STOP").touch()
    else:
        os.kill(running.processes[1].pid, getattr(signal, cause))
    running.wait().succeeded()
    assert_stopped_and_saved(folder, cause, requeue=cause == "SIGUSR1")
    assert not (folder / "STOP").exists()


def test_a_time_limit(job):
    zerotune("train", **job | ENDLESS, time_limit="0:06").succeeded()
    assert_stopped_and_saved(job["output_dir"], "--time_limit", requeue=True)
    assert zerotune("status", **job).out.startswith("stopped, wants more time:")


def test_ranks_save_when_their_launcher_is_gone(job):
    folder = job["output_dir"]
    command = [COMMANDS / "deepspeed", "--num_accelerators=1", f"--master_port={free_port()}", ROOT / "launch/train.py"]
    with subprocess.Popen(
        [*command, *flags(**job | ENDLESS)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as launcher:
        while not (folder / "metrics.jsonl").exists():
            assert launcher.poll() is None
            time.sleep(0.05)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    deadline = time.monotonic() + 60
    while status(folder)["state"] == "running" and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in psutil.wait_procs(family, timeout=3)[1]:
        process.kill()
    assert_stopped_and_saved(folder, "launcher", requeue=False)


def spoil(damage, steps):
    """Passes the loss of rank 1's chosen steps through `damage`."""
    from zerotune.engine import loop

    take_step = loop._take_step

    def spoiled(engine, batch, seed):
        is_chosen = engine.lr_scheduler.taken + 1 in steps and os.environ["RANK"] == "1"
        with engine.module.register_forward_hook(lambda _, __, out: (damage(out[0]), out[1]) if is_chosen else out):
            return take_step(engine, batch, seed)

    loop._take_step = spoiled


def one_bad_step():
    spoil(lambda loss: loss * torch.nan, {2})


def only_bad_steps():
    allow_fp16()
    spoil(lambda loss: loss * torch.inf, range(2, 100))


def a_bug():
    spoil(lambda loss: loss.no_such_thing, {2})


def a_bug_while_the_other_rank_is_stuck():
    a_bug()
    from zerotune.engine import loop

    take_step = loop._take_step
    if os.environ["RANK"] == "0":
        loop._take_step = lambda engine, *rest: (
            time.sleep(999) if engine.lr_scheduler.taken else take_step(engine, *rest)
        )


def too_much_memory():
    spoil(lambda _: torch.empty(1 << 46), {2})


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (0, "bf16"), (1, "fp32"), (2, "bf16"), (3, "fp32")])
def test_a_non_finite_step_never_reaches_the_weights(job, stage, precision):
    folder = job["output_dir"]
    job |= {"zero_stage": stage, "precision": precision, "save_model_step": 1, "lr_scheduler_type": "linear"}
    zerotune("train", ranks=2, prepare=one_bad_step, **job).succeeded()
    assert [line["skipped"] for line in metrics(folder)] == [False, True, False]
    assert metrics(folder)[2]["lr"] == pytest.approx(2e-4 / 3)
    first, second, third = ((folder / f"epoch-1-step-{n}/adapter_model.safetensors").read_bytes() for n in (1, 2, 3))
    assert first == second != third
    assert all(weight.isfinite().all() for weight in weights_of(load(folder / "final")).values())


def test_a_run_of_overflows_stops_with_the_cause(job):
    result = zerotune("train", ranks=2, prepare=only_bad_steps, **job | {"precision": "fp16", "max_steps": 9})
    result.refused("step 4", "not finite", "--precision bf16", status=1)
    assert status(job["output_dir"])["state"] == "failed"


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (a_bug, "no_such_thing"),
        (a_bug_while_the_other_rank_is_stuck, "no_such_thing"),
        (too_much_memory, "--pack_tokens"),
    ],
)
def test_when_one_rank_fails_all_end_with_its_error(job, failure, words):
    result = zerotune("train", ranks=2, prepare=failure, **job)
    assert result.statuses == [1, 1] and result.err.count("zerotune: error: Rank 1") == 1 and words in result.err
    assert status(job["output_dir"])["state"] == "failed" and words in status(job["output_dir"])["message"]
