"""Tar shards: written, read in place, mixed, and refused when they do not fit."""

import collections
import json
import tarfile

import pytest
from data_helpers import PAIRS, describe_model, examples, given, inspected, listed, prepare, refused
from support import tiny
from support.launch import metrics, write_rows, zerotune

from zerotune.commands import shard
from zerotune.config.data_options import ShardOptions

ROWS = [*PAIRS, {"instruction": "Again", "output": "Yes", "history": [["Hello", "Hi"]]}]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "sums.jsonl", ROWS)


@pytest.fixture
def metadata(model, tmp_path, rows):
    shard.run(given(model, ShardOptions, train_path=rows, output_dir=tmp_path / "shards", shard_size=4))
    return tmp_path / "shards/metadata.json"


def run_of(steps, first, last):
    return [str(listed(example)) for step in range(first, last + 1) for example in steps[step].examples]


def test_shards_are_plain_tar_files_of_json(model, rows, metadata):
    described, members = json.loads(metadata.read_text()), []
    assert (len(described["tar_files"]), described["num_examples"]) == (3, 11)
    for name in described["tar_files"]:
        with tarfile.open(metadata.parent / name) as tar:
            members += [json.load(tar.extractfile(member)) for member in tar if not member.name.startswith("__")]
    expected = examples(model, train_path=rows)
    assert [[(part["input_ids"], part["labels"]) for part in member] for member in members] == expected
    assert examples(model, metadata_file=metadata) == expected
    assert inspected(model, metadata_file=metadata, json=True) == inspected(model, train_path=rows, json=True)
    stored, sharded = prepare(model, train_path=rows, metadata_file=metadata).steps.sources
    assert (stored.facts == sharded.facts).all() and stored.seen_ids.tolist() == sharded.seen_ids.tolist()
    assert (stored.name, sharded.name) == ("sums", "sums-2")


@pytest.mark.parametrize("pattern", ["shard-{1..2}.tar", "shard-_OP_1..2_CL_.tar", "shard-[12].tar"])
def test_a_pattern_beats_the_list(model, rows, metadata, pattern):
    moved = metadata.parent.rename(metadata.parent.with_name("moved"))
    described = (moved / "metadata.json").rename(rows.with_name("alone.json"))
    assert examples(model, metadata_file=described, tar_files=moved / pattern) == examples(model, train_path=rows)[4:]


@pytest.mark.parametrize("options", [{"global_batch_size": 3, "tar_shuffle_n": 3}, {"tokens_in_batch": 100}])
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_scatter_and_replicate(model, metadata, ranks, options):
    lone = prepare(model, metadata_file=metadata, **options).steps
    scattered = prepare(model, ranks, metadata_file=metadata, **options).steps
    once, second = run_of(lone, 1, lone.per_epoch), run_of(lone, lone.per_epoch + 1, 2 * lone.per_epoch)
    assert len(once) == len(set(once)) == 11 and once != second and sorted(once) == sorted(second)
    assert run_of(scattered, 1, scattered.per_epoch) == once and scattered.identity == lone.identity
    replicated = prepare(model, ranks, metadata_file=metadata, shard_strategy="replicate", **options).steps
    found = run_of(replicated, 1, replicated.per_epoch)
    assert collections.Counter(found) == dict.fromkeys(once, ranks)
    assert len({tuple(found[start : start + 11]) for start in range(0, len(found), 11)}) == ranks


def test_shards_that_do_not_fit(model, tmp_path, rows, metadata):
    respaced = describe_model(tmp_path / "a", tiny.make_tokenizer(spaces="sentencepiece"))
    retemplated = describe_model(tmp_path / "b", tiny.make_tokenizer("Hello" + tiny.CHATML))
    one = metadata.parent / "shard-0.tar"
    for options, word in [
        ({"model": respaced}, "another tokenizer"),
        ({"model": retemplated}, "another chat template"),
        ({"mode": "raw"}, "--mode (chat)"),
        ({"max_src_len": 20}, "--max_src_len"),
        ({"max_len": 9}, "--max_len is 9"),
        ({"tar_files": [one, one]}, "2 patterns for 1"),
        ({"tar_files": metadata.parent / "shard-{0..999999999999}.tar"}, "shard-3.tar"),
        ({"tar_files": rows}, "not a whole shard"),
        ({"metadata_file": rows}, "zerotune shard"),
    ]:
        with refused(word):
            prepare(**{"model": model, "metadata_file": metadata} | options)
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"format": 99}))
    with refused("newer zerotune"):
        prepare(model, metadata_file=metadata)


def test_damage_is_noticed(model, metadata):
    path = metadata.parent / "shard-1.tar"
    content = path.read_bytes()
    path.write_bytes(content.replace(b"[3,", b"[4,", 1))
    with refused(path, "damaged"):
        examples(model, metadata_file=metadata)
    path.write_bytes(content[: content.rindex(b"labels")])
    with refused(path, "not a whole shard"):
        prepare(model, metadata_file=metadata)


def test_the_command_writes_a_corpus_per_source(model, tmp_path, file_of):
    paths = [file_of({"prompt": f"Why {n}?", "chosen": "So.", "rejected": "No."}) for n in range(2)]
    options = {"model_name_or_path": model, "train_path": paths, "output_dir": tmp_path / "out", "mode": "raw"}
    zerotune("shard", **options).succeeded()
    written = [tmp_path / "out" / path.stem / "metadata.json" for path in paths]
    assert examples(model, metadata_file=written) == examples(model, train_path=paths, mode="raw")
    zerotune("shard", **options).refused("not empty")


def test_a_mix_of_shards_and_files_trains_alike_on_one_rank_and_two(llama, tmp_path, file_of, metadata):
    options = {"model_name_or_path": llama, "metadata_file": metadata, "train_path": file_of({"text": "The sky."})}
    options |= {"mix_probabilities": [0.25, 0.75], "global_batch_size": 4, "max_steps": 4, "precision": "fp32"}
    for ranks in (2, 1):  # The two race for an empty cache.
        zerotune("train", ranks=ranks, output_dir=tmp_path / str(ranks), cache_dir=tmp_path, **options).succeeded()
    one, two = ([line["loss"] for line in metrics(tmp_path / name)] for name in "12")
    assert len(one) == 4 and two == pytest.approx(one, rel=1e-4)
