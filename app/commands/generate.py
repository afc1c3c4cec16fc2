"""`zerotune generate`: answers a prompt with the rendering that training used."""

import torch

from zerotune.commands.preparation import prompt_settings
from zerotune.config.options import GenerateOptions, ModelOptions
from zerotune.config.values import Values, build
from zerotune.data.rows import PromptRow
from zerotune.engine.hardware import Hardware
from zerotune.errors import UserError
from zerotune.models.loading import load_base
from zerotune.models.source import ModelSource
from zerotune.models.structure import context_length
from zerotune.models.tuning import load_adapter


def run(given: Values) -> None:
    options = build(GenerateOptions, given)
    source = ModelSource.find(build(ModelOptions, given))
    template, system_prompt = prompt_settings(source, options.mode, options.system_prompt)
    if template is None:
        raise UserError(f"{source.base} has no tokenizer, so it cannot read a prompt.")
    ids = template.prompt_ids(PromptRow(options.prompt, "", system=system_prompt))
    room = (context_length(source.config) or len(ids) + options.max_new_tokens) - len(ids)
    if room < 1:
        raise UserError(f"The prompt's {len(ids)} tokens fill the model's context. Shorten it.")

    hardware = Hardware.survey()
    model = load_base(source, hardware.precision(options.precision))
    model = (load_adapter(model, source) if source.adapter else model).to(hardware.device).eval()
    own_stops = model.generation_config.eos_token_id
    stops = [*template.stop_ids, *(own_stops if isinstance(own_stops, list) else filter(None, [own_stops]))]
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
    torch.manual_seed(options.seed)
    prompt = torch.tensor([ids], device=hardware.device)
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(options.max_new_tokens, room),
        eos_token_id=stops,
        pad_token_id=stops[0],
        **sampling,
    )
    print(template.tokenizer.decode([token for token in output[0, len(ids) :].tolist() if token not in stops]))
