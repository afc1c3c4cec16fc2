"""`zerotune shard`: writes the training data as tokenised tar shards."""

from pathlib import Path

from zerotune import new_folder, ranks
from zerotune.commands.preparation import settle_data, training_sources
from zerotune.config.data_options import ShardOptions
from zerotune.config.ds_file import run_options
from zerotune.config.options import RunOptions
from zerotune.config.values import Values, build
from zerotune.data.reading.corpora import training_corpora
from zerotune.data.storage.cache import TokenCache
from zerotune.data.storage.sharded import METADATA_FILE, write_corpus
from zerotune.errors import UserError, cause_and_remedy
from zerotune.models.source import ModelSource


def run(given: Values) -> None:
    options, _ = run_options(given, ranks.say)
    if (folder := options.output.output_dir) is None:
        raise UserError("--output_dir is required. Name a new folder for the shards.")
    if ranks.count() > 1:
        raise UserError("zerotune shard uses all cores from one process. Start it without a launcher.")
    if options.data.val_size:
        ranks.say("--val_size has no effect here: the shards hold all rows, and training holds some out.")
    try:
        with new_folder.filling(folder, last=(METADATA_FILE,)) as aside:
            reports = _write(options, build(ShardOptions, given).shard_size, aside, folder)
    except OSError as error:
        raise UserError(
            f"Cannot write {folder}: {cause_and_remedy(error, folder)}, or name another --output_dir."
        ) from None
    ranks.say("\n".join(reports))


def _write(options: RunOptions, shard_size: int, aside: Path, folder: Path) -> list[str]:
    _, encoder = settle_data(ModelSource.for_run(options), options.data)
    cache = TokenCache(encoder)
    sources, reports = training_sources(cache, training_corpora(encoder.options)), []
    cache.trim()
    for source in sources:
        name = source.name.replace("/", "-") if len(sources) > 1 else ""
        count = len(write_corpus(aside / name, source, encoder, shard_size).tar_files)
        reports.append(f"{source.tally}\nWrote {count:,} shards: --metadata_file {folder / name / METADATA_FILE}")
    return reports
