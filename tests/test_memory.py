"""No process holds more of a model than it must."""

import os
import re
from pathlib import Path

import pytest
from support import tiny
from support.launch import write_rows, zerotune


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Many small layers, so that a whole one is little beside the model."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    return tiny.write_model(tmp_path_factory.mktemp("large"), **sizes)


def report_growth(module, name):
    """Prints how far the process's memory peaks above its level at the start of that function, and exits."""

    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def measured(*args):
        Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmRSS")
        function(*args)
        os.write(1, f"{1024 * (kilobytes('VmHWM') - before)}\n".encode())
        os._exit(0)

    function = getattr(module, name)
    setattr(module, name, measured)


def measure_loading():
    from zerotune.commands import assembly

    report_growth(assembly, "load")


def measure_export():
    from zerotune.commands import export

    report_growth(export, "run")


def measure_generation():
    from zerotune.models.generation import Generator

    report_growth(Generator, "__call__")


def copies(result, folder):
    return [int(line) / (folder / "model.safetensors").stat().st_size for line in result.succeeded().out.split()]


def test_zero3_never_holds_the_whole_model_on_one_rank(tmp_path, large):
    options = {"train_path": write_rows(tmp_path / "rows.jsonl", tiny.awkward_rows()), "precision": "fp32", "ranks": 4}
    result = zerotune(
        "train", model_name_or_path=large, output_dir=tmp_path / "out", zero_stage=3, prepare=measure_loading, **options
    )
    assert max(copies(result, large)) < 0.7


@pytest.mark.parametrize(("dtype", "most"), [("fp32", 1.35), ("bf16", 0.85)])
def test_an_export_takes_about_one_copy(tmp_path, large, dtype, most):
    adapter = tiny.write_adapter(tmp_path / "adapter", large)
    result = zerotune(
        "export", model_name_or_path=adapter, output_dir=tmp_path / "out", save_dtype=dtype, prepare=measure_export
    )
    assert copies(result, large)[0] < most


def test_generation_does_not_copy_the_head_for_each_row(tmp_path):
    base = tiny.write_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(), hidden_size=512, vocab_size=8192)
    options = {"input_path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hello"}] * 32), "precision": "bf16"}
    adapter = tiny.write_adapter(tmp_path / "adapter", base)
    result = zerotune("generate", model_name_or_path=adapter, max_new_tokens=1, prepare=measure_generation, **options)
    assert copies(result, base)[0] < 3
