"""`zerotune generate`: answers a prompt, a file of rows or a chat, with the rendering that training used."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from zerotune import ranks
from zerotune.commands import preparation
from zerotune.config.data_options import DataOptions
from zerotune.config.options import GenerateOptions, ModelOptions
from zerotune.config.values import Values, build
from zerotune.data.templates import Template
from zerotune.engine.hardware import Hardware
from zerotune.errors import UserError
from zerotune.models.allocator import keep_freed_memory
from zerotune.models.generation import Generator, batches_by_length
from zerotune.models.loading import load_base
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length
from zerotune.models.tuning import as_saved, transformers_model, tune

SORTED_BATCHES = 16  # Rows are sorted by length within this many batches, and printed in their own order.


def run(given: Values) -> None:
    options = build(GenerateOptions, given)
    if options.prompt is not None and options.input_path:
        raise UserError("--prompt and --input_path both say what to answer. Keep one.")
    source = ModelSource.find(build(ModelOptions, given))
    template, system_prompt = preparation.prompt_settings(source, options.mode, options.system_prompt)
    if template is None or source.kind == "masked":
        raise UserError(f"{source.base} cannot answer a prompt: it is a masked model, or has no tokenizer.")
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []

    if options.input_path:
        data = DataOptions(
            encoding=options.encoding, prompt_key=options.prompt_key, mode=options.mode, system_prompt=system_prompt
        )
        rows = [
            (record, _fitting(ids, source, f"{place}: "))
            for place, record, ids in preparation.read_prompts(source, data, options.input_path)
        ]
        for row in _answer_rows(rows, _generator(source, template, options), template, options.batch_size):
            print(json.dumps(row, ensure_ascii=False, default=str), flush=True)
    elif options.prompt is not None:
        ids = _fitting(template.chat_prompt_ids([*opening, {"role": "user", "content": options.prompt}]), source)
        print(_text(template, _generator(source, template, options)([ids])[0]))
    else:
        _chat(source, template, opening, _generator(source, template, options))


def _generator(source: ModelSource, template: Template, options: GenerateOptions) -> Generator:
    hardware, tuning = Hardware.survey(), as_saved(source)
    model = load_base(source, hardware.precision(options.precision), hardware.device, tuning.load_in_4bit)
    model = transformers_model(tune(model, source, tuning))
    keep_freed_memory()
    torch.manual_seed(options.seed)
    return Generator(model.to(hardware.device).eval(), template.stop_ids, options.max_new_tokens, options.temperature)


def _fitting(ids: Any, source: ModelSource, place: str = "") -> Any:
    if not 0 < len(ids) < (context_length(source.config) or len(ids) + 1):
        raise UserError(f"{place}The prompt has {len(ids)} tokens. It needs some, and fewer than the model's context.")
    return ids


def _text(template: Template, ids: list[int]) -> str:
    return template.tokenizer.decode(ids, skip_special_tokens=True).strip()


def _answer_rows(rows: list[tuple[Any, Any]], generate: Generator, template: Template, size: int) -> Iterator[Any]:
    with tqdm(total=len(rows), unit="row", disable=None) as bar:
        for start in range(0, len(rows), size * SORTED_BATCHES):
            records, prompts = zip(*rows[start : start + size * SORTED_BATCHES], strict=True)
            answers: dict[int, list[int]] = {}
            for batch in batches_by_length(prompts, lambda _: size):
                answers |= zip(batch, generate([prompts[index] for index in batch]), strict=True)
                bar.update(len(batch))
            for index, record in enumerate(records):
                yield record | {"prediction": _text(template, answers[index])}


def _chat(source: ModelSource, template: Template, opening: list[dict[str, str]], generate: Generator) -> None:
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
            history.append({"role": "assistant", "content": _text(template, generate([_fitting(ids, source)])[0])})
            print(history[-1]["content"], flush=True)
