import itertools

import pytest
from data_helpers import describe_model
from support import tiny
from support.launch import write_rows


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    return describe_model(tmp_path_factory.mktemp("described"), tokenizer)


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    return tiny.write_translator(tmp_path_factory.mktemp("translator"), "t5")


@pytest.fixture
def file_of(tmp_path):
    """Writes rows to a new JSON Lines file."""
    numbers = itertools.count()
    return lambda *rows: write_rows(tmp_path / f"rows{next(numbers)}.jsonl", rows)


@pytest.fixture
def encode(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)
