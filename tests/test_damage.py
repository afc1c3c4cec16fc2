"""Whatever bytes change in what is stored, a run gives its unbroken result or one clear error."""

import json
import os
import random
import shutil

import pytest
from support import tiny
from support.launch import ROOT, metrics, stop_after_two_steps, write_rows, zerotune
from support.reference import EXACT

FLIPS = int(os.environ.get("ZEROTUNE_FLIPS", 1))  # for each file
ROWS = tiny.awkward_rows()


def flip(path, chance):
    """One bit, a whole byte or a block of zeros; as often near either end, where headers lie, as anywhere."""
    content = bytearray(before := path.read_bytes())
    while content == before:
        place = chance.choice([chance.randrange(len(content)), chance.randrange(200), -chance.randrange(200)])
        place %= len(content)
        kind = chance.randrange(3)
        if kind == 2:
            content[place : place + 4096] = bytes(len(content[place : place + 4096]))
        else:
            content[place] ^= 0xFF if kind else 1 << chance.randrange(7)
    path.write_bytes(content)


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def result_of(folder):
    lines = [line | {"seconds": 0} for line in metrics(folder)]
    return lines, {name: (folder / "final" / name).read_bytes() for name in files_in(folder / "final")}


def snapshot(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


@pytest.fixture
def run(tmp_path, llama):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return EXACT | {"model_name_or_path": llama, "train_path": data, "output_dir": tmp_path / "out", "max_steps": 4}


def stop_and_finish(tmp_path, run):
    """Returns a copy of the folder as it was at the stop, and the unbroken result."""
    zerotune("train", **run, prepare=stop_after_two_steps).succeeded()
    stopped = shutil.copytree(run["output_dir"], tmp_path / "stopped")
    zerotune("train", **run).succeeded()
    return stopped, result_of(run["output_dir"])


def put_back(stopped, folder):
    shutil.rmtree(folder)
    return shutil.copytree(stopped, folder)


def test_damage_anywhere_in_a_save_costs_the_steps_since_the_one_before(tmp_path, run):
    run |= {"save_model_step": 1, "ranks": 2, "warmup_steps": None, "warmup_ratio": 0.5}
    stopped, expected = stop_and_finish(tmp_path, run)
    chance, names = random.Random(0), files_in(stopped / "epoch-1-step-2")
    assert len(names) > 8
    for name in [*(f"epoch-1-step-2/{name}" for name in names), "run.json"] * FLIPS:
        flip(put_back(stopped, run["output_dir"]) / name, chance)
        result = zerotune("train", **run).succeeded()
        assert result_of(run["output_dir"]) == expected, name
        assert name.endswith(".json") or f"from {run['output_dir']}/epoch-1-step-1" in result.err


def test_a_changed_number_in_the_state_or_the_record_is_found(tmp_path, run):
    run |= {"save_model_step": 1, "warmup_steps": 3}
    stopped, expected = stop_and_finish(tmp_path, run)
    for name, old, new in [
        ("epoch-1-step-2/resume/state.json", '"adam_steps": 2', '"adam_steps": 3'),
        ("epoch-1-step-2/resume/state.json", '"format": 2', '"format": 1'),
        ("run.json", '\n  "warmup_steps": 3', '\n  "warmup_steps": 1'),
    ]:
        path = put_back(stopped, run["output_dir"]) / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        zerotune("train", **run).succeeded()
        assert result_of(run["output_dir"]) == expected, name


def test_a_damaged_save_is_never_used_as_a_model(tmp_path, run):
    zerotune("train", **run).succeeded()
    save, chance = run["output_dir"] / "epoch-1-step-3", random.Random(1)
    shutil.rmtree(save / "resume")
    for name in files_in(save) * FLIPS:
        copy = shutil.copytree(save, tmp_path / "copy", dirs_exist_ok=True)
        flip(copy / name, chance)
        if name.name != "checksums.json":  # A change to its layout harms nothing.
            zerotune("generate", model_name_or_path=copy, prompt="Hi").refused("is damaged", name)


@pytest.mark.parametrize("loss", ["resume folders", "saves", "the only save is damaged"])
def test_a_run_that_cannot_resume_is_refused_and_left_as_it_is(run, loss):
    zerotune("train", **run, prepare=stop_after_two_steps).succeeded()
    save = run["output_dir"] / "epoch-1-step-2"
    if "damaged" in loss:
        flip(save / "resume/rank-00000-0.safetensors", random.Random(0))
    else:
        shutil.rmtree(save if loss == "saves" else save / "resume")
    before = snapshot(run["output_dir"])
    zerotune("train", **run, ranks=2).refused("cannot resume", "new --output_dir")
    assert snapshot(run["output_dir"]) == before


def test_writing_to_final_harms_no_save_and_is_found(run):
    zerotune("train", **run).succeeded()
    folder, expected = run["output_dir"], result_of(run["output_dir"])
    with (folder / "final/adapter_model.safetensors").open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    zerotune("export", model_name_or_path=folder, output_dir=folder.with_name("merged")).refused("is damaged")
    zerotune("train", **run).refused("have changed since")
    shutil.rmtree(folder / "final")
    assert f"from {folder}/epoch-2-step-4" in zerotune("train", **run).succeeded().err
    assert result_of(folder) == expected


def test_damaged_reference_margins_are_measured_again(tmp_path, llama):
    pairs = [{"prompt": f"Say {n}", "chosen": f"It is {n}.", "rejected": "No."} for n in range(12)]
    run = {"model_name_or_path": llama, "train_path": write_rows(tmp_path / "pairs.jsonl", pairs)}
    run |= {"output_dir": tmp_path / "out", "global_batch_size": 4, "precision": "fp32"}
    stopped, expected = stop_and_finish(tmp_path, run)
    path = put_back(stopped, run["output_dir"]) / "reference.safetensors"
    path.write_bytes(path.read_bytes()[:-48] + bytes(32) + path.read_bytes()[-16:])
    zerotune("train", **run).succeeded()
    assert result_of(run["output_dir"]) == expected


def test_damage_anywhere_in_shards_changes_nothing_or_is_named(tmp_path, job):
    shards, chance = tmp_path / "shards", random.Random(2)
    zerotune("shard", **job | {"output_dir": tmp_path / "whole"}, shard_size=5, system_prompt="Be brief.").succeeded()
    job |= {"train_path": None, "metadata_file": shutil.copytree(tmp_path / "whole", shards) / "metadata.json"}
    zerotune("train", **job).succeeded()
    expected = result_of(job["output_dir"])
    for name in files_in(shards) * 3 * FLIPS:
        shutil.rmtree(job["output_dir"])
        flip(shutil.copytree(tmp_path / "whole", shards, dirs_exist_ok=True) / name, chance)
        result = zerotune("train", **job)
        if result.statuses == [0]:
            assert result_of(job["output_dir"]) == expected
        else:
            result.refused(shards)
    path = shutil.copytree(tmp_path / "whole", shards, dirs_exist_ok=True) / "metadata.json"
    path.write_text(path.read_text().replace("brief", "briec"))
    zerotune("plan", **job).refused("has changed")


def test_shards_and_adapters_in_format_1_still_open(tmp_path):
    """The folder was written once, by version 0.2.0, and is never to be made anew."""
    fixture, model = ROOT / "tests/fixtures/format-1", ROOT / "tests/fixtures/resume-format-1/model"
    assert json.loads((fixture / "shards/metadata.json").read_text())["format"] == 1
    options = {"model_name_or_path": fixture / "adapter", "base_model": model, "shuffle": False, "precision": "fp32"}
    zerotune("train", **options, metadata_file=fixture / "shards/metadata.json", output_dir=tmp_path / "a").succeeded()
    zerotune("train", **options, train_path=model.with_name("rows.jsonl"), output_dir=tmp_path / "b").succeeded()
    assert result_of(tmp_path / "a") == result_of(tmp_path / "b")
    other = tiny.write_model(tmp_path / "other")
    zerotune("export", model_name_or_path=fixture / "adapter", base_model=other, output_dir=tmp_path / "c").refused(
        "is not the base"
    )


def test_a_damaged_save_in_format_1_gives_one_error(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/resume-format-1", tmp_path / "copy")
    with (fixture / "run/epoch-1-step-2/resume/rank-00001.safetensors").open("r+b") as file:
        file.write(bytes(64))
    options = json.loads((fixture / "options.json").read_text())
    options |= {"model_name_or_path": fixture / "model", "train_path": fixture / "rows.jsonl"}
    zerotune("train", **options, output_dir=fixture / "run").refused("is damaged", status=1)
