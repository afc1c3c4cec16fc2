"""`plan` tells what `train` then does, without weights."""

import json

import pytest
import yaml
from support.launch import metrics, write_rows, zerotune

# ChatGLM2-6B's published config, in the part that matters.
CHATGLM2_6B = {
    "model_type": "chatglm",
    "num_layers": 28,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "kv_channels": 128,
}
CHATGLM2_6B |= {"num_attention_heads": 32, "multi_query_attention": True, "multi_query_group_num": 2}
CHATGLM2_6B |= {"padded_vocab_size": 65024, "seq_length": 32768, "add_qkv_bias": True}


def plan(**options):
    return json.loads(zerotune("plan", **options, json=True).succeeded().out)


def test_the_plan_is_what_training_does(job):
    job |= {
        "max_steps": 7,
        "warmup_steps": 2,
        "max_len": 38,
        "eval_path": job["train_path"],
        "eval_steps": 3,
        "eval_iters": 2,
    }
    planned = plan(**job)
    assert not job["output_dir"].exists()
    zerotune("train", **job).succeeded()
    lines = metrics(job["output_dir"])
    assert planned["lr"] == [line["lr"] for line in lines] and planned["total_steps"] == 7
    assert planned["num_samples"] == {"train": 28, "eval": 4 * (7 // 3 + 1) * 2, "test": 0}
    assert planned["packing"]["computed_tokens"] == sum(line["computed_tokens"] for line in lines)
    (source,) = planned["sources"]
    assert (source["rows"], source["kept"], source["probability"]) == (10, 10, 1)
    assert source["tokens"] == sum(line["tokens"] for line in lines[:3])
    derived = yaml.safe_load((job["output_dir"] / "config.yaml").read_text())["derived"]
    assert {name: planned[name] for name in derived.keys() - {"route"}}.items() <= derived.items()
    saved = sum(path.stat().st_size for path in (job["output_dir"] / "epoch-3-step-7").rglob("*.safetensors"))
    assert sum(planned["save_bytes"].values()) == pytest.approx(saved, rel=0.1)


@pytest.fixture
def big(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CHATGLM2_6B))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": [n] * 1560}) + "\n" for n in range(16)))
    return {"model_name_or_path": tmp_path, "train_path": tmp_path / "rows.jsonl"}


def test_the_fastest_setting_that_fits_is_chosen(big):
    roomy, tight = (plan(**big, gpus=1, gpu_memory=memory)["choice"] for memory in (80, 24))
    assert roomy["fits"] and roomy["recomputed_layers"] == 0 and roomy["pack_tokens"] > 2 * 1560
    assert tight["fits"] and 0 < tight["recomputed_layers"] < 28 and tight["zero_stage"] == 1
    assert plan(**big, gpus=4, gpu_memory=48, train_type="all")["choice"]["zero_stage"] > 1
    assert plan(**big, gpus=2, gpu_memory=6, load_in_4bit=True)["choice"]["zero_stage"] < 3


def test_it_says_when_nothing_fits(big):
    text = zerotune("plan", **big, gpus=1, gpu_memory=24, train_type="all").succeeded().out
    assert "No setting fits" in text and "learning rate" in text and "█" in text


@pytest.mark.parametrize(("stage", "more_bytes"), [(1, 4), (2, 2), (3, 2)])
def test_the_plan_counts_the_fp32_sum_of_many_packs(tmp_path, stage, more_bytes):
    (tmp_path / "config.json").write_text(json.dumps(CHATGLM2_6B))
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n + 5] * 500} for n in range(256)])
    options = {"model_name_or_path": tmp_path, "train_path": rows, "train_type": "all", "gpus": 1, "gpu_memory": 999}
    options |= {"zero_stage": stage, "pack_tokens": 500}
    few, many = (plan(**options, global_batch_size=size)["choice"]["device_bytes"] for size in (8, 256))
    assert many - few == pytest.approx(more_bytes * 6.24e9, rel=0.01)
