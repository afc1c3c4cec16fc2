"""Files made to take memory are read or refused within 2 GB."""

import json
import sys

import pyarrow
import pytest
from pyarrow import feather, parquet
from support.launch import shell

MEASURED = """
import resource, sys
from zerotune.cli import main
status = main(sys.argv[1:])
print(max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
sys.exit(status)
"""


def chinese_prompt(path):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 9800))) * 1000
    path.write_text(json.dumps({"prompt": text, "response": "a"}, ensure_ascii=False), encoding="utf-8")


def repeated_cell(path):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 256, ["a" * 20_000_000])
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": cells}), path, compression="zstd", store_schema=False)
    else:
        feather.write_feather(pyarrow.table({"text": cells}), path, compression="zstd")


def many_quoted_cells(path):
    cell = '"' + ("a" * 999 + "\n") * 5000 + '"'
    path.write_text("text,a,b\n" + ",".join([cell] * 3))


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("a.jsonl", chinese_prompt, "5,000,000 tokens"),
        ("a.parquet", repeated_cell, "10,000,000 characters"),
        ("a.arrow", repeated_cell, "10,000,000 characters"),
        ("a.csv", many_quoted_cells, "10,000,000 characters"),
    ],
)
def test_refused_in_bounded_memory(model, tmp_path, name, write, words):
    write(tmp_path / name)
    done = shell(sys.executable, "-c", MEASURED, "plan", "--model_name_or_path", model, "--train_path", tmp_path / name)
    assert int(done.refused(name, words).out) < 2 << 20
