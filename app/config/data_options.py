"""The options that decide which tokens make which step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zerotune.config.declaration import option

Mode = Literal["auto", "chat", "raw"]
Objective = Literal["auto", "causal", "seq2seq", "masked", "dpo"]


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    train_path: tuple[Path, ...] = option((), "JSON or JSON Lines files to train on.", required=True)
    eval_path: tuple[Path, ...] = option((), "Sets to evaluate on during training.")
    test_path: tuple[Path, ...] = option((), "Sets to evaluate on once, at the end.")
    objective: Objective = option("auto", "What is learnt. auto follows the model and the rows.")
    encoding: str = option("utf-8", "The text encoding of the data files.")
    prompt_key: str | None = option(None, "The column that holds the prompt, if it has no usual name.")
    answer_key: str | None = option(None, "The column that holds the answer, if it has no usual name.")
    system_prompt: str | None = option(None, "The system prompt for rows that have none.")
    mode: Mode = option("auto", "How a row becomes tokens. auto: chat if the tokenizer has a template, else raw.")
    max_len: int | None = option(None, "Most tokens in a row. Default: the model's context, at most 4096.", at_least=2)
    max_src_len: int | None = option(None, "Most tokens in a prompt. Default: no limit.", at_least=1)
    is_skip: bool = option(False, "Drop rows that would be cut.")


@dataclass(frozen=True)
class BatchOptions:
    """Batches and length"""

    global_batch_size: int | None = option(None, "Examples per step, over all ranks. Default: 16.", at_least=1)
    per_device_train_batch_size: int | None = option(
        None, "Sets the examples per step to this x gradient_accumulation_steps x ranks.", at_least=1
    )
    gradient_accumulation_steps: int | None = option(None, "See per_device_train_batch_size.", at_least=1)
    drop_last: bool = option(False, "Leave out an epoch's last step if it is short.")
    shuffle: bool = option(True, "Shuffle the rows anew in each epoch.")
    num_train_epochs: float = option(1.0, "Passes over the data.", above=0)
    max_steps: int | None = option(None, "Train this many steps, whatever num_train_epochs says.", at_least=1)
    seed: int = option(1234, "Seeds the order of rows, new weights and dropout.", at_least=0, below=2**63)


# Ways to say one thing. A source of higher rank that uses one way silences the others below it.
DATA_ALTERNATIVES = (
    ({"global_batch_size"}, {"per_device_train_batch_size", "gradient_accumulation_steps"}),
    ({"num_train_epochs"}, {"max_steps"}),
)
