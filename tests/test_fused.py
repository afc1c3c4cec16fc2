"""The stand-ins that the self-check cannot see, because it runs without dropout."""

import pytest
import torch
from support import tiny
from support.launch import write_rows, zerotune

from zerotune.models.fused.dropout import dropout


def test_dropout_keeps_its_share_scales_it_and_follows_torchs_seed():
    inputs = torch.ones(401, 499, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(inputs, 0.3), dropout(inputs, 0.3)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert (first == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.09, abs=0.005)
    assert torch.autograd.grad(first.sum(), inputs)[0].equal(first)
    torch.manual_seed(0)
    assert dropout(inputs, 0.3).equal(first)


def test_a_recomputed_layer_repeats_its_dropout(tmp_path):
    options = {"model_name_or_path": tiny.write_model(tmp_path / "base", "gpt2", attn_pdrop=0.2, resid_pdrop=0.2)}
    options |= {"train_path": write_rows(tmp_path / "rows.jsonl", tiny.awkward_rows()), "lora_dropout": 0.2}
    for name in ("true", "false"):
        zerotune("train", **options, max_steps=3, gradient_checkpointing=name, output_dir=tmp_path / name).succeeded()
    first, second = ((tmp_path / name / "final/adapter_model.safetensors").read_bytes() for name in ("true", "false"))
    assert first == second
