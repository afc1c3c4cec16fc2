"""The stand-ins and the head, where the self-check cannot see: in dropout, and at the edges of a number's range."""

import peft
import pytest
import torch
from support import tiny
from support.launch import write_rows, zerotune
from support.reference import load

from zerotune.models.fused import StandIns
from zerotune.models.fused.dropout import dropout
from zerotune.models.fused.lora import lora_forward
from zerotune.models.head import LogitTransform, score_hidden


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
    options["zero_stage"] = 2  # Both then run one pack at a time.
    for name in ("true", "false"):
        zerotune("train", **options, max_steps=3, gradient_checkpointing=name, output_dir=tmp_path / name).succeeded()
    first, second = ((tmp_path / name / "final/adapter_model.safetensors").read_bytes() for name in ("true", "false"))
    assert first == second


def test_an_update_below_the_last_bit_still_moves_the_output():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False))
    layer = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model).bfloat16()[0]
    inputs = torch.randn(512, 256).bfloat16()
    with torch.no_grad():
        before = lora_forward(layer, inputs).float()
        layer.lora_B["default"].weight.normal_(std=1e-4)
        update = inputs.float() @ layer.get_delta_weight("default").float().T
        moved = lora_forward(layer, inputs).float() - before
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("spread", [1, 300])
def test_the_heads_loss_holds_for_targets_too_unlikely_for_fp32(spread):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 50)
    model.get_output_embeddings = lambda: model
    hidden, targets = (spread * torch.randn(20, 8)).requires_grad_(), torch.randint(50, (20,))
    found = score_hidden(hidden, model, LogitTransform(), targets, torch.ones(20)).total
    expected = torch.nn.functional.cross_entropy(model(hidden), targets, reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [hidden, model.bias])) for loss in (found, expected)))


def test_every_part_of_llama_that_has_a_stand_in_is_recognised(adapter):
    stand_ins = StandIns(load(adapter))
    assert len(stand_ins.forwards) == 3 * (7 + 2) + 1
    assert [file.__name__.rpartition(".")[2] for file in stand_ins.rotations] == ["modeling_llama"]
