"""Records to examples, with every row counted."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from zerotune.data.dataset import Tally
from zerotune.data.encoders import Encoded, Encoder
from zerotune.data.oddities import oddities_of
from zerotune.data.reading.corpora import Corpus
from zerotune.data.reading.records import Place, Record, located
from zerotune.data.reading.shapes import RowReader
from zerotune.data.rows import BadAnswer
from zerotune.errors import UserError


@dataclass(frozen=True)
class Pipeline:
    corpus: Corpus
    encoder: Encoder

    def records(self) -> Iterator[Record]:
        options = self.encoder.options
        records = self.corpus.records(options.encoding, RowReader(options).header_strength)
        return itertools.islice(records, options.max_samples)

    def encode(self, records: Iterable[Record], tally: Tally) -> Iterator[tuple[Place, Encoded]]:
        """The rows that are kept. Counts into `tally` as it goes."""
        reader = RowReader(self.encoder.options)
        for place, record in records:
            tally.rows += 1
            with located(place):
                if self.corpus.is_cleaned and not self.encoder.is_clean(record):
                    tally.unclean += 1
                    continue
                row = reader(record)
                if isinstance(row, BadAnswer):
                    tally.bad += 1
                    continue
                encoded = Encoded([]) if row is None else self.encoder(row)
            if encoded.was_cut and (self.encoder.options.is_skip or not encoded.examples):
                tally.skipped += 1
            elif not encoded.examples:
                tally.unlabelled += 1
            else:
                tally.kept += 1
                tally.cut += encoded.was_cut
                tally.examples += len(encoded.examples)
                for oddity in oddities_of(row, self.encoder.special_names):
                    setattr(tally, oddity, getattr(tally, oddity) + 1)
                yield place, encoded
        tally.unused_columns = sorted(reader.unused_keys)

    def check_something_is_left(self, tally: Tally) -> None:
        if not tally.rows:
            raise UserError(f"{self.corpus.paths[0]} holds no rows. Check the path.")
        if tally.unclean == tally.rows:
            raise UserError(f"No row is left ({tally}). Widen the limits of --clean.")
        if tally.bad == tally.rows:
            raise UserError(f"No row is left ({tally}). If their label means something else, use --ignore_columns.")
        if not tally.kept:
            raise UserError(
                f"No row is left ({tally}). Check that rows have answers, raise --max_len "
                f"(now {self.encoder.max_len}), or cut long prompts with --max_src_len and without --is_skip."
            )
