import json

import pytest
import torch
from chatglm_folders import FIXTURES, VERSIONS, write_folder
from transformers import AutoConfig, AutoModelForCausalLM

from zerotune.errors import UserError
from zerotune.models import chatglm


def write_config(folder, fixture, **changes):
    config = json.loads((FIXTURES / fixture / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("fixture", "key", "value"),
    [
        ("chatglm1-tiny", "position_encoding_2d", False),
        ("chatglm1-tiny", "quantization_bit", 8),
        ("chatglm2-tiny", "add_bias_linear", True),
        ("chatglm2-tiny", "rmsnorm", False),
        ("chatglm2-tiny", "post_layer_norm", False),
        ("chatglm2-tiny", "apply_residual_connection_post_layernorm", True),
        ("chatglm2-tiny", "fp32_residual_connection", True),
        ("chatglm2-tiny", "quantization_bit", 4),
        ("chatglm2-tiny", "pre_seq_len", 16),
        ("chatglm2-tiny", "vision_config", {"patch_size": 14}),
        ("chatglm2-tiny", "chatglm_version", "glm5"),
    ],
)
def test_a_setting_that_does_not_map_is_refused_by_name(tmp_path, fixture, key, value):
    with pytest.raises(UserError, match=key) as refusal:
        AutoConfig.from_pretrained(write_config(tmp_path, fixture, **{key: value}))
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_version_is_found_and_survives_saving(tmp_path, version):
    folder = write_folder(tmp_path / "published", version)
    config = AutoConfig.from_pretrained(folder)
    assert config.chatglm_version == chatglm.ChatGLMConfig.from_pretrained(folder).chatglm_version == version
    config.save_pretrained(tmp_path / "config")
    chatglm.load_tokenizer(folder).save_pretrained(tmp_path / "tokenizer")
    assert [chatglm.version(tmp_path / name) for name in ("published", "config", "tokenizer")] == [version] * 3


@pytest.mark.parametrize(
    ("changes", "code", "version"),
    [
        ({}, None, "glm2"),
        ({}, "roles = ['<|user|>']", "glm3"),
        ({"_name_or_path": "THUDM/chatglm3-6b"}, None, "glm3"),
        ({"rope_ratio": 16}, None, "glm2"),
        ({"rope_ratio": 50}, None, "glm3"),
        ({"rope_ratio": 50}, "roles = []", "glm2"),
        ({"padded_vocab_size": 151552}, None, "glm4"),
        ({"chatglm_version": "glm3"}, "roles = []", "glm3"),
        ({"model_type": "llama"}, None, None),
    ],
)
def test_the_version_without_a_tokenizer_config(tmp_path, changes, code, version):
    if code:
        (tmp_path / "tokenization_chatglm.py").write_text(code)
    assert chatglm.version(write_config(tmp_path, "chatglm2-tiny", **changes)) == version


@pytest.mark.parametrize(("version", "base", "divisor"), [("glm2", 1e4, 16), ("glm3", 16e4, 1), ("glm4", 16e4, 1)])
def test_rope_ratio_divides_positions_in_version_2_and_raises_the_base_later(tmp_path, version, base, divisor):
    model = AutoModelForCausalLM.from_pretrained(write_folder(tmp_path, version, rope_ratio=16))
    _, sin = model.transformer.rotary_pos_emb(torch.zeros(1), torch.tensor([[100]]))
    torch.testing.assert_close(sin[0, 0, :4], (100 / divisor / base ** (torch.arange(4) / 4)).sin())
