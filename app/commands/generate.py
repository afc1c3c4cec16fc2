"""`zerotune generate`: answers a prompt, a file of rows or a chat, with the rendering that training used."""

import collections
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from zerotune import ranks
from zerotune.commands import preparation
from zerotune.config.data_options import DataOptions
from zerotune.config.options import GenerateOptions, ModelOptions
from zerotune.config.unused import unused_in_generation
from zerotune.config.values import Values, build
from zerotune.data.reading.json_text import as_typed
from zerotune.data.steps import seed_from
from zerotune.data.templates import Template
from zerotune.engine.hardware import Hardware
from zerotune.errors import UserError
from zerotune.models.allocator import keep_freed_memory
from zerotune.models.generation import Generator
from zerotune.models.loading import load_base
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length
from zerotune.models.tuning import as_saved, transformers_model, tune

SORTED_BATCHES = 16  # Rows are sorted by length within this many batches, and printed in their own order.


class _Seeds:
    """A prompt's seed follows from its tokens, and from how often it has come before: repeats get new samples."""

    def __init__(self, seed: int) -> None:
        self.seed, self.counts = seed, collections.Counter[int]()

    def __call__(self, ids: list[int]) -> int:
        key = seed_from(self.seed, list(ids))
        self.counts[key] += 1
        return seed_from(key, self.counts[key])


def run(given: Values) -> None:
    options = build(GenerateOptions, given)
    if options.prompt is not None and options.input_path:
        raise UserError("--prompt and --input_path both say what to answer. Keep one.")
    source = ModelSource.find(build(ModelOptions, given))
    template, system_prompt = preparation.prompt_settings(source, options.mode, options.system_prompt)
    if template is None or source.kind == "masked":
        raise UserError(f"{source.base} cannot answer a prompt: it is a masked model, or has no tokenizer.")
    ranks.say("\n".join([f"Weights: {source}", *unused_in_generation(options)]))
    seeds = _Seeds(options.seed)
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []

    if options.input_path:
        data = DataOptions(
            encoding=options.encoding,
            prompt_key=options.prompt_key,
            prompt_format=options.prompt_format,
            ignore_columns=options.ignore_columns,
            mode=options.mode,
            system_prompt=system_prompt,
        )
        rows = [
            (record, None if ids is None else _fitting(ids, source, f"{place}: "))
            for place, record, ids in preparation.read_prompts(source, data, options.input_path)
        ]
        column = _prediction_column({key for record, _ in rows for key in record})
        answers = _answers([ids for _, ids in rows], _generator(source, template, options), seeds, options.batch_size)
        for (record, _), answer in zip(rows, answers, strict=True):
            print(as_typed(record | {column: None if answer is None else _text(template, answer)}), flush=True)
    elif options.prompt is not None:
        ids = _fitting(template.chat_prompt_ids([*opening, {"role": "user", "content": options.prompt}]), source)
        print(_text(template, _generator(source, template, options)([ids], [seeds(ids)])[0]))
    else:
        _chat(source, template, opening, _generator(source, template, options), seeds)


def _generator(source: ModelSource, template: Template, options: GenerateOptions) -> Generator:
    hardware, tuning = Hardware.survey(), as_saved(source)
    model = load_base(source, hardware.precision(options.precision), hardware.device, tuning.load_in_4bit)
    model = transformers_model(tune(model, source, tuning))
    keep_freed_memory()
    return Generator(model.to(hardware.device).eval(), template.stop_ids, options.max_new_tokens, options.temperature)


def _fitting(ids: Any, source: ModelSource, place: str = "") -> Any:
    if not 0 < len(ids) < (context_length(source.config) or len(ids) + 1):
        raise UserError(f"{place}The prompt has {len(ids)} tokens. It needs some, and fewer than the model's context.")
    return ids


def _text(template: Template, ids: list[int]) -> str:
    return template.tokenizer.decode(ids, skip_special_tokens=True).strip()


def _prediction_column(taken: set[str]) -> str:
    names = itertools.chain(["prediction"], (f"prediction_{number}" for number in itertools.count(2)))
    column = next(name for name in names if name not in taken)
    if "prediction" in taken:
        ranks.say(f"The rows have a column prediction already, so the answers go in {column}.")
    return column


def _answers(prompts: list[Any], generate: Generator, seeds: _Seeds, size: int) -> Iterator[list[int] | None]:
    """In order. A row without a prompt has no answer."""
    with tqdm(total=len(prompts), unit="row", disable=None) as bar:
        for start in range(0, len(prompts), size * SORTED_BATCHES):
            window = prompts[start : start + size * SORTED_BATCHES]
            asked = [ids for ids in window if ids is not None]
            own_seeds = list(map(seeds, asked))
            answers: dict[int, list[int]] = {}
            for batch in generate.batches(asked, lambda _: size):
                found = generate([asked[index] for index in batch], [own_seeds[index] for index in batch])
                answers |= zip(batch, found, strict=True)
                bar.update(len(batch))
            bar.update(len(window) - len(asked))
            in_order = (answers[index] for index in range(len(asked)))
            yield from (None if ids is None else next(in_order) for ids in window)


def _chat(
    source: ModelSource, template: Template, opening: list[dict[str, str]], generate: Generator, seeds: _Seeds
) -> None:
    ranks.say("Type a message and press Enter. /clear starts anew, and Ctrl-D ends.")
    history: list[dict[str, str]] = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history.clear()
        elif line:
            history.append({"role": "user", "content": line})
            # The oldest rounds give way to the answer.
            while (
                generate.room_after(len(ids := template.chat_prompt_ids(opening + history))) < generate.max_new_tokens
                and len(history) > 1
            ):
                del history[:2]
            (answer,) = generate([_fitting(ids, source)], [seeds(ids)])
            history.append({"role": "assistant", "content": _text(template, answer)})
            print(history[-1]["content"], flush=True)
