"""The options that decide which tokens make which step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zerotune.config.declaration import option

Mode = Literal["auto", "chat", "raw", "glm", "glm2", "glm3", "glm4"]
Objective = Literal["auto", "causal", "seq2seq", "masked", "dpo"]
Mix = Literal["concat", "temperature", "probabilities", "round_robin"]

DEFAULT_MIX_TEMPERATURE = 5.0
DEFAULT_TAR_SHUFFLE_N = 100
CLEANING_DEFAULTS = {
    "min_seq_length": 1,
    "max_seq_length": 512,
    "max_seq_length_diff": 512,
    "max_seq_length_ratio": 512.0,
}


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    train_path: tuple[str, ...] = option((), "What to train on: files, folders, quoted globs or hub datasets.")
    eval_path: tuple[str, ...] = option((), "Sets to evaluate on during training.")
    test_path: tuple[str, ...] = option((), "Sets to evaluate on once, at the end.")
    eval_names: tuple[str, ...] = option((), "A name for each evaluation set. Default: the files' names.")
    objective: Objective = option("auto", "What is learnt. auto follows the model and the rows.")
    encoding: str = option("utf-8", "The text encoding of the data files.")
    prompt_key: str | None = option(None, "The column that holds the prompt, if it has no usual name.")
    answer_key: str | None = option(None, "The column that holds the answer, if it has no usual name.")
    text_key: str | None = option(None, "The column that holds plain text, if it is not called text.")
    prompt_format: str | None = option(None, "Builds the prompt from columns: '{context}\\n\\n{question}'.")
    answer_format: str | None = option(None, "Builds the answer from columns, likewise.")
    ignore_columns: tuple[str, ...] = option(
        (), "Columns and message keys to leave out, whatever they mean.", commas=True
    )
    max_samples: int | None = option(None, "Use only the first this many rows of each source.", at_least=1)
    val_size: float | None = option(
        None, "Hold this share (below 1) or count of each training source out, as an evaluation set.", above=0
    )
    chat_template: str | None = option(
        None, "A Jinja file, a model whose template to take, or chatml. Marker tokens that are missing are added."
    )
    add_tokens: tuple[str, ...] = option((), "New tokens. Their embedding rows are made and trained.")
    system_prompt: str | None = option(None, "The system prompt for rows that have none.")
    mode: Mode = option(
        "auto", "How a row becomes tokens. auto: ChatGLM's own, else chat if the tokenizer has a template, else raw."
    )
    max_len: int | None = option(None, "Most tokens in a row. Default: the model's context, at most 4096.", at_least=2)
    max_src_len: int | None = option(None, "Most tokens in a prompt or source. Default: no limit.", at_least=1)
    max_tgt_len: int | None = option(None, "Most tokens in an answer or target. Default: no limit.", at_least=1)
    is_skip: bool = option(False, "Drop rows that would be cut.")

    src_file_name: tuple[Path, ...] = option((), "Parallel text to train on: the source side of each corpus.")
    tgt_file_name: tuple[Path, ...] = option((), "The target side of each corpus, line by line.")
    eval_src_file_name: tuple[Path, ...] = option((), "Parallel text to evaluate on: the source side of each set.")
    eval_tgt_file_name: tuple[Path, ...] = option((), "The target side of each evaluation set.")
    reverse_lang_direction: bool = option(False, "Swap source and target.")
    src_tags: tuple[str, ...] = option((), "A tag for each corpus, such as <de>, put before each source.")
    eval_src_tags: tuple[str, ...] = option((), "A tag for each parallel evaluation set. Default: src_tags.")
    clean: bool = option(False, "Drop training pairs that break the four limits below.")
    min_seq_length: int | None = option(None, "With clean: fewest tokens on a side. Default: 1.", at_least=0)
    max_seq_length: int | None = option(None, "With clean: most tokens on a side. Default: 512.", at_least=1)
    max_seq_length_diff: int | None = option(
        None, "With clean: the largest difference between the sides' lengths. Default: 512.", at_least=0
    )
    max_seq_length_ratio: float | None = option(
        None, "With clean: the largest ratio of the sides' lengths. Default: 512.", at_least=1
    )

    metadata_file: tuple[Path, ...] = option((), "Shards to train on: each corpus's metadata, from zerotune shard.")
    tar_files: tuple[str, ...] = option((), "For each metadata file, a pattern that beats its list of shards.")

    cache_dir: Path | None = option(None, "Where tokenised data is kept. Default: zerotune in the user's cache folder.")
    cache_size: float = option(50.0, "GB that the cache may hold. What was used longest ago goes first.", at_least=0)
    num_workers: int | None = option(None, "Processes that tokenise. Default: the cores at hand.", at_least=0)


@dataclass(frozen=True)
class BatchOptions:
    """Batches, mixing and length"""

    global_batch_size: int | None = option(None, "Examples per step, over all ranks. Default: 16.", at_least=1)
    per_device_train_batch_size: int | None = option(
        None, "Sets the examples per step to this x gradient_accumulation_steps x ranks.", at_least=1
    )
    gradient_accumulation_steps: int | None = option(None, "See per_device_train_batch_size.", at_least=1)
    tokens_in_batch: int | None = option(None, "Size steps by their tokens, over all ranks, instead.", at_least=1)
    drop_last: bool = option(False, "Leave out an epoch's last step if it is short.")
    shuffle: bool = option(True, "Shuffle the rows anew in each epoch.")
    group_prompts: bool = option(False, "Put rows with the same prompt into one step, which computes it once.")
    mix: Mix | None = option(None, "How several sources share the steps. Default: concat.")
    mix_temperature: float | None = option(None, "Mix in proportion to rows^(1/this). Default: 5.", above=0)
    mix_probabilities: tuple[float, ...] = option((), "Mix by these shares, one per source.", at_least=0, at_most=1)
    shard_strategy: Literal["scatter", "replicate"] = option(
        "scatter", "An epoch over shards is one pass (scatter), or one pass per rank (replicate)."
    )
    tar_shuffle_n: int | None = option(
        None, "Examples from shards are shuffled within windows of this many. Default: 100.", at_least=0, below=2**31
    )
    num_train_epochs: float = option(1.0, "Passes over the data.", above=0)
    max_steps: int | None = option(None, "Train this many steps, whatever num_train_epochs says.", at_least=1)
    seed: int = option(1234, "Seeds the order of rows, new weights and dropout.", at_least=0, below=2**63)


@dataclass(frozen=True)
class ShardOptions:
    """Shards"""

    shard_size: int = option(10_000, "Examples per shard.", at_least=1)


# Ways to say one thing. A source of higher rank that uses one way silences the others below it.
DATA_ALTERNATIVES = (
    ({"global_batch_size"}, {"per_device_train_batch_size", "gradient_accumulation_steps"}, {"tokens_in_batch"}),
    ({"num_train_epochs"}, {"max_steps"}),
    ({"mix_temperature"}, {"mix_probabilities"}),
)
