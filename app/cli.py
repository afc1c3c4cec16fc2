"""The `zerotune` command. Heavy libraries load only after the options have been read."""

import contextlib
import gc
import importlib
import io
import logging
import os
import resource
import sys
import warnings

from zerotune import __version__, ranks, slurm
from zerotune.config.data_options import ShardOptions
from zerotune.config.options import (
    EvalOptions,
    ExportOptions,
    GenerateOptions,
    InspectOptions,
    ModelOptions,
    PlanOptions,
    RunOptions,
)
from zerotune.config.parsing import parse
from zerotune.engine import stopping
from zerotune.engine.crashes import crash
from zerotune.errors import ReportedError, UserError, suggestion

COMMANDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "train": ("Fine-tune a model.", (RunOptions,)),
    "plan": ("Say what a run would do and need, without weights or a GPU.", (PlanOptions, RunOptions)),
    "status": ("Say whether a run is finished, stopped, failed or running.", (RunOptions,)),
    "eval": ("Score a model or adapter on the evaluation and test sets.", (EvalOptions, RunOptions)),
    "export": ("Write a standalone model, with its adapter merged.", (ModelOptions, ExportOptions)),
    "inspect": ("Show rows as the model sees them, with the labels highlighted.", (InspectOptions, RunOptions)),
    "shard": ("Write the training data as tokenised tar shards.", (ShardOptions, RunOptions)),
    "generate": (
        "Answer a prompt, a file of rows or a chat, with the template that training used.",
        (ModelOptions, GenerateOptions),
    ),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    status = 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if argv[:1] in (["train"], ["eval"]):
            slurm.adopt_ranks()
        _quieten_libraries()
        _configure_libraries()
        _allow_many_files()
        _run(argv)
    except ReportedError as error:
        agreed = ranks.agree_on(error)
        ranks.say(f"zerotune: error: {agreed}")
        status = agreed.status
    except KeyboardInterrupt:
        os._exit(130)  # Threads may be waiting for other ranks.
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        crash(error)
    ranks.disconnect()
    return status


def _run(argv: list[str]) -> None:
    command = argv[0] if argv else "--help"
    if command in ("-h", "--help"):
        lines = [f"  {name:10}{description}" for name, (description, _) in COMMANDS.items()]
        print("usage: zerotune COMMAND [options]\n", *lines, "\nzerotune COMMAND --help lists the options.", sep="\n")
    elif command == "--version":
        print(__version__)
    elif command not in COMMANDS:
        hint = suggestion(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UserError(f"There is no command {command}.{hint}")
    else:
        description, holders = COMMANDS[command]
        given = parse(argv[1:], command, description, *holders)
        if command == "train":
            stopping.note_start()
        # The libraries make a million objects that live for good. Looking for garbage among them takes a second.
        gc.disable()
        module = importlib.import_module(f"zerotune.commands.{command}")
        gc.freeze()
        gc.enable()
        module.run(given)


def _configure_libraries() -> None:
    # Or transformers would run code from the hub, and swap it into the model at each evaluation, past the self-check.
    os.environ["USE_HUB_KERNELS"] = "NO"
    # A CPU keeps a kernel for each of the last 1,024 matrix shapes, in half a gigabyte. Packs seldom repeat a shape.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def _allow_many_files() -> None:
    """Each large source stays open, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _quieten_libraries() -> None:
    if os.environ.get("ZEROTUNE_VERBOSE"):
        return
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if ranks.rank() != 0 or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
