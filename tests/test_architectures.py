"""Each architecture trains exactly, on the fastest route that is exact for it."""

import pytest
from support import tiny
from support.launch import metrics, write_rows, zerotune
from support.reference import assert_exact
from transformers import AutoModelForSeq2SeqLM

TREE, PADDED, SINGLE = "padding-free packs", "rows padded on the right", "one row at a time"
WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
ROUTED = {"v_head_dim": 6, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

CASES = {
    "mistral": (TREE, WINDOW),
    "qwen2": (TREE, MIXED | {"use_sliding_window": True}),
    "qwen3": (TREE, {}),
    "gemma": (TREE, {}),
    "gemma2": (TREE, MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": (TREE, MIXED),
    "phi": (TREE, {}),
    "phi3": (TREE, WINDOW),
    "cohere": (TREE, {"logit_scale": 0.3}),
    "granite": (TREE, {"logits_scaling": 4.0, "attention_multiplier": 0.2}),
    "olmo2": (TREE, {}),
    "glm4": (TREE, {}),
    "stablelm": (PADDED, {}),
    "starcoder2": (TREE, WINDOW),
    "smollm3": (TREE, {"no_rope_layer_interval": 2}),
    "gpt2": (TREE, {}),
    "gpt_neox": (TREE, {}),
    "gpt_bigcode": (TREE, {"num_key_value_heads": 1}),
    "opt": (TREE, {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2}),
    "mixtral": (TREE, {}),
    "qwen2_moe": (TREE, {}),
    "qwen3_moe": (TREE, {}),
    "deepseek_v3": (TREE, LATENT | ROUTED),
    "gpt_oss": (TREE, MIXED),
    "gptj": (TREE, {"rotary_dim": 4}),
    "bloom": (PADDED, {}),
    "falcon": (PADDED, {"alibi": True}),
    "mamba": (PADDED, {"intermediate_size": 64}),
    "lfm2": (PADDED, {"layer_types": ["conv", "full_attention"]}),
    "llama4_text/chunked": (SINGLE, {"attention_chunk_size": 20, "intermediate_size_mlp": 48}),
    "phi3/long rotary": (SINGLE, {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20}),
    "mixtral/balanced": (SINGLE, {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
}


def route_of(result):
    return next(line for line in result.err.splitlines() if line.startswith("path"))


def write_case(folder, case):
    return tiny.write_model(folder, case.partition("/")[0], **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
def test_all_weights(tmp_path, case):
    result = assert_exact(tmp_path, write_case(tmp_path / "model", case), tiny.awkward_rows(), train_type="all")
    assert CASES[case][0] in route_of(result), result.err
    assert ("fallback" in result.err) == (CASES[case][0] != TREE), result.err


@pytest.mark.parametrize("case", ["gpt2", "gemma2", "mixtral", "bloom", "lfm2", "mixtral/balanced"])
def test_lora_with_recomputation_on_two_ranks_at_stage_3(tmp_path, case):
    targets = ["q_proj", "v_proj"] if "mixtral" in case else "all-linear"
    adapter = tiny.write_adapter(tmp_path / "adapter", write_case(tmp_path / "model", case), targets)
    options = {"ranks": 2, "zero_stage": 3, "gradient_checkpointing": True, "pack_tokens": 26}
    assert CASES[case][0] in route_of(assert_exact(tmp_path, adapter, tiny.awkward_rows(), **options))


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_all_weights_of_expert_models_on_two_ranks_at_stage_3(tmp_path, case):
    options = {"train_type": "all", "ranks": 2, "zero_stage": 3, "pack_tokens": 26}
    assert TREE in route_of(
        assert_exact(tmp_path, write_case(tmp_path / "model", case), tiny.awkward_rows(), **options)
    )


def test_experts_that_are_modules_are_refused_where_ranks_would_hang(tmp_path, job):
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "decoder_start_token_id": 0}
    base = tiny.write_model(
        tmp_path / "m", "switch_transformers", tiny.make_tokenizer(None), AutoModelForSeq2SeqLM, **sizes
    )
    zerotune("train", **job | {"model_name_or_path": base}, ranks=2, zero_stage=3).refused("--zero_stage 2")


def test_dropout_is_on_from_the_first_step_with_a_balancing_loss(tmp_path):
    rows, losses = write_rows(tmp_path / "rows.jsonl", tiny.awkward_rows()), []
    for dropout in (0.0, 0.5):
        base = tiny.write_model(
            tmp_path / f"{dropout}", "mixtral", output_router_logits=True, attention_dropout=dropout
        )
        zerotune("train", model_name_or_path=base, train_path=rows, output_dir=base / "out", max_steps=1).succeeded()
        losses.append(metrics(base / "out")[0]["loss"])
    assert losses[0] != losses[1]


def test_a_leak_between_rows_is_found_even_in_bf16(tmp_path):
    options = {"train_type": "all", "precision": "bf16", "save_dtype": "fp32"}
    result = assert_exact(tmp_path, write_case(tmp_path / "model", "lfm2"), tiny.awkward_rows(), 0.3, **options)
    assert PADDED in route_of(result) and "rows would see each other" in result.err
