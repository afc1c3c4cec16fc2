"""P-tuning v2 trains what PEFT's prefix tuning would, and PEFT loads the result."""

import peft
import pytest
import torch
from support import tiny
from support.launch import metrics, read_rows, write_rows, zerotune
from support.reference import EXACT, assert_exact, token_mean
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_prefix(folder, base):
    torch.manual_seed(1)
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def with_peft(folder, base):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)


@pytest.mark.parametrize(("model_type", "ranks", "stage"), [("llama", 1, 1), ("gpt2", 2, 2), ("mistral", 2, 3)])
def test_the_update_is_that_of_peft(tmp_path, model_type, ranks, stage):
    base = tiny.write_model(tmp_path / "base", model_type, **{"sliding_window": 12} if model_type == "mistral" else {})
    options = {"train_type": "ptuning", "ranks": ranks, "zero_stage": stage, "gradient_checkpointing": ranks == 2}
    assert_exact(tmp_path, write_prefix(tmp_path / "prefix", base), tiny.awkward_rows(), **options)


def test_a_projected_prefix_is_saved_as_what_it_amounts_to(tmp_path, llama):
    rows = tiny.awkward_rows()[:6]
    options = EXACT | {"model_name_or_path": llama, "train_path": write_rows(tmp_path / "rows.jsonl", rows)}
    options |= {"train_type": "ptuning", "prefix_projection": True, "pre_seq_len": 3, "ranks": 2, "zero_stage": 3}
    zerotune("train", **options, max_steps=3, output_dir=tmp_path / "out").succeeded()
    losses = [line["loss"] for line in metrics(tmp_path / "out")]
    assert losses[2] < losses[0]
    assert token_mean(with_peft(tmp_path / "out/epoch-2-step-2", llama), rows).item() == pytest.approx(
        losses[2], rel=1e-5
    )


def test_generation_in_batches_agrees_with_peft(tmp_path, llama):
    prefix, prompts = write_prefix(tmp_path / "prefix", llama), ["Name a fruit", "What is the colour of the sky?"]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    result = zerotune("generate", model_name_or_path=prefix, input_path=path, max_new_tokens=8, precision="fp32")
    model, tokenizer = with_peft(prefix, llama), AutoTokenizer.from_pretrained(llama)
    for prompt, row in zip(prompts, read_rows(result.succeeded().out), strict=True):
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**ids, max_new_tokens=8, eos_token_id=[2, 4])[0, ids["input_ids"].shape[1] :]
        assert row == {"prompt": prompt, "prediction": tokenizer.decode(output, skip_special_tokens=True).strip()}
