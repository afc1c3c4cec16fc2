import json

import pytest
import torch
from chatglm_folders import FIXTURES, VERSIONS, write_folder
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from zerotune.models.chatglm.attention import CACHE

V1, V2 = FIXTURES / "chatglm1-tiny", FIXTURES / "chatglm2-tiny"
GMASK, SOP = 301, 304
both = pytest.mark.parametrize("fixture", [V1, V2], ids=["v1", "v2"])


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def cases(fixture):
    return json.loads((fixture / "expected.json").read_text())["cases"]


def batch(rows, filler, side):
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)


def greedy(model, rows, **options):
    mask = batch([[1] * len(row) for row in rows], 0, "left")
    ids = batch(rows, model.config.pad_token_id, "left")
    output = model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, eos_token_id=None, **options)
    return output[:, ids.shape[1] :].tolist()


@both
@pytest.mark.parametrize("way", ["sdpa", "eager", "recomputed"])
def test_logits_loss_and_gradients_are_the_originals(fixture, way):
    model = load(fixture, attn_implementation="eager" if way == "eager" else None).train()
    assert model.config._attn_implementation == ("eager" if way == "eager" else "sdpa")
    if way == "recomputed":
        model.gradient_checkpointing_enable()
    for case in cases(fixture):
        model.zero_grad()
        output = model(torch.tensor([case["input_ids"]]), labels=torch.tensor([case["labels"]]))
        output.loss.backward()
        assert_close(output.logits[0, -1], torch.tensor(case["last_logits"]), atol=2e-5, rtol=0)
        assert output.logits[0].argmax(-1).tolist() == case["argmax"]
        assert output.loss.item() == pytest.approx(case["loss"], abs=2e-5)
        norms = {name: model.get_parameter(name).grad.norm().item() for name in case["grad_norms"]}
        assert norms == pytest.approx(case["grad_norms"], rel=1e-5)


@both
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_greedy_tokens_are_the_originals_alone_and_left_padded(fixture, options):
    model = load(fixture)
    rows = [row for case in cases(fixture) for row in (case["input_ids"], case["input_ids"][: case["prompt_length"]])]
    expected = [case[key] for case in cases(fixture) for key in ("greedy", "greedy_from_prompt")]
    assert [greedy(model, [row], **options)[0] for row in rows] == expected
    assert greedy(model, rows, **options) == expected


@both
def test_right_padding_changes_no_logit(fixture):
    model = load(fixture)
    rows = [case["input_ids"] for case in cases(fixture)]
    mask = batch([[1] * len(row) for row in rows], 0, "right")
    together = model(batch(rows, model.config.pad_token_id, "right"), attention_mask=mask).logits
    for row, logits in zip(rows, together, strict=True):
        assert_close(logits[: len(row)], model(torch.tensor([row])).logits[0], atol=2e-5, rtol=0)


@both
def test_the_head_is_called_once_on_the_kept_positions(fixture):
    model = load(fixture)
    shapes = []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    ids = torch.tensor([cases(fixture)[0]["input_ids"]])
    kept = model(ids, logits_to_keep=torch.tensor([2, 7])).logits
    assert shapes == [(1, 2, 64)]
    assert_close(kept, model(ids).logits[:, [2, 7]])


@both
def test_embeddings_are_replaced_under_their_original_names(fixture):
    model = load(fixture)
    names = set(model.state_dict())
    model.resize_token_embeddings(328, mean_resizing=False)
    assert set(model.state_dict()) == names
    assert model.config.vocab_size == 328
    assert model(torch.tensor([[327, GMASK, SOP]])).logits.shape == (1, 3, 328)


@pytest.mark.parametrize("version", VERSIONS)
def test_published_shards_load_whole_and_save_under_the_same_names(tmp_path, version):
    folder = write_folder(tmp_path / "published", version)
    published = {}
    for shard in folder.glob("*-of-*"):
        published |= load_file(shard) if shard.suffix == ".safetensors" else torch.load(shard)
    weights = {name: weight for name, weight in published.items() if not name.endswith("inv_freq")}
    model = load(folder)
    assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)

    model.save_pretrained(tmp_path / "saved")
    assert set(load_file(tmp_path / "saved" / "model.safetensors")) == weights.keys() - {"lm_head.weight"}
    assert_close(dict(load(tmp_path / "saved").state_dict()), weights, atol=0, rtol=0)
    before, after = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path / "saved"))
    del before["_name_or_path"], before["transformers_version"]
    assert before.items() <= after.items()
    assert "bidirectional_until_token_id" not in after


@both
def test_a_config_alone_builds_the_same_model(fixture):
    config = AutoConfig.from_pretrained(fixture, trust_remote_code=False)
    built, loaded = AutoModelForCausalLM.from_config(config), load(fixture)
    built.load_state_dict(loaded.state_dict())
    ids = torch.tensor([cases(fixture)[0]["input_ids"]])
    assert_close(built(ids).logits, loaded(ids).logits)
    sizes = ["num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings", "num_attention_heads"]
    assert [getattr(config, name) for name in sizes] == [2, 64, 320, 256, 4]


@both
@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ("all-linear", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
        (["query_key_value", "dense"], {"query_key_value", "dense"}),
    ],
)
def test_adapters_take_effect_and_keep_the_original_names(tmp_path, fixture, targets, adapted):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    model = get_peft_model(load(fixture), config)
    row = cases(fixture)[0]["input_ids"]
    logits = model(input_ids=torch.tensor([row])).logits
    logits.sum().backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)

    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    modules = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in saved}
    assert {f"{module}.weight" for module in modules} <= load_file(fixture / "model.safetensors").keys()
    assert {module.rsplit(".", 1)[1] for module in modules} == adapted
    merged = PeftModel.from_pretrained(load(fixture), tmp_path).merge_and_unload()
    assert_close(merged(torch.tensor([row])).logits, logits, atol=1e-4, rtol=0)
    assert greedy(merged, [row]) == greedy(model, [row])


@pytest.mark.parametrize("setting", ["attention_dropout", "hidden_dropout"])
def test_dropout_acts_in_training_only(setting):
    model, ids = load(V2, **{setting: 0.5}), torch.arange(12)[None]
    plain = load(V2)(ids).logits
    assert_close(model(ids).logits, plain)
    assert not torch.allclose(model.train()(ids).logits, plain, atol=0.01)


def test_v1_gives_each_row_of_a_pack_its_own_logits():
    short, long = [11, GMASK, SOP], [21, 22, 23, 24, 25, 26, GMASK, SOP]
    rows = [[*short, 31, 32, 33], [*short, 31, 34], [*short, 35], [*long, 36, SOP, 37], [*long, 38], [*short, 39]]
    ids, indices, places = [], [], [[]]
    for row, shared in zip(rows, [0, 4, 3, 0, 8, 0], strict=True):
        places.append(places[-1][:shared] + list(range(len(ids), len(ids) + len(row) - shared)))
        ids += row[shared:]
        indices += range(shared, len(row))
    visible = torch.zeros(len(ids), len(ids), dtype=torch.bool)
    for row, own in zip(rows, places[1:], strict=True):
        for index, place in enumerate(own):
            visible[place, own[: max(index + 1, row.index(SOP))]] = True

    def attend(module, query, key, value, attention_mask, *, scaling, layout, **_):
        assert attention_mask is None
        heads = torch.nn.functional.scaled_dot_product_attention(query, key, value, layout, scale=scaling)
        return heads.transpose(1, 2), None

    AttentionInterface.register("by_layout", attend)
    plain, packed = load(V1), load(V1)
    packed.set_attn_implementation("by_layout")
    assert packed.config.bidirectional_until_token_id == SOP
    logits = packed(torch.tensor([ids]), position_ids=torch.tensor([indices]), layout=visible).logits[0]
    for row, own in zip(rows, places[1:], strict=True):
        assert_close(logits[own], plain(torch.tensor([row])).logits[0], atol=2e-5, rtol=0)


def test_v1_keeps_rows_apart_where_their_indices_start_again():
    model = load(V1)
    rows = [case["input_ids"] for case in cases(V1)]
    indices = torch.cat([torch.arange(len(row)) for row in rows])[None]
    flat = model(torch.tensor([rows[0] + rows[1]]), position_ids=indices, use_cache=False).logits
    assert_close(flat, torch.cat([model(torch.tensor([row])).logits for row in rows], dim=1), atol=2e-5, rtol=0)


def test_v1_does_not_guess_the_positions_after_a_cache():
    model = load(V1)
    cache = model(torch.tensor([[11, GMASK, SOP]]), use_cache=True)[CACHE]
    with pytest.raises(ValueError, match="position_ids"):
        model(torch.tensor([[12]]), **{CACHE: cache})


@both
def test_the_forward_pass_compiles_as_one_graph(fixture):
    model, ids = load(fixture), torch.tensor([cases(fixture)[0]["input_ids"]])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(input_ids=ids, use_cache=False).logits, model(ids).logits)
