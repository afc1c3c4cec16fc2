"""Files as people save them give the clean file's examples, or a message that names the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time

import pyarrow
import pytest
from data_helpers import FAULTS, examples, inspected, prepare, refused
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from zerotune.data.reading import json_text
from zerotune.data.reading.records import MAX_ROW_CHARACTERS

ROWS = [
    {"question": 'Say "007", twice;\nthen stop', "answer": "007"},
    {"question": " 你好\tÉ ", "answer": "NA"},
    {"question": "Half of 3?", "answer": "1.50"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer"), **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **dialect).writerows([header, *map(dict.values, ROWS)])
    return out.getvalue()


SAVED = {
    "array.json": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "lines.json": LINES,
    "pretty-objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "keys.jsonl": LINES.replace('"question"', '" Question "').replace('"answer"', '"ANSWER"'),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "plain.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "excel.csv": "\ufeff" + table(";", ("Question ", " Answer")).replace("\n", "\r\n") + ";\r\n\r\n",
    "titled.csv": "Summary\nExported today, by me\n\n" + table(),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "tabs.txt": table("\t"),
    "commas.txt": table(),
}


@pytest.fixture
def clean(model, file_of, tokenizer):
    found = examples(model, train_path=file_of(*ROWS), mode="raw")
    assert [tokenizer.decode(ids) for [(ids, _)] in found] == [f"{r['question']}{r['answer']}</s>" for r in ROWS]
    return found


@pytest.mark.parametrize("name", SAVED)
def test_text_formats(model, tmp_path, clean, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(SAVED[name].encode()))
    assert examples(model, train_path=[tmp_path / name, tmp_path / f"{name}.gz"], mode="raw") == clean * 2


def test_columnar_formats(model, tmp_path, clean):
    rows = pyarrow.Table.from_pylist(ROWS)
    paths = [tmp_path / name for name in ("a.parquet", "file.arrow", "stream.arrow")]
    parquet.write_table(rows, paths[0])
    for path, new in zip(paths[1:], (ipc.new_file, ipc.new_stream), strict=True):
        with new(path, rows.schema) as writer:
            writer.write(rows)
    assert examples(model, train_path=paths, mode="raw") == clean * 3


def test_another_encoding_is_named(model, tmp_path, clean):
    (path := tmp_path / "a.csv").write_bytes(table().encode("utf-16"))
    with refused(path, "--encoding"):
        prepare(model, train_path=path)
    assert examples(model, train_path=path, mode="raw", encoding="utf-16") == clean
    with refused("--encoding", "rot13"):
        prepare(model, train_path=path, encoding="rot13")


def test_a_line_of_plain_text_is_a_document(model, tmp_path, file_of):
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfOne.\r\n\r\n Two \n")
    assert examples(model, train_path=path) == examples(model, train_path=file_of({"text": "One."}, {"text": " Two "}))


def test_folders_and_globs_are_one_source(model, tmp_path, clean):
    (folder := tmp_path / "corpus/inner").mkdir(parents=True)
    for number, row in enumerate(ROWS):
        (folder / f"part{number}.json").write_text(json.dumps([row]))
    for other in ("README.txt", ".hidden.json", "notes.md"):
        (folder / other).write_text("no rows")
    for location in (folder.parent, folder / "part*.json", tmp_path / "corpus/**/part?.json"):
        assert len(prepare(model, train_path=location).steps.sources) == 1
        assert examples(model, train_path=location, mode="raw") == clean
    (folder / "test.json").write_text(LINES)
    with refused("several splits", "test.json"):
        prepare(model, train_path=folder)


def test_spaces_after_separators_beside_quoted_ones(model, file_of):
    rows = [("Name the capital", "France", "Paris"), ("Add the numbers", "2,3", "5")]
    plain = file_of(*(dict(zip(("instruction", "input", "output"), row, strict=True)) for row in rows))
    assert examples(model, train_path=FAULTS / "spaced.csv") == examples(model, train_path=plain)


def test_a_folder_is_read_whole_or_says_what_was_not(model, tmp_path, clean, monkeypatch):
    first, second, third = (line.encode() for line in LINES.splitlines())
    (folder := tmp_path / "my [data]").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (folder / "license_questions.jsonl").write_bytes(first)
    (tmp_path / "elsewhere/a.jsonl.bz2").write_bytes(bz2.compress(second))
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / "part.jsonl.xz").write_bytes(lzma.compress(third))
    (folder / "rest.jsonl.zst").write_bytes(pyarrow.compress(LINES.encode(), "zstd", asbytes=True))
    (folder / "notes.md").touch()
    assert examples(model, train_path=folder, mode="raw") == clean * 2
    assert "files not read (not a data format): notes.md" in str(
        prepare(model, train_path=folder).steps.sources[0].tally
    )
    monkeypatch.chdir(folder)
    assert examples(model, train_path="*.zst", mode="raw") == clean
    (folder / "gone.jsonl").symlink_to("nowhere")
    with refused("gone.jsonl", "nowhere"):
        prepare(model, train_path=folder)
    (folder / "gone.jsonl").unlink()
    (folder / "more.jsonl.lz4").touch()
    for location in (folder, "m*"):
        with refused("more.jsonl.lz4", "Unpack"):
            prepare(model, train_path=location)


def test_a_hub_dataset_is_read_from_the_hub_cache(model, tmp_path, clean, monkeypatch):
    repository, commit = tmp_path / "hub/datasets--someone--sums", "a" * 40
    (data := repository / "snapshots" / commit / "data").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (data / "train-0.jsonl").write_text(LINES, encoding="utf-8")
    (data / "validation-0.jsonl").write_text(json.dumps(ROWS[0]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert examples(model, train_path="someone/sums", mode="raw") == clean
    assert examples(model, train_path="someone/sums:data/val*", mode="raw") == clean[:1]
    prepared = prepare(model, train_path="someone/sums", eval_path="someone/sums")
    assert (prepared.options.data.train_path, len(prepared.eval_sets[0])) == (("someone/sums",), 1)
    with refused("someone/else", "neither"):
        prepare(model, train_path="someone/else")
    (data / "train-0.jsonl").rename(data / "train_sft-00000-of-00001.jsonl")
    (data / "train_gen-00000-of-00001.jsonl").write_text(LINES, encoding="utf-8")
    with refused("several splits", "train_sft", "train_gen", "someone/sums:PATTERN"):
        prepare(model, train_path="someone/sums")


GOOD = '{"question": "a", "answer": "b"}\n'
BAD = {
    "broken.jsonl": (GOOD + '\n{"question": "a", "answer" "b"}\n' + GOOD, "line 3", "not valid JSON"),
    "unclosed.jsonl": (GOOD + GOOD[:-2] + "\n" + GOOD, "line 2", "not valid JSON"),
    "short.json": ("[\n" + GOOD + ",", "ends too early"),
    "scalar.jsonl": (GOOD + "7\n", "line 2", "JSON object"),
    "twice.jsonl": ('{"question": "a", "answer": "b", "answer": "c"}', "line 1", "twice"),
    "columns.jsonl": (GOOD + '{"q": "a", "a": "b"}', "line 2", "--prompt_key"),
    "typo.jsonl": ('{"instruction": "a", "inptu": "c", "output": "b"}', "line 1", "'input'"),
    "half.jsonl": ('{"question": "\\ud83d", "answer": "b"}', "line 1", "half of a character"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}]}', "line 1", "user?"),
    "image.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Only text"),
    "nested.jsonl": (GOOD[:-2] + ', "x": ' + "[" * 70 + "]" * 70 + "}", "line 1", "64 levels"),
    "abyss.jsonl": ('{"x": ' + "[" * 200_000, "64 levels"),
    "digits.jsonl": ('{"x": ' + "1" * 5000 + "}", "digits"),
    "empty.json": ("\n", "no rows"),
    "cells.csv": ('question,answer\n"a\nb",c\nd,e,f\n', "line 4", "3 cells"),
    "quote.csv": ('question,answer\na,b\n"c,d\n', "line 3", "quote"),
    "repeated.csv": ("question,answer,answer\na,b,c\n", "line 1", "two columns"),
    "unknown.csv": ("q;a\nb;c\n", "line 2", "q, a"),
    "stray-quote.tsv": ((FAULTS / "stray-quote.tsv").read_text(), "line 2", "3 lines"),
    "stray-quote.csv": ((FAULTS / "stray-quote.tsv").read_text().replace("\t", ","), "line 2", "3 lines"),
    "false-header.csv": ((FAULTS / "false-header.csv").read_text(), "line 2", "id, body, type"),
    "fake.jsonl.xz": (GOOD, "damaged"),
    "fake.jsonl.zst": (GOOD, "Cannot read"),
    "fake.parquet": ("PAR1 no", "Parquet"),
    "fake.jsonl.gz": (GOOD, "gzip"),
    "book.xlsx": ("", "format"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files(model, tmp_path, name):
    content, *words = BAD[name]
    (tmp_path / name).write_text(content)
    with refused(name, *words):
        prepare(model, train_path=tmp_path / name)


def test_a_missing_file_gets_a_suggestion(model, file_of):
    path = file_of(*ROWS)
    with refused("No such file", f"Did you mean {path.name}"):
        prepare(model, train_path=path.with_name("rows.jsonl"))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_a_huge_row_is_refused_quickly(model, tmp_path, name, start):
    (tmp_path / name).write_text(start + "a" * 2 * MAX_ROW_CHARACTERS)
    began = time.process_time()
    with refused(name, "10,000,000 characters"):
        inspected(model, train_path=tmp_path / name)
    assert time.process_time() - began < 3


VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=5), st.integers(1, 9), st.booleans())
def test_json_is_read_alike_wherever_a_chunk_ends(rows, chunk, is_array):
    text = json.dumps(rows, indent=1) if is_array else "\n".join(map(json.dumps, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "READ_AHEAD", chunk)
        records = list(json_text.json_records(io.StringIO(text), "a.json"))
    assert [record for _, record in records] == rows
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(" {" if is_array else "{")]
    assert [place.line for place, _ in records] == starts
