"""Runs the data side in this process, from flags as a user gives them."""

import contextlib
import io

import pytest
from support import tiny
from support.launch import ROOT, flags, read_rows

from zerotune.commands import inspect
from zerotune.commands.preparation import prepare_data
from zerotune.config.ds_file import run_options
from zerotune.config.options import InspectOptions, RunOptions
from zerotune.config.parsing import parse
from zerotune.errors import UserError
from zerotune.models.source import ModelSource

FAULTS = ROOT / "tests/fixtures/rows"
PAIRS = [{"instruction": f"What is {n} and {n}?", "output": f"It is {2 * n}."} for n in range(10)]


def describe_model(folder, tokenizer, model_type="llama", **changes):
    """The data side reads no weights."""
    tiny.config_for(model_type, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def given(model, *holders, **options):
    return parse(flags(model_name_or_path=model, **options), "train", "", *holders, RunOptions)


def prepare(model, ranks=1, training=True, **options):
    run, _ = run_options(given(model, **options), print)
    return prepare_data(ModelSource.for_run(run), run, ranks, training)


def listed(example):
    return [(ids.tolist(), labels.tolist()) for ids, labels in example]


def examples_of(dataset):
    return [listed(dataset[index]) for index in range(len(dataset))]


def examples(model, **options):
    return [example for source in prepare(model, **options).steps.sources for example in examples_of(source)]


def sequence(*parts):
    """From unlabelled and labelled ids in turn."""
    labels = [token if number % 2 else -100 for number, part in enumerate(parts) for token in part]
    return [token for part in parts for token in part], labels


def inspected(model, **options):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        inspect.run(given(model, InspectOptions, **options))
    return read_rows(out.getvalue()) if options.get("json") else out.getvalue()


@contextlib.contextmanager
def refused(*words):
    with pytest.raises(UserError) as caught:
        yield
    for word in words:
        assert str(word) in str(caught.value)
