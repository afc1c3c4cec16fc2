"""What users do with a trained model."""

import io
import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.launch import read_rows, write_rows, zerotune
from support.reference import load
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = torch.tensor([[1, 9, 77, 130, 5]])
FACTS = [{"prompt": "Name a fruit", "response": "an apple"}, {"prompt": "The sky is", "response": "blue"}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    """Its second answer depends on the first round."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [*FACTS, {"prompt": "The sky is", "response": "no apple", "history": [["Name a fruit", "an apple"]]}]
    options = {
        "train_path": write_rows(folder / "facts.jsonl", rows),
        "system_prompt": "Be brief.",
        "save_total_limit": 1,
    }
    options |= {"max_steps": 60, "learning_rate": 0.02, "precision": "fp32", "output_dir": folder / "out"}
    zerotune("train", model_name_or_path=llama, **options).succeeded()
    return folder / "out"


def type_a_chat():
    sys.stdin = io.StringIO("Name a fruit\nThe sky is\n/clear\nThe sky is\n")


def test_a_prompt_a_file_and_a_chat_use_the_rendering_of_training(tmp_path, trained):
    options = {"model_name_or_path": trained, "precision": "fp32"}
    assert zerotune("generate", **options, prompt="Name a fruit").succeeded().out == "an apple\n"
    path = write_rows(tmp_path / "rows.jsonl", FACTS * 3)
    rows = read_rows(zerotune("generate", **options, input_path=path, batch_size=4).succeeded().out)
    assert rows == [row | {"prediction": row["response"]} for row in FACTS * 3]
    assert zerotune("generate", **options, prepare=type_a_chat).succeeded().out == "an apple\nno apple\nblue\n"


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.bfloat16), ("fp16", torch.float16)])
def test_an_export_answers_in_plain_transformers(tmp_path, trained, dtype, expected):
    zerotune("export", model_name_or_path=trained, output_dir=tmp_path / "merged", save_dtype=dtype).succeeded()
    model, tokenizer = (auto.from_pretrained(tmp_path / "merged") for auto in (AutoModelForCausalLM, AutoTokenizer))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("assistant\nan apple<|im_end|>")
    assert model.dtype == expected
    zerotune("export", model_name_or_path=trained, output_dir=tmp_path / "merged").refused("other work")


def test_an_adapter_on_a_tied_head_does_not_reach_the_embeddings(tmp_path, llama):
    adapter = tiny.write_adapter(tmp_path / "adapter", llama, ["lm_head", "v_proj"])
    zerotune("export", model_name_or_path=adapter, output_dir=tmp_path / "merged", save_dtype="fp32").succeeded()
    torch.testing.assert_close(load(tmp_path / "merged")(IDS).logits, load(adapter)(IDS).logits, atol=1e-4, rtol=1e-4)


def test_a_wrong_base_is_refused_and_a_resharded_one_is_not(tmp_path, trained, llama):
    zerotune("export", model_name_or_path=trained, output_dir=tmp_path / "merged", save_dtype="fp32").succeeded()
    options = {"model_name_or_path": trained, "output_dir": tmp_path / "again"}
    zerotune("export", **options, base_model=tmp_path / "merged").refused("is not the base")
    assert not (tmp_path / "again").exists()
    load(llama).save_pretrained(tmp_path / "moved", max_shard_size="30KB")
    zerotune("export", **options, base_model=tmp_path / "moved").succeeded()


def flip_a_written_bit():
    from transformers import PreTrainedModel

    def save(model, folder, **options):
        own(model, folder, **options)
        content = bytearray((folder / "model.safetensors").read_bytes())
        content[-9] ^= 1
        (folder / "model.safetensors").write_bytes(content)

    own, PreTrainedModel.save_pretrained = PreTrainedModel.save_pretrained, save


def lose_the_written_template():
    from transformers import PreTrainedTokenizerBase

    def save(tokenizer, folder, **options):
        own(tokenizer, folder, **options)
        (folder / "chat_template.jinja").unlink()

    own, PreTrainedTokenizerBase.save_pretrained = PreTrainedTokenizerBase.save_pretrained, save


@pytest.mark.parametrize(
    ("damage", "word"), [(flip_a_written_bit, "weights"), (lose_the_written_template, "tokenizer")]
)
def test_what_does_not_read_back_is_not_published(tmp_path, adapter, damage, word):
    zerotune("export", model_name_or_path=adapter, output_dir=tmp_path / "out", prepare=damage).refused(word, status=1)
    assert not list(tmp_path.iterdir())


def test_weights_that_overflow_fp16_are_refused(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"][3] = 1e5
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    zerotune("export", model_name_or_path=base, output_dir=tmp_path / "out", save_dtype="fp16").refused(
        "model.norm.weight", "bf16"
    )


@pytest.mark.parametrize(("stage", "dtype"), [(1, "fp16"), (3, "bf16")])
def test_final_is_whole_and_in_the_type_asked_for(job, stage, dtype):
    result = zerotune("train", **job, ranks=2, train_type="all", zero_stage=stage, save_dtype=dtype).succeeded()
    final, base = job["output_dir"] / "final", load_file(job["model_name_or_path"] / "model.safetensors")
    saved, expected = load_file(final / "model.safetensors"), {"fp16": "float16", "bf16": "bfloat16"}[dtype]
    assert {str(weight.dtype) for weight in saved.values()} == {f"torch.{expected}"}
    assert json.loads((final / "config.json").read_text())["dtype"] == expected
    torch.testing.assert_close(saved, base, check_dtype=False, atol=0.01, rtol=0)
    count = sum(weight.numel() for weight in base.values())
    assert f"{count:,} of {count:,} parameters" in result.err and len(result.err.splitlines()) < 15


def test_lora_learns_a_stop_token_that_pre_training_never_saw(tmp_path):
    model = load(tiny.write_model(tmp_path / "base", tokenizer=tiny.make_tokenizer()))
    model.lm_head.weight.data[3:5] = 0
    model.save_pretrained(tmp_path / "base")
    options = {"train_path": write_rows(tmp_path / "facts.jsonl", FACTS), "max_steps": 60, "learning_rate": 0.02}
    zerotune(
        "train", model_name_or_path=tmp_path / "base", output_dir=tmp_path / "out", save_total_limit=1, **options
    ).succeeded()
    zerotune("export", model_name_or_path=tmp_path / "out", output_dir=tmp_path / "merged").succeeded()
    for name in ("out", "merged"):
        assert zerotune("generate", model_name_or_path=tmp_path / name, prompt="The sky is").succeeded().out == "blue\n"


def test_the_end_token_is_learnt_also_where_it_pads(tmp_path):
    tokenizer = tiny.make_tokenizer(template=None)
    tokenizer.pad_token = tokenizer.eos_token
    base = tiny.write_model(tmp_path / "base", "bloom", tokenizer, pad_token_id=2)  # BLOOM trains on padded rows.
    options = {"train_path": write_rows(tmp_path / "facts.jsonl", FACTS), "max_steps": 40, "learning_rate": 0.01}
    zerotune(
        "train", model_name_or_path=base, output_dir=tmp_path / "out", train_type="all", save_total_limit=1, **options
    ).succeeded()
    assert zerotune("generate", model_name_or_path=tmp_path / "out", prompt="The sky is").succeeded().out == "blue\n"
