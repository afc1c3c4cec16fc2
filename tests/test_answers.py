"""An answer follows from its own row, and from what was asked for."""

import collections
import json

import pytest
import torch
from support import tiny
from support.launch import read_rows, write_rows, zerotune
from support.reference import load
from transformers import AutoTokenizer, GenerationConfig

PROMPTS = ["The sky is", "a", "Name a fruit: " * 3, "q" * 28, "blue"]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
MODELS = {
    "gpt2": {"max_position_embeddings": 32},  # One prompt is near the context's end.
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24},
    "rwkv": {},  # It reads padding as text.
}


def write_model(folder, model_type, **changes):
    return tiny.write_model(folder, model_type, tiny.make_tokenizer(template=None), **changes)


def answers(tmp_path, model, prompts, **options):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    result = zerotune("generate", model_name_or_path=model, input_path=path, precision="fp32", **options).succeeded()
    return [row["prediction"] for row in read_rows(result.out)]


@pytest.mark.parametrize("model_type", MODELS)
def test_a_batch_gives_each_row_the_answer_that_it_gets_alone(tmp_path, model_type):
    model = write_model(tmp_path / "model", model_type, **MODELS[model_type])
    alone = answers(tmp_path, model, PROMPTS, max_new_tokens=10, batch_size=1)
    assert answers(tmp_path, model, PROMPTS, max_new_tokens=10) == alone
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "response": "a"} for prompt in PROMPTS])
    options = {"eval_metrics": "chrf", "max_new_tokens": 10, "precision": "fp32", "output_dir": tmp_path / "out"}
    zerotune("eval", model_name_or_path=model, eval_path=rows, **options).succeeded()
    (path,) = (tmp_path / "out/predictions").iterdir()
    assert [row["prediction"] for row in read_rows(path.read_text())] == alone


def test_a_sample_does_not_depend_on_the_other_rows(tmp_path, llama):
    options = {"temperature": 1, "max_new_tokens": 6}
    together = answers(tmp_path, llama, PROMPTS + PROMPTS[:1], **options)
    assert answers(tmp_path, llama, PROMPTS[:0:-1], **options, batch_size=2) == together[-2:0:-1]
    assert together[0] != together[-1]
    assert answers(tmp_path, llama, PROMPTS, **options, seed=1) != together[:-1]


def test_temperature_samples_the_whole_softmax_whatever_the_model_prefers(tmp_path):
    model = write_model(tmp_path / "model", "llama")
    GenerationConfig(do_sample=True, top_k=3, top_p=0.2, min_new_tokens=1, eos_token_id=2).save_pretrained(model)
    tokenizer, count = AutoTokenizer.from_pretrained(model), 4000
    drawn = collections.Counter(
        answers(tmp_path, model, ["blue"] * count, temperature=1.5, max_new_tokens=1, batch_size=500)
    )
    expected = collections.Counter()
    chances = (load(model)(torch.tensor([tokenizer.encode("blue")])).logits[0, -1] / 1.5).softmax(-1)
    for token, chance in enumerate(chances.tolist()):
        expected[tokenizer.decode([token], skip_special_tokens=True).strip()] += chance * count
    chi_square = sum((drawn[text] - mean) ** 2 / mean for text, mean in expected.items())
    assert len(drawn) > 80 and chi_square < 1.5 * len(expected)


def test_a_line_comes_out_for_each_line_in_with_its_values(tmp_path, llama):
    lines = [
        '{"prompt": "Hi", "score": 0.5, "more": {"exact": [1.10, 12345678901234567890.5, 1e400, 7, true, null]}',
        '{"prompt": ""',
        '{"prompt": null, "id": 3',
        '{"prompt": "Hi", "prediction": "mine", "text": "0.5"',
    ]
    (tmp_path / "rows.jsonl").write_text("".join(f"{line}}}\n" for line in lines))
    result = zerotune("generate", model_name_or_path=llama, input_path=tmp_path / "rows.jsonl", max_new_tokens=2)
    found = result.succeeded().out.splitlines()
    assert [line.partition(', "prediction_2": ')[0] for line in found] == lines
    assert [json.loads(line)["prediction_2"] is None for line in found] == [False, True, True, False]
