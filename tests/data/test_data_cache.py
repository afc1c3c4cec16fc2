"""The token cache: what it is keyed by, workers, races and damage."""

import contextlib
import fcntl
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from data_helpers import PAIRS, describe_model, examples, examples_of, prepare, refused
from support import tiny
from support.launch import Job, zerotune

from zerotune.data.storage import blocks, cache, store

MANY = [{"prompt": f"Row {number}", "completion": "x" * (number % 7)} for number in range(300)]
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def stores(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("*.tokens")}


def test_the_key_is_content_tokenizer_template_and_limits(model, tmp_path, file_of, folder):
    path = file_of(*PAIRS)
    [first] = prepare(model, train_path=path, cache_dir=folder).steps.sources
    written = stores(folder)
    elsewhere = {"train_path": shutil.copy(path, tmp_path / "copy.json"), "cache_dir": folder}
    [copy] = prepare(shutil.copytree(model, tmp_path / "same"), **elsewhere, mix_temperature=2, seed=3).steps.sources
    assert stores(folder) == written and copy.fingerprint == first.fingerprint and "copy.json" in str(copy.tally)

    retemplated = describe_model(tmp_path / "a", tiny.make_tokenizer("Hello" + tiny.CHATML))
    respaced = describe_model(tmp_path / "b", tiny.make_tokenizer(spaces="sentencepiece"))
    changes = [{"model": retemplated}, {"model": respaced}, {"train_path": file_of(*PAIRS[1:])}, {"mode": "raw"}]
    changes += [{"max_len": first.longest - 1}, {"max_src_len": 12}, {"max_tgt_len": 2}, {"system_prompt": "Hi"}]
    usual = {"model": model, "train_path": path, "cache_dir": folder}
    fingerprints = {prepare(**usual | change).steps.sources[0].fingerprint for change in [{}, *changes]}
    assert len(fingerprints) == len(stores(folder)) == len(changes) + 1


def test_a_large_file_is_hashed_again_only_when_it_changes(model, file_of, folder, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", 0)
    path, hashed, file_digest = file_of(*PAIRS), [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: hashed.append(path) or file_digest(path))
    before = examples(model, train_path=path, cache_dir=folder)
    assert examples(model, train_path=path, cache_dir=folder) == before and hashed == [path]
    status = path.stat()
    path.write_text(path.read_text().replace("It is", "So is"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert examples(model, train_path=path, cache_dir=folder) != before


def test_workers_change_nothing(model, tmp_path, file_of, monkeypatch):
    path = file_of(*MANY)
    [alone] = prepare(model, train_path=path, num_workers=0, cache_dir=tmp_path / "one").steps.sources
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 16)
    [shared] = prepare(model, train_path=path, num_workers=3, cache_dir=tmp_path / "three").steps.sources
    assert (examples_of(shared), shared.tally, shared.fingerprint) == (
        examples_of(alone),
        alone.tally,
        alone.fingerprint,
    )
    assert (shared.facts == alone.facts).all()
    bad = file_of(*MANY[:99], {"unknown": "a"}, *MANY[:20])
    bad.write_text(bad.read_text() + "{broken\n")
    with refused("line 100", "unknown"):
        prepare(model, train_path=bad, num_workers=3)
    assert not [child for child in multiprocessing.active_children() if "ForkProcess" in child.name]


@pytest.mark.parametrize("size", [0, 5, -3])
def test_a_damaged_store_is_made_again(model, file_of, folder, size):
    path = file_of(*PAIRS)
    expected = examples(model, train_path=path, cache_dir=folder)
    [file] = folder.glob("*.tokens")
    file.write_bytes(file.read_bytes()[:size])
    assert examples(model, train_path=path, cache_dir=folder) == expected


@pytest.mark.parametrize("least_mapped", [0, 1 << 20])
def test_a_flipped_bit_anywhere_in_the_cache_is_found(model, file_of, folder, monkeypatch, least_mapped):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(store, "LEAST_MAPPED_BYTES", least_mapped)
    path, chance = file_of(*PAIRS), random.Random(0)
    [source] = prepare(model, train_path=path, cache_dir=folder).steps.sources
    expected = examples_of(source), source.facts.tobytes(), source.tally, source.fingerprint
    files = [*folder.glob("*.tokens")] * 40 + [*folder.glob("*.digest")]
    for file in files:
        content = bytearray(file.read_bytes())
        content[chance.randrange(len(content))] ^= 1 << (7 if file.suffix == ".digest" else chance.randrange(8))
        file.write_bytes(content)
        [source] = prepare(model, train_path=path, cache_dir=folder).steps.sources
        assert (examples_of(source), source.facts.tobytes(), source.tally, source.fingerprint) == expected


def test_the_cache_is_bounded_and_keeps_what_a_run_uses(job, file_of, folder):
    def store_of(*rows, **options):
        before = stores(folder)
        zerotune("plan", **job | {"train_path": file_of(*rows), "cache_dir": folder}, **options).succeeded()
        return stores(folder).keys() - before.keys()

    running = Job("train", **job, cache_dir=folder, max_steps=10**6).wait_for_step(job["output_dir"], 1)
    try:
        in_use, first, second = set(stores(folder)), store_of(*MANY[:50]), store_of(*MANY[50:100])
        (folder / "notes.tokens").write_text("mine")
        store_of(*MANY[:50])  # Now the second was used longest ago.
        room = sum(path.stat().st_size for path in folder.iterdir()) / 2**30
        third = store_of(*MANY[:9], cache_size=room)
        assert second and stores(folder).keys() == {"notes.tokens"} | in_use | first | third
        fourth = store_of(*MANY[:8], cache_size=0)
        assert stores(folder).keys() == {"notes.tokens"} | in_use | fourth
    finally:
        running.processes[0].kill()
        running.wait()
    store_of(*MANY[:8], cache_size=0)
    assert stores(folder).keys() == {"notes.tokens"} | fourth


def test_a_cache_that_cannot_be_written(model, file_of):
    path = file_of(*PAIRS)
    with refused("--cache_dir"):
        prepare(model, train_path=path, cache_dir=path / "cache")


def slow_writer(model, path, folder, begun, seconds):
    write_store = cache.write_store

    def write_slowly(*arguments):
        begun.set()
        time.sleep(seconds)
        write_store(*arguments)

    cache.write_store = write_slowly
    prepare(model, train_path=path, cache_dir=folder)


@pytest.fixture
def start_writer(model, folder):
    """Starts another job, and returns once that is tokenising."""
    started = []

    def start(path, seconds):
        begun = FORK.Event()
        started.append(FORK.Process(target=slow_writer, args=(model, path, folder, begun, seconds)))
        started[-1].start()
        assert begun.wait(60)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def test_one_tokenises_while_others_wait(model, file_of, folder, start_writer, monkeypatch):
    good, bad = file_of(*PAIRS), file_of(*PAIRS, {"unknown": "a"})
    start_writer(good, 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_store", lambda *_: pytest.fail("tokenised twice"))
        assert len(examples(model, train_path=good, cache_dir=folder)) == 10
    start_writer(bad, 0.5)
    with refused("line 11"):
        prepare(model, train_path=bad, cache_dir=folder)


def test_a_killed_writer_blocks_nobody_and_leaves_nothing(model, file_of, folder, start_writer):
    path = file_of(*PAIRS)
    start_writer(path, 600).kill()
    assert list(folder.glob(".partial-*"))
    assert len(examples(model, train_path=path, cache_dir=folder)) == 10
    assert not list(folder.glob(".partial-*"))


def stall(model, path, folder):
    encode, parent = blocks._encode, os.getpid()
    blocks.BLOCK_ROWS = 16
    blocks._encode = lambda *arguments: encode(*arguments) if os.getpid() == parent else time.sleep(60)
    prepare(model, train_path=path, cache_dir=folder, num_workers=2)


def test_workers_end_with_a_killed_job(model, file_of, folder):
    job = FORK.Process(target=stall, args=(model, file_of(*MANY), folder))
    job.start()
    while job.is_alive() and len(workers := psutil.Process(job.pid).children()) < 2:
        time.sleep(0.02)
    job.kill()
    job.join()

    def is_working(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_working, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(workers) == 2 and not any(map(is_working, workers))


def test_a_race_without_locks(model, file_of, folder, start_writer, monkeypatch):
    def no_locks(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    path = file_of(*PAIRS)
    loser = start_writer(path, 0.5)
    assert len(examples(model, train_path=path, cache_dir=folder)) == 10
    loser.join(60)
    assert loser.exitcode == 0 and len(stores(folder)) == 1


def test_the_data_side_imports_nothing_heavy():
    modules = "zerotune.data.steps, zerotune.data.storage.cache, zerotune.data.storage.sharded, zerotune.data.templates"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "deepspeed", "pyarrow", "transformers"} & set(loaded)
