import json
import subprocess
import sys

import pytest
import torch
from chatglm_folders import FIXTURES, VERSIONS, reference_encoder, special_ids, write_folder
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GlmForCausalLM

from zerotune.errors import UserError
from zerotune.models import chatglm

IDS = torch.arange(5, 45)[None]


def storages(model):
    return {weight.untyped_storage().data_ptr() for weight in model.parameters()}


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        ("glm2", {}),
        ("glm2", {"multi_query_attention": False}),
        ("glm2", {"rope_ratio": 16}),
        ("glm3", {"add_qkv_bias": False, "kv_channels": 8}),
        ("glm4", {}),
    ],
    ids=str,
)
def test_the_native_model_gives_the_same_logits(tmp_path, version, changes):
    model = AutoModelForCausalLM.from_pretrained(write_folder(tmp_path / "published", version, **changes))
    native = chatglm.to_native(model)
    native.save_pretrained(tmp_path / "native")
    reloaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "native", output_loading_info=True)
    assert type(reloaded) is GlmForCausalLM
    assert not any(report.values())
    assert reloaded.generation_config.eos_token_id == model.config.eos_token_id
    assert_close(native(IDS).logits, model(IDS).logits)
    assert_close(reloaded(IDS).logits, model(IDS).logits)


def test_without_multi_query_attention_rows_go_by_head(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_folder(tmp_path, "glm2", multi_query_attention=False))
    fused = model.transformer.encoder.layers[0].self_attention.query_key_value.weight
    keys = chatglm.to_native(model).model.layers[0].self_attn.k_proj.weight
    assert torch.equal(keys[:32], torch.cat([fused[16:32], fused[64:80]]))


def test_the_native_model_copies_no_weight():
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "chatglm2-tiny", dtype=torch.bfloat16)
    native = chatglm.to_native(model)
    assert storages(native) == storages(model)
    assert native.dtype == native.config.dtype == torch.bfloat16


def test_version_1_has_no_native_form():
    with pytest.raises(UserError, match="original layout"):
        chatglm.to_native(AutoModelForCausalLM.from_pretrained(FIXTURES / "chatglm1-tiny"))


READER = """
import json, sys
from transformers import AutoTokenizer, GenerationConfig
tokenizers = [AutoTokenizer.from_pretrained(folder, trust_remote_code=False) for folder in sys.argv[2:]]
ids = [tokenizer.encode(sys.argv[1], add_special_tokens=False) for tokenizer in tokenizers]
print(json.dumps([ids, GenerationConfig.from_pretrained(sys.argv[-2]).eos_token_id]))
"""


def test_plain_transformers_reads_the_exports(tmp_path):
    for version in VERSIONS:
        folder = write_folder(tmp_path / "published" / version, version)
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), chatglm.load_tokenizer(folder)
        (model if version == "glm" else chatglm.to_native(model, tokenizer)).save_pretrained(tmp_path / version)
        tokenizer.save_pretrained(tmp_path / version)
    text = "你好 sop [gMASK]<sop><|user|>\n  the people</s> 👋"
    command = [sys.executable, "-c", READER, text, *(tmp_path / version for version in VERSIONS)]
    ids, stops = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert ids == [reference_encoder(version)(text) for version in VERSIONS]
    assert stops == [special_ids("glm3")[name] for name in ("</s>", "<|user|>", "<|observation|>")]
