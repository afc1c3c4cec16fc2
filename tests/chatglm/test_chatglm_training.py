"""The ChatGLM family through the commands: train, export, reload, generate."""

import json
import shutil

import pytest
import torch
from chatglm_folders import write_folder
from safetensors.torch import load_file, save_file
from support import tiny
from support.launch import COMMANDS, ROOT, metrics, read_rows, shell, write_rows, zerotune
from support.reference import EXACT, assert_exact, load, token_mean

from zerotune.models import chatglm

FIXTURES = {"glm": ROOT / "tests/fixtures/chatglm1-tiny", "glm2": ROOT / "tests/fixtures/chatglm2-tiny"}
GMASK, SOP = 301, 304
TEXT_ROWS = [{"instruction": f"你好 {n}", "input": "", "output": "ok 好"} for n in range(4)]


def rows_for(version):
    """Version 1 closes each prompt with two marks, and its labels start at the second."""
    rows = tiny.awkward_rows()
    for row in rows if version == "glm" else ():
        split = row["labels"].count(-100)
        row["input_ids"][split:split], row["labels"][split:split] = [GMASK, SOP], [-100, SOP]
    return rows


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("method", ["lora", "freeze", "ptuning", "all"])
@pytest.mark.parametrize("version", FIXTURES)
def test_every_method_on_two_ranks(tmp_path, version, method, stage, recompute):
    folder, rows, plain = FIXTURES[version], rows_for(version), {}
    options = {"train_type": method, "ranks": 2, "zero_stage": stage, "gradient_checkpointing": recompute}
    if method == "ptuning":  # PEFT, given the prefix after one step, has the loss of the next.
        data = write_rows(tmp_path / "rows.jsonl", rows[:6])
        options |= {"model_name_or_path": folder, "train_path": data, "output_dir": tmp_path / "out", "max_steps": 2}
        zerotune("train", **EXACT | options).succeeded()
        first, second = (line["loss"] for line in metrics(tmp_path / "out"))
        assert (
            first
            > second
            == pytest.approx(token_mean(load(tmp_path / "out/epoch-1-step-1"), rows[:6]).item(), rel=1e-5)
        )
        return
    if method == "lora":
        folder = tiny.write_adapter(tmp_path / "adapter", folder, ["query_key_value", "dense"])
    if method == "freeze":
        options["freeze_module_name"], plain = "layers.1.", {"is_trained": lambda name: "layers.1." in name}
    result = assert_exact(tmp_path, folder, rows, plain=plain, **options)
    assert "padding-free" in result.err and "fallback" not in result.err
    assert metrics(tmp_path / "out")[0]["computed_tokens"] < metrics(tmp_path / "out")[0]["tokens"] - 20


@pytest.mark.parametrize("version", ["glm", "glm2", "glm3", "glm4"])
def test_an_old_command_line_then_export_in_both_layouts(tmp_path, version):
    base, ds_file = write_folder(tmp_path / "base", version), tmp_path / "ds.json"
    automatic = dict.fromkeys(["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    settings = {"train_batch_size": 32, "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "auto"}}}
    ds_file.write_text(json.dumps(settings | {"scheduler": {"type": "WarmupDecayLR", "params": automatic}}))
    old = f"""--per_device_train_batch_size 1 --max_len 96 --max_src_len 64 --learning_rate 2e-2 --weight_decay 0.1
        --num_train_epochs 30 --gradient_accumulation_steps 4 --warmup_ratio 0.1 --mode {version} --train_type lora
        --lora_dim 16 --lora_alpha 64 --lora_dropout 0.1
        --lora_module_name query_key_value,dense_h_to_4h,dense_4h_to_h,dense
        --seed 1234 --show_loss_step 10 --local_rank 0 --precision fp32 --save_total_limit 1""".split()
    options = dict(zip((word[2:] for word in old[::2]), old[1::2], strict=True))
    data, out = write_rows(tmp_path / "spo.json", TEXT_ROWS), tmp_path / "out"
    zerotune("train", **options, model_name_or_path=base, train_path=data, ds_file=ds_file, output_dir=out).succeeded()
    answers = read_rows(zerotune("generate", model_name_or_path=out, input_path=data, precision="fp32").succeeded().out)
    assert [row["prediction"] for row in answers] == ["ok 好"] * 4

    ids = torch.tensor(
        [read_rows(zerotune("inspect", model_name_or_path=base, train_path=data, json=True).out)[0]["input_ids"]]
    )
    expected = load(out / "final").eval()(input_ids=ids).logits
    for layout in ("native", "original"):
        zerotune(
            "export", model_name_or_path=out, output_dir=tmp_path / layout, layout=layout, save_dtype="fp32"
        ).succeeded()
        model = load(tmp_path / layout)
        assert (model.config.model_type == "glm") == (layout == "native" and version != "glm")
        assert bool(list((tmp_path / layout).glob("*.py"))) == (layout == "original")
        torch.testing.assert_close(model(ids).logits, expected, atol=2e-3, rtol=1e-3)
        answer = zerotune(
            "generate", model_name_or_path=tmp_path / layout, prompt="你好 1", precision="fp32"
        ).succeeded()
        assert answer.out == "ok 好\n"
    assert chatglm.version(tmp_path / "original") == version


def test_a_native_export_loads_without_zerotune(tmp_path):
    zerotune(
        "export", model_name_or_path=write_folder(tmp_path / "base", "glm3"), output_dir=tmp_path / "native"
    ).succeeded()
    script = """import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).dtype, "zerotune" in sys.modules)"""
    assert shell(COMMANDS / "python", "-c", script, tmp_path / "native").succeeded().out.endswith("float16 False\n")


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "name", ["transformer.encoder.layers.1.mlp.dense_4h_to_h.weight", "transformer.prefix_encoder.embedding.weight"]
)
def test_a_missing_or_unknown_weight_is_refused_by_name(tmp_path, name, stage):
    folder = shutil.copytree(FIXTURES["glm2"], tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    if weights.pop(name, None) is None:
        weights[name] = torch.zeros(2, 2)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    data = write_rows(tmp_path / "rows.jsonl", rows_for("glm2"))
    zerotune(
        "train", model_name_or_path=folder, train_path=data, output_dir=tmp_path / "out", zero_stage=stage, ranks=2
    ).refused(name)
