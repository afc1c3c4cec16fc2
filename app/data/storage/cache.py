"""Each source is tokenised once. A store appears whole or not at all, so the lock only saves work."""

import fcntl
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from zerotune import __version__, durable
from zerotune.config.data_options import CLEANING_DEFAULTS
from zerotune.data.dataset import PromptDataset, Tally
from zerotune.data.encoders import Encoder
from zerotune.data.pipeline import Pipeline
from zerotune.data.reading.corpora import Corpus
from zerotune.data.reading.records import reading
from zerotune.data.storage.blocks import Block, encode_blocks
from zerotune.data.storage.eviction import evict, mark_in_use
from zerotune.data.storage.fingerprints import digest_of, file_digest, tokenizer_signature
from zerotune.data.storage.store import STORE_FORMAT, StoredDataset, write_store
from zerotune.errors import UserError, cause_and_remedy

KEYED_OPTIONS = (
    *("objective", "mode", "system_prompt", "encoding", "prompt_key", "answer_key", "text_key"),
    *("prompt_format", "answer_format", "ignore_columns", "max_samples"),
    *("max_len", "max_src_len", "max_tgt_len", "is_skip", *CLEANING_DEFAULTS),
)
ALWAYS_HASHED_BYTES = 1 << 24


class TokenCache:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "zerotune"
        self.folder = encoder.options.cache_dir or usual

    def dataset(self, corpus: Corpus) -> PromptDataset:
        found = self._stored(corpus)
        found.tally.notes = list(corpus.notes)
        return found

    def _stored(self, corpus: Corpus) -> PromptDataset:
        path = self._path(corpus)
        mark_in_use(path)
        if found := _open(path, corpus):
            return found
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _turn_to_write(path.with_suffix(".lock")):
                if found := _open(path, corpus):
                    return found
                self._write(path, corpus)
            return StoredDataset(path, corpus.name, corpus.title)
        except OSError as error:
            if found := _open(path, corpus):  # Where locks do not reach, another writer may have won.
                return found
            raise UserError(
                f"Cannot write the token cache in {self.folder}: {cause_and_remedy(error, self.folder)}, "
                "or name another --cache_dir."
            ) from None

    def trim(self) -> None:
        """After a command has opened all its sources, so that none goes to make room for another."""
        with suppress(OSError):
            evict(self.folder, self.encoder.options.cache_size * 2**30)

    def _path(self, corpus: Corpus) -> Path:
        contents = [self._content_digest(path) for path in corpus.paths]
        return self.folder / f"{digest_of([self._settings, corpus.settings, contents])[:40]}.tokens"

    @functools.cached_property
    def _settings(self) -> list[object]:
        template, options = self.encoder.template, self.encoder.options
        rendering = template and [type(template).__name__, tokenizer_signature(template.tokenizer)]
        values = [getattr(options, name) for name in KEYED_OPTIONS]
        return [STORE_FORMAT, __version__, rendering, self.encoder.vocabulary, values]

    def _content_digest(self, path: Path) -> str:
        """A large file's is remembered for as long as the file system shows no change to it."""
        with reading(path):
            status = path.stat()
            if status.st_size <= ALWAYS_HASHED_BYTES:
                return file_digest(path)
            state = [path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            note = self.folder / f"{digest_of(state)[:40]}.digest"
            with suppress(OSError):  # A damaged note only leads to another key, and so to a new store.
                return note.read_text(errors="replace")
            digest = file_digest(path)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with _written_aside(note) as file:
                file.write(digest.encode())
        return digest

    def _write(self, path: Path, corpus: Corpus) -> None:
        pipeline, tally = Pipeline(corpus, self.encoder), Tally(corpus.title)
        with _written_aside(path) as file:
            blocks = encode_blocks(pipeline, self.encoder.options.num_workers)
            write_store(file, _with_progress(blocks, corpus.title), tally)
            pipeline.check_something_is_left(tally)
            if self._path(corpus) != path:
                raise UserError(f"{corpus.title} changed while it was read. Start again once it is whole.")


def _open(path: Path, corpus: Corpus) -> PromptDataset | None:
    try:
        return StoredDataset(path, corpus.name, corpus.title)
    except (OSError, ValueError):
        return None


def _with_progress(blocks: Iterator[Block], title: str) -> Iterator[Block]:
    with tqdm(desc=f"Tokenising {title}", unit=" rows", delay=1, leave=False, disable=not sys.stderr.isatty()) as bar:
        for block in blocks:
            bar.update(block.tally.rows)
            yield block


@contextmanager
def _written_aside(path: Path) -> Iterator[BinaryIO]:
    with durable.writing(path) as file:
        yield file
    for leftover in path.parent.glob(f"{durable.ASIDE}*-{path.name}"):  # of writers that were killed
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def _turn_to_write(path: Path) -> Iterator[None]:
    """A POSIX lock: it has no time limit, ends with its process, and is not handed down to forked workers.

    A writer leaves its complaint about the data in the lock file, so that those who wait need not each find it again.
    """
    with path.open("a+b", buffering=0) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            if complaint := file.read():
                raise UserError(complaint.decode(errors="replace")) from None
        except OSError:  # This file system has no locks, so everyone writes.
            pass
        file.truncate(0)
        try:
            yield
        except UserError as error:
            file.write(str(error).encode(errors="replace"))
            raise
