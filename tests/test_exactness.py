"""The update equals the plain computation's, however the work is divided."""

import os
import re

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.launch import allow_fp16, deepspeed, metrics, write_rows, zerotune
from support.reference import EXACT, assert_exact, load, update_error, weights_of

ROWS = tiny.awkward_rows()
TREE = "padding-free packs with shared prefixes, head on labels only"


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("method", ["lora", "all"])
def test_every_stage(tmp_path, llama, adapter, method, stage, ranks, recompute):
    folder = adapter if method == "lora" else llama
    options = {"train_type": method, "zero_stage": stage, "gradient_checkpointing": recompute, "pack_tokens": 26}
    result = assert_exact(tmp_path, folder, ROWS, ranks=ranks, **options)
    assert TREE in result.err and "fallback" not in result.err
    assert f"{3 if recompute else 0} layers recomputed" in result.err


@pytest.mark.parametrize("stage", [1, 3])
def test_freeze(tmp_path, llama, stage):
    plain = {"is_trained": lambda name: "layers.1." in name or "layers.2.mlp" in name}
    options = {"train_type": "freeze", "freeze_module_name": "layers.1.,layers.2.mlp", "gradient_checkpointing": True}
    assert_exact(tmp_path, llama, ROWS, plain=plain, ranks=2, zero_stage=stage, **options)


@pytest.mark.parametrize("preset", ["zero2_offload", "zero3_offload"])
def test_offload(tmp_path, llama, preset):
    assert_exact(tmp_path, llama, ROWS, ranks=2, train_type="all", ds_file=preset, pack_tokens=26)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_layer_decay_without_clipping(tmp_path, llama, stage):
    def scale(name):
        layer = re.search(r"layers\.(\d)", name)
        return 0.5 ** (4 - (int(layer[1]) + 1 if layer else 0 if "embed" in name else 4))

    options = {"train_type": "all", "layer_decay": 0.5, "max_grad_norm": 0, "zero_stage": stage}
    assert_exact(tmp_path, llama, ROWS, plain={"rate_scale": scale, "clip": 0}, ranks=2, **options)


@pytest.mark.parametrize("stage", [1, 3])
def test_adapter_on_head_and_embeddings(tmp_path, stage):
    base = tiny.write_model(tmp_path / "base")
    adapter = tiny.write_adapter(tmp_path / "adapter", base, ["embed_tokens", "v_proj", "lm_head"])
    assert TREE in assert_exact(tmp_path, adapter, ROWS, ranks=2, zero_stage=stage).err


def test_rows_that_need_many_attention_tiles(tmp_path):
    base = tiny.write_model(tmp_path / "base", "mistral", sliding_window=1200, max_position_embeddings=2048)
    assert TREE in assert_exact(tmp_path, base, tiny.awkward_rows(longest=1700), train_type="all").err


def test_under_the_deepspeed_launcher(tmp_path, adapter):
    assert_exact(tmp_path, adapter, ROWS, run=lambda _, **options: deepspeed(2, **options), zero_stage=2)


def test_shuffled_epochs_and_a_fresh_adapter_do_not_depend_on_ranks_or_stage(tmp_path, llama):
    options = EXACT | {"shuffle": True, "num_train_epochs": 2, "model_name_or_path": llama}
    options["train_path"] = write_rows(tmp_path / "rows.jsonl", ROWS)
    runs = {"start": {"learning_rate": 0}, "one": {}, "two": {"ranks": 2, "zero_stage": 3}}
    for name, changes in runs.items():
        zerotune("train", output_dir=tmp_path / name, **options | changes).succeeded()
    assert update_error(*(weights_of(load(tmp_path / name / "final")) for name in runs)) < 1e-4
    tokens = [line["tokens"] for line in metrics(tmp_path / "two")]
    assert sum(tokens[:3]) == sum(tokens[3:]) == sum(len(row["input_ids"]) for row in ROWS)
    assert tokens[:3] != tokens[3:]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.15), ("fp16", 0.03)])
def test_16_bits_stay_close_and_save_the_fp32_weights(tmp_path, adapter, precision, tolerance, stage):
    options = {"precision": precision, "zero_stage": stage, "save_dtype": "fp32"}
    result = assert_exact(tmp_path, adapter, ROWS, tolerance, ranks=2, prepare=allow_fp16, **options)
    assert "fallback" not in result.err
    saved = next(weight for name, weight in weights_of(load(tmp_path / "out/final")).items() if "lora_B" in name)
    assert not saved.equal(saved.to(torch.bfloat16 if precision == "bf16" else torch.float16).float())


@pytest.mark.parametrize(
    ("stage", "ranks", "offload"), [(0, 1, False), (1, 2, False), (2, 1, False), (2, 1, True), (3, 1, False)]
)
def test_gradients_do_not_drift_over_many_packs(tmp_path, stage, ranks, offload):
    """After one step, Adam's first moment is a tenth of the gradient."""
    packs = 2048 if stage == 0 else int(os.environ.get("ZEROTUNE_PACKS", 512))
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=1, initializer_range=0.02)
    load(base).bfloat16().save_pretrained(base)
    kinds = [{"input_ids": [7, 8, 9, token], "labels": [-100, 8, 9, token]} for token in range(10, 26)]
    rows = [row | {"input_ids": [30 + index, *row["input_ids"][1:]]} for index in range(packs // 16) for row in kinds]
    options = {"train_type": "freeze", "freeze_module_name": "lm_head,down_proj", "max_grad_norm": 0}
    options |= {"global_batch_size": len(rows), "pack_tokens": 1, "precision": "bf16", "offload": offload}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"}
    zerotune("train", model_name_or_path=base, **options, zero_stage=stage, ranks=ranks).succeeded()
    assert metrics(tmp_path / "out")[0]["computed_tokens"] >= 3 * packs  # No two rows shared a pack.

    model = load(base)
    model(**{key: torch.tensor([row[key] for row in rows]) for key in rows[0]}).loss.backward()
    shares = [load_file(path) for path in sorted((tmp_path / "out/epoch-1-step-1/resume").glob("rank-*"))]
    for name in ("lm_head.weight", "model.layers.0.mlp.down_proj.weight"):
        found = 10 * torch.cat([share[f"{name}/exp_avg"] for share in shares if f"{name}/exp_avg" in share])
        expected = model.get_parameter(name).grad.flatten()
        assert (found - expected).norm() / expected.norm() < (0.02 if packs > 512 else 0.01)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_fp16_overflow_retries_the_same_rows(tmp_path, adapter, stage):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 22}}')
    options = {"precision": "fp16", "ds_file": tmp_path / "ds.json", "zero_stage": stage, "save_dtype": "fp32"}
    assert_exact(tmp_path, adapter, ROWS, 0.03, ranks=2, prepare=allow_fp16, **options)
    assert all(not line["skipped"] and line["loss_scale"] < 2**22 for line in metrics(tmp_path / "out"))


@pytest.mark.parametrize("granularity", ["full_attn", "core_attn"])
def test_finer_recomputation_and_a_softmax_in_its_own_type(tmp_path, adapter, granularity):
    options = {"gradient_checkpointing": True, "recompute_granularity": granularity, "attention_softmax_fp32": False}
    assert_exact(tmp_path, adapter, ROWS, **options)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_step_that_raises_the_fp16_loss_scale_has_its_whole_gradient(tmp_path, adapter, stage):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 6, "loss_scale_window": 1}}')
    options = {"precision": "fp16", "ds_file": tmp_path / "ds.json", "zero_stage": stage, "save_dtype": "fp32"}
    assert_exact(tmp_path, adapter, ROWS, 0.03, plain={"clip": 0}, prepare=allow_fp16, max_grad_norm=0, **options)
    assert metrics(tmp_path / "out")[-1]["loss_scale"] > 2**6
