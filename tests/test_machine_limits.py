"""Kills, mount points and exhausted machines: a command works, or gives one clear error."""

import os
import resource
import signal
import subprocess

import pytest
from support.launch import metrics, write_rows, zerotune
from support.reference import load


@pytest.fixture
def mount(tmp_path):
    mounted = []

    def mount(options):
        folder = tmp_path / f"mount-{len(mounted)}"
        folder.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        mounted.append(folder)
        return folder

    yield mount
    for folder in mounted:
        subprocess.run(["umount", folder], check=True)


def die_at_a_flush():
    from zerotune import durable

    def flush_or_die(path):
        if "cache" not in str(path):
            os.kill(os.getpid(), signal.SIGKILL)

    durable.flush = flush_or_die


def die_amid_the_moves():
    from pathlib import Path

    def rename_and_die(path, target):
        rename(path, target)
        if target.parent.name == "out":
            os.kill(os.getpid(), signal.SIGKILL)

    rename, Path.rename = Path.rename, rename_and_die


@pytest.mark.parametrize(
    ("kill", "exists"), [(die_at_a_flush, False), (die_at_a_flush, True), (die_amid_the_moves, True)]
)
@pytest.mark.parametrize("command", ["export", "shard"])
def test_a_killed_command_can_be_repeated_and_leaves_nothing(tmp_path, job, command, kill, exists):
    options = {"model_name_or_path": job["model_name_or_path"], "output_dir": tmp_path / "parent/out"}
    options |= {"train_path": job["train_path"], "cache_dir": tmp_path / "cache"} if command == "shard" else {}
    folder, index = options["output_dir"], "config.json" if command == "export" else "metadata.json"
    if exists:
        folder.mkdir(parents=True)
    assert zerotune(command, **options, prepare=kill).statuses == [-signal.SIGKILL] and not (folder / index).exists()
    zerotune(command, **options).succeeded()
    assert (folder / index).exists() and not list(tmp_path.rglob(".*"))


def test_export_into_a_mount_point(adapter, mount):
    folder = mount("size=10m")
    (folder / "lost+found").mkdir()
    zerotune("export", model_name_or_path=adapter, output_dir=folder).succeeded()
    assert load(folder).config.num_hidden_layers == 3


def use_the_temporary_folder():
    import tempfile

    tempfile.tempdir = os.environ["TMPDIR"]


def test_a_full_temporary_folder_does_not_matter(tmp_path, job, mount):
    full = {"environment": {"TMPDIR": str(mount("size=4k"))}, "prepare": use_the_temporary_folder}
    zerotune("train", **job, **full).succeeded()
    zerotune("export", model_name_or_path=job["output_dir"], output_dir=tmp_path / "merged", **full).succeeded()


@pytest.mark.parametrize("inodes", [1, 7, 14, 30])
def test_no_inodes_are_named_as_the_cause(job, mount, inodes):
    result = zerotune("train", **job | {"output_dir": mount(f"size=50m,nr_inodes={inodes}") / "out"})
    result.refused("no inodes", status=result.statuses[0] or 1)


@pytest.mark.parametrize("size", ["4k", "24k", "100k"])
def test_a_full_disk_is_named_as_the_cause(job, mount, size):
    folder = mount(f"size={size}")
    zerotune(
        "export", model_name_or_path=job["model_name_or_path"], output_dir=folder / "m", save_dtype="fp32"
    ).refused("Make room", status=1)
    zerotune("train", **job | {"output_dir": folder / "out"}).refused("No space left", "Make room", status=1)


def allow_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))


def allow_few_files_at_first_and_map_all():
    from zerotune.data.storage import store

    store.LEAST_MAPPED_BYTES = 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, int(os.environ["HARD_LIMIT"])))


def test_more_sources_than_open_files(tmp_path, job):
    job["train_path"] = [write_rows(tmp_path / f"{n}.jsonl", [{"input_ids": [5, 6, 7 + n]}]) for n in range(150)]
    job |= {"global_batch_size": 150}
    zerotune("train", **job, prepare=allow_few_files).succeeded()
    assert metrics(job["output_dir"])[0]["examples"] == 150
    zerotune("plan", **job, prepare=allow_few_files_at_first_and_map_all, environment={"HARD_LIMIT": "512"}).succeeded()
    zerotune("plan", **job, prepare=allow_few_files_at_first_and_map_all, environment={"HARD_LIMIT": "128"}).refused(
        "ulimit -n"
    )
