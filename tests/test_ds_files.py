"""A user's DeepSpeed file is followed exactly, or refused by name."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import deepspeed
import pytest
from deepspeed.runtime import precision_config
from deepspeed.runtime.zero import config as zero_config
from support import tiny
from support.launch import ROOT, allow_fp16, metrics, stop_after_two_steps, write_rows, zerotune
from support.reference import EXACT, assert_exact, assert_same_training, load

from zerotune.config import ds_keys
from zerotune.config.ds_file import run_options
from zerotune.errors import UserError

FILES = ROOT / "tests/fixtures/ds_files"
ROWS = tiny.awkward_rows()
DRAWS = int(os.environ.get("ZEROTUNE_DRAWS", 8))
ZERO = "zero_optimization"
SWITCH = (False, True)
VALUES = {
    "communication_data_type": ("fp32", "bf16"),
    "fp16.loss_scale": (0, 64),
    "fp16.initial_scale_power": (6, 20),
    "fp16.loss_scale_window": (1, 1000),
    "fp16.hysteresis": (1, 2),
    "fp16.consecutive_hysteresis": SWITCH,
    "fp16.min_loss_scale": (1, 4),
    f"{ZERO}.contiguous_gradients": SWITCH,
    f"{ZERO}.reduce_scatter": SWITCH,
    f"{ZERO}.reduce_bucket_size": (100, 3000, 5e8),
    f"{ZERO}.overlap_comm": SWITCH,
    f"{ZERO}.use_multi_rank_bucket_allreduce": SWITCH,
    f"{ZERO}.allgather_partitions": SWITCH,
    f"{ZERO}.allgather_bucket_size": (100, 5e8),
    f"{ZERO}.round_robin_gradients": SWITCH,
    f"{ZERO}.parameter_alignment": SWITCH,
    f"{ZERO}.retain_gpu_grad_partition_until_step": SWITCH,
    f"{ZERO}.offload_optimizer.pin_memory": SWITCH,
    f"{ZERO}.offload_param.pin_memory": SWITCH,
    f"{ZERO}.sub_group_size": (0, 1000, 1e9),
    f"{ZERO}.prefetch_bucket_size": (0, 2000),
    f"{ZERO}.max_live_parameters": (0, 5000),
    f"{ZERO}.max_reuse_distance": (0, 5000),
    f"{ZERO}.param_persistence_threshold": (0, 200),
    f"{ZERO}.model_persistence_threshold": (100, 1e9),
    f"{ZERO}.allgather_sequential": SWITCH,
    f"{ZERO}.use_all_reduce_for_fetch_params": SWITCH,
    f"{ZERO}.memory_efficient_linear": SWITCH,
}


def write_settings(path, settings):
    content = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        place = content
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    path.write_text(json.dumps(content))
    return path


def read(path, say=print, **given):
    return run_options({"model_name_or_path": "any", "ds_file": str(path)} | given, say)[0]


def test_every_key_that_deepspeed_is_given_is_drawn():
    assert VALUES.keys() == ds_keys.PASSED


def test_every_key_that_deepspeed_reads_has_a_verdict():
    classes = {
        ZERO: zero_config.DeepSpeedZeroConfig,
        f"{ZERO}.offload_param": zero_config.DeepSpeedZeroOffloadParamConfig,
        f"{ZERO}.offload_optimizer": zero_config.DeepSpeedZeroOffloadOptimizerConfig,
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
    }
    keys = {
        f"{section}.{spelling}"
        for section, model in classes.items()
        for name, field in model.model_fields.items()
        for spelling in (name, field.alias or name)
    }

    class Watched(dict):
        def get(self, key, default=None):
            return keys.add(key) or super().get(key, default)

        def __contains__(self, key):
            return keys.add(key) or super().__contains__(key)

        def keys(self):
            return self

    deepspeed.DeepSpeedConfig(Watched(train_batch_size=1))
    removed = re.findall(r'^    "(\w+)":$', Path(deepspeed.runtime.config.__file__).read_text(), re.M)
    keys -= {
        *removed,
        "low_precision",
        *ds_keys.OTHER_SPELLINGS,
        *ds_keys.OFFLOAD_SWITCHES,
    }  # It refuses the first two.
    assert len(keys) > 100
    assert {key for key in keys if key not in ds_keys.KNOWN and not ds_keys.is_section(key)} == set()


@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_settings_give_the_plain_update_across_a_resume_on_another_layout(tmp_path, llama, adapter, seed):
    chance = random.Random(seed)
    method = chance.choice(["lora", "all", "freeze"])
    precision, tolerance = chance.choice([("fp32", 1e-4), ("fp32", 1e-4), ("bf16", 0.25), ("fp16", 0.05)])
    start = adapter if method == "lora" else llama
    options = EXACT | {"model_name_or_path": start, "train_type": method, "precision": precision, "save_dtype": "fp32"}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": tmp_path / "out"}
    for stage in (seed % 4, chance.randrange(4)):
        settings = {key: chance.choice(values) for key, values in VALUES.items()} | {f"{ZERO}.stage": stage}
        for what in ("optimizer", "param"):
            settings[f"{ZERO}.offload_{what}.device"] = chance.choice(["none", "none", "cpu"]) if stage else "none"
        layout = {"ranks": chance.choice([1, 2, 2, 3]), "pack_tokens": chance.choice([26, 200])}
        layout |= {"ds_file": write_settings(tmp_path / "ds.json", settings)}
        print(method, precision, layout, settings)
        result = zerotune("train", **options, **layout, prepare=as_a_long_step_and_stop).succeeded()
        assert "fallback" not in result.err
    assert "from " + str(tmp_path / "out/epoch-1-step-2") in result.err
    is_trained = (lambda name: "layers.1." in name or "layers.2." in name) if method == "freeze" else lambda name: True
    assert_same_training(load(start), ROWS, tmp_path / "out", tolerance, is_trained=is_trained)


def as_a_long_step_and_stop():
    """In runs with small packs, a few count as many, so that 16-bit gradients are summed in fp32."""
    from zerotune.engine import gradient_sums, memory

    gradient_sums.MOST_16_BIT_TERMS = memory.MOST_16_BIT_TERMS = 2
    allow_fp16()
    stop_after_two_steps()


def test_round_robin_resumes_on_one_rank(tmp_path, llama):
    options = EXACT | {"model_name_or_path": llama, "train_type": "all", "ds_file": FILES / "round-robin.json"}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": tmp_path / "out"}
    zerotune("train", **options, ranks=2, prepare=stop_after_two_steps).succeeded()
    zerotune("train", **options).succeeded()
    assert_same_training(load(llama), ROWS, tmp_path / "out")


def test_round_robin_saves_the_fp32_weights(tmp_path, adapter):
    options = {"ds_file": FILES / "round-robin.json", "precision": "bf16", "save_dtype": "fp32"}
    assert_exact(tmp_path, adapter, ROWS, 0.15, ranks=2, **options)


@pytest.mark.parametrize("name", ["alias.json", "optimizer-offload.json"])
def test_other_peoples_files_train(tmp_path, llama, name):
    assert_exact(tmp_path, llama, ROWS, ranks=2, train_type="all", ds_file=FILES / name)


def shift_the_optimizers_slices_at_the_first_step():
    from zerotune.engine import loop

    def step_and_shift(engine, *rest):
        result = take_step(engine, *rest)
        for flat in engine.optimizer.single_partition_of_fp32_groups:
            flat.data.copy_(flat.data.roll(1))
        return result

    take_step, loop._take_step = loop._take_step, step_and_shift


def test_slices_that_are_not_the_models_weights_are_never_saved(job):
    options = {"ranks": 2, "zero_stage": 1, "precision": "bf16", "save_model_step": 1}
    result = zerotune("train", **job | options, prepare=shift_the_optimizers_slices_at_the_first_step)
    result.refused("does not match the model's", status=1)
    assert not list(job["output_dir"].glob("epoch-*"))


@pytest.mark.parametrize("command", ["train", "plan"])
@pytest.mark.parametrize(
    ("name", "section"), [("tp", "tensor_parallel"), ("zenflow", "zenflow"), ("compile", "compile")]
)
def test_sections_that_cannot_work_are_named(job, command, name, section):
    path = shutil.copy(FILES / f"{name}.json", job["output_dir"].with_name("ds.json"))
    zerotune(command, **job, ds_file=path, ranks=2 if command == "train" else 1).refused(section)


@pytest.mark.parametrize("key", sorted(ds_keys.REFUSED))
def test_a_refused_key_is_named_unless_it_asks_for_nothing(tmp_path, key):
    base = {"optimizer.type": "AdamW", "scheduler.type": "WarmupLR"}
    with pytest.raises(UserError, match=key):
        read(write_settings(tmp_path / "ds.json", base | {key: 7}))
    for value in (*ds_keys.REFUSED[key].allowed, "auto"):
        assert read(write_settings(tmp_path / "ds.json", base | {key: value})) is not None


def test_overridden_keys_get_a_line_each_and_harmless_ones_none(tmp_path, llama):
    settings = dict.fromkeys(ds_keys.OVERRIDDEN, 7) | {f"{ZERO}.stage": 3, "_comment": "mine"}
    settings |= {key: 7 for key in ds_keys.HARMLESS if not ds_keys.is_section(key)} | {"optimizer.type": "Adam"}
    path = write_settings(tmp_path / "ds.json", settings)
    lines = assert_exact(tmp_path, llama, ROWS, ranks=2, train_type="all", ds_file=path).err.splitlines()
    assert {line.split()[0] for line in lines if "is not followed" in line} == ds_keys.OVERRIDDEN.keys()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"gradient_cliping": 1}', "Did you mean gradient_clipping"),
        ('{"zero_optimization": {"zenflow": {}}}', "zenflow"),
        ('{"zero_optimization": true}', "must be a JSON object"),
        ('{"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}}', "twice"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "twice"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "nvme"),
        ('{"bf16": {"enabled": "false"}}', "true, false"),
        ('{"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": "low"}}}', "must be a number"),
    ],
)
def test_mistakes(tmp_path, text, words):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UserError, match=words):
        read(tmp_path / "ds.json")


def test_the_older_switch_offloads(tmp_path):
    assert read(write_settings(tmp_path / "ds.json", {f"{ZERO}.stage": 2, f"{ZERO}.cpu_offload": True})).engine.offload


def test_batch_sizes_are_followed_unless_flags_give_them(tmp_path, job):
    path = write_settings(tmp_path / "ds.json", {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2})
    zerotune("train", **job | {"global_batch_size": None}, ds_file=path, ranks=2).succeeded()
    assert [line["examples"] for line in metrics(job["output_dir"])] == [8, 2]
    said = []
    path = write_settings(path, {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4})
    assert read(path).batch.global_batch_size == 32
    assert read(path, said.append, per_device_train_batch_size=1).batch.global_batch_size is None
    assert said == [f"The flags beat the global_batch_size of 32 in {path}."]


@pytest.mark.parametrize(("model", "beta2", "floor"), [("llama", 0.999, 0), ("chatglm2", 0.95, 1e-4)])
def test_auto_means_the_flags_values_but_for_chatglm(tmp_path, llama, model, beta2, floor):
    settings = {"optimizer.type": "AdamW", "optimizer.params.betas": "auto"}
    settings |= {"scheduler.type": "WarmupDecayLR", "scheduler.params.warmup_min_lr": "auto"}
    options = {"model_name_or_path": llama if model == "llama" else ROOT / "tests/fixtures/chatglm2-tiny"}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}]), "learning_rate": 1e-3}
    result = zerotune("plan", **options, ds_file=write_settings(tmp_path / "ds.json", settings), json=True).succeeded()
    found = json.loads(result.out)["options"]
    assert (found["adam_beta2"], found["warmup_lr_init"], found["lr_end"]) == pytest.approx((beta2, floor, floor))
