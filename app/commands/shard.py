"""`zerotune shard`: writes the training data as tokenised tar shards."""

from zerotune import ranks
from zerotune.commands.preparation import settle_data, training_sources
from zerotune.config.data_options import ShardOptions
from zerotune.config.ds_file import run_options
from zerotune.config.values import Values, build
from zerotune.data.storage.cache import TokenCache
from zerotune.data.storage.sharded import METADATA_FILE, write_corpus
from zerotune.errors import UserError
from zerotune.models.source import ModelSource


def run(given: Values) -> None:
    options, _ = run_options(given, ranks.say)
    if (folder := options.output.output_dir) is None:
        raise UserError("--output_dir is required. Name a new folder for the shards.")
    if ranks.count() > 1:
        raise UserError("zerotune shard uses all cores from one process. Start it without a launcher.")
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"--output_dir {folder} is not empty. Name a new folder for the shards.")
    _, encoder = settle_data(ModelSource.for_run(options), options.data)
    sources = training_sources(TokenCache(encoder))
    for source in sources:
        target = folder / source.name.replace("/", "-") if len(sources) > 1 else folder
        try:
            metadata = write_corpus(target, source, encoder, build(ShardOptions, given).shard_size)
        except OSError as error:
            raise UserError(f"Cannot write to {target}: {error.strerror}. Name another --output_dir.") from None
        ranks.say(f"{source.tally}\nWrote {len(metadata.tar_files):,} shards: --metadata_file {target / METADATA_FILE}")
