import os

os.environ["HF_HUB_OFFLINE"] = "1"  # Every test makes its own model.
os.environ["DS_ACCELERATOR"] = "cpu"  # but for the tests marked gpu
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import hypothesis
import pytest
import torch
from support import tiny
from support.launch import write_rows

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return tiny.write_model(folder, tokenizer=tiny.make_tokenizer(), num_hidden_layers=3, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, llama):
    return tiny.write_adapter(tmp_path_factory.mktemp("adapter"), llama)


@pytest.fixture
def job(tmp_path, llama):
    """The options of a small run on text."""
    rows = [{"instruction": f"What is {n} and {n}?", "output": f"It is {2 * n}."} for n in range(10)]
    return {
        "model_name_or_path": llama,
        "train_path": write_rows(tmp_path / "sums.jsonl", rows),
        "output_dir": tmp_path / "out",
        "global_batch_size": 4,
        "precision": "fp32",
    }
