"""The objectives by name."""

from typing import Any

from zerotune.config.options import RunOptions
from zerotune.errors import UserError
from zerotune.objectives.base import Objective
from zerotune.objectives.causal import CausalObjective
from zerotune.objectives.masked import MaskedObjective
from zerotune.objectives.preference import PreferenceObjective
from zerotune.objectives.seq2seq import Seq2SeqObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "causal": CausalObjective,
    "seq2seq": Seq2SeqObjective,
    "masked": MaskedObjective,
    "dpo": PreferenceObjective,
}


def objective_for(model: Any, tokenizer: Any, options: RunOptions) -> Objective:
    if options.data.objective == "dpo" and options.tuning.train_type == "lora" and options.tuning.lora_dropout:
        raise UserError("Preference tuning runs without dropout, as its reference does. Give --lora_dropout 0.")
    return OBJECTIVES[options.data.objective](model, tokenizer, options)
