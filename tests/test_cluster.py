"""Real Slurm, real ssh between two hosts, torchrun and a disk that fills."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from support.cluster import BatchJob, Host, join_by_ssh, paced, require, start_slurm
from support.launch import ROOT, flags, free_port, metrics, shell, status, zerotune

# Prints what a task makes of its place in the job.
WHO = (
    "import os; from zerotune import ranks, slurm; slurm.adopt_ranks(); "
    "print(f'rank {ranks.rank()} of {ranks.count()} on GPU {ranks.local_rank()}\\n', end='')"
)


@pytest.fixture
def head(tmp_path):
    require("munged", "slurmctld", "slurmd", "sbatch")
    with Host("head", tmp_path, {"head": "127.0.0.1"}) as host:
        start_slurm(host)
        yield host


def steps_in(folder):
    return [line["step"] for line in metrics(folder)]


def assert_finished(folder, steps, ranks):
    assert status(folder)["state"] == "finished" and (folder / "final/adapter_model.safetensors").exists()
    assert steps_in(folder) == list(range(1, steps + 1))
    assert json.loads((folder / "run.json").read_text())["first_ranks"] == ranks


def test_the_batch_script_requeues_at_its_time_limit_and_finishes(head, job):
    folder = head.folder / """it's a "run" $HOME *"""
    job |= {"output_dir": folder, "max_steps": 24, "system_prompt": 'Say  "yes",\nnot `no`; 好.'}
    batch = BatchJob(head, ["--time=1"], paced(2), **job)
    assert batch.outcome() == ("PENDING", 1), batch.output()
    stopped = status(folder)
    assert 0 < stopped["step"] < 24 and "Slurm's time limit" in stopped["message"]

    # A requeued job would wait two minutes. With no wait at all, its node takes it for the one just ended.
    batch.update("TimeLimit=10", "StartTime=now+3")
    batch.wait_until(batch.has_ended)
    assert batch.outcome() == ("COMPLETED", 1), batch.output()
    assert_finished(folder, 24, ranks=2)
    assert stopped["message"] in batch.output() and f"-step-{stopped['step']}\n" in batch.output()
    assert yaml.safe_load((folder / "config.yaml").read_text("utf-8"))["system_prompt"] == job["system_prompt"]


def test_a_failed_task_ends_the_job_whatever_status_an_earlier_job_left(head, job):
    zerotune("train", **job, time_limit=1).succeeded()
    batch = BatchJob(head, [], '[ "$SLURMD_NODENAME" = node2 ] && exit 1; exec "$@"', **job)
    assert batch.outcome() == ("FAILED", 0), batch.output()
    assert zerotune("status", **job).out.startswith("stopped, wants more time:")


def test_a_mistake_ends_the_job_with_status_2(head):
    submit = ["sbatch", "--wait", "--nodes=2", "--output=job.log", ROOT / "launch/train.sbatch"]
    assert head.attempt(*submit, "--lerning_rate", 1).returncode == 2
    assert (head.folder / "job.log").read_text().count("Did you mean --learning_rate?") == 1


def test_a_cancelled_job_saves_and_stays_ended(head, job):
    folder = job["output_dir"]
    batch = BatchJob(head, ["--nodes=1"], paced(1), **job, max_steps=10**6)
    batch.wait_until((folder / "metrics.jsonl").exists)
    head.run("scancel", batch.id)
    assert batch.outcome() == ("CANCELLED", 0), batch.output()
    assert status(folder).items() >= {"state": "stopped", "step": steps_in(folder)[-1]}.items(), batch.output()


def test_each_task_finds_its_rank_and_its_gpu(head):
    who = [sys.executable, "-c", WHO]

    def places(text):
        return sorted(re.findall(r"rank (\d) of (\d) on GPU (\d)", text))

    spread = [(str(rank), "4", str(rank % 2)) for rank in range(4)]
    for options in (["--gpus-per-node=2"], ["--gpus-per-task=1", "--ntasks=4", "--cpus-per-task=2"]):
        batch = BatchJob(head, options, f'[ "$2" = status ] || exec {shlex.join(who)}')
        assert batch.outcome() == ("COMPLETED", 0) and places(batch.output()) == spread, batch.output()
        batch.log.unlink()

    bound = head.run("srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1", *who)
    assert places(bound) == [("0", "2", "0"), ("1", "2", "0")]
    launched = head.run("srun", "--ntasks=2", "env", "RANK=5", "WORLD_SIZE=8", "LOCAL_RANK=1", *who)
    assert places(launched) == [("5", "8", "1")] * 2
    terminal = f"import pty; pty.spawn({['srun', '--ntasks=2', '--pty', 'bash', '--norc']})"
    assert places(head.run(sys.executable, "-c", terminal, typed=f"{shlex.join(who)}; exit\n")) == [("0", "1", "0")]


def test_tasks_ask_slurm_where_to_meet_and_when_to_stop(head):
    program = "import os; from zerotune.slurm import *; adopt_ranks(); print(os.getenv('MASTER_ADDR'), seconds_left())"
    step = shlex.join(["srun", sys.executable, "-c", program])
    head.run("sbatch", "--wait", "--array=1-2", "--nodes=2", "--time=10", "--output=array-%a", "--wrap", step)
    answers = [line.split() for path in head.folder.glob("array-*") for line in path.read_text().splitlines()]
    assert [(address, 480 < float(left) <= 600) for address, left in answers] == [("127.0.0.1", True)] * 4


def test_a_hostfile_launch_on_two_hosts_with_a_cache_each(tmp_path, job):
    require("pdsh", "ssh", "sshd")
    addresses = {"left": "10.0.0.1", "right": "10.0.0.2"}
    (tmp_path / "hostfile").write_text("left slots=1\nright slots=1\n")
    (tmp_path / ".deepspeed_env").write_text("HF_HUB_OFFLINE=1\n")
    # As on Debian and Ubuntu, each host knows its own name as a loopback address.
    with (
        Host("left", tmp_path, addresses | {"left": "127.0.1.1"}) as left,
        Host("right", tmp_path, addresses | {"right": "127.0.1.1"}) as right,
    ):
        join_by_ssh([left, right], addresses)
        for host in (left, right):
            host.run("mkdir", "-p", "cache", f"{host.name}-cache")
            host.run("mount", "--bind", f"{host.name}-cache", "cache")
        left.run("deepspeed", "--hostfile=hostfile", ROOT / "launch/train.py", *flags(**job, cache_dir="cache"))
    assert_finished(job["output_dir"], 3, ranks=2)
    assert [len(list(tmp_path.glob(f"{name}-cache/*.tokens"))) for name in addresses] == [1, 1]


def test_torchrun(job):
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    shell(*launcher, "--module", "zerotune", "train", *flags(**job)).succeeded()
    assert_finished(job["output_dir"], 3, ranks=2)


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs root, with the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def resize(disk, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)


def test_a_full_disk_costs_only_the_steps_since_the_last_save(job, disk):
    job |= {"ranks": 2, "max_steps": 12, "save_model_step": 2, "lora_dropout": 0.1}
    zerotune("train", **job).succeeded()
    unbroken, folder = job["output_dir"], disk / "out"
    job["output_dir"] = folder
    one_save = sum(path.stat().st_size for path in (unbroken / "epoch-4-step-12").rglob("*"))
    resize(disk, one_save * 5 // 2)
    zerotune("train", **job).refused("No space left on device", "Make room", folder, status=1)
    assert sorted(path.name for path in folder.glob("*-step-*")) == ["epoch-1-step-2", "epoch-1-step-3"]

    # With not one byte to spare, another try harms nothing.
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'ballast'}"], capture_output=True)
    zerotune("train", **job).refused("No space left on device", "Make room", status=1)

    resize(disk, one_save * 20)
    assert f"from {folder / 'epoch-1-step-3'}" in zerotune("train", **job).succeeded().err
    assert_finished(folder, 12, ranks=2)
    result = "final/adapter_model.safetensors"
    assert (folder / result).read_bytes() == (unbroken / result).read_bytes()
