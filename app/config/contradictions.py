"""Options that are each fine alone, and cannot work together."""

from zerotune.config.options import RunOptions
from zerotune.errors import UserError


def refuse_contradictions(options: RunOptions) -> None:
    tuning, engine, scratch = options.tuning, options.engine, options.scratch
    contradictions = {
        "--offload needs ZeRO. Use --zero_stage 1, 2 or 3.": engine.offload and engine.zero_stage == 0,
        "Weights in 4 bits cannot train. Use --load_in_4bit with --train_type lora.": (
            tuning.load_in_4bit and tuning.train_type != "lora"
        ),
        "ZeRO-3 cannot shard the weights of --load_in_4bit. Use --zero_stage 2 or lower.": (
            tuning.load_in_4bit and engine.zero_stage == 3
        ),
        "--from_scratch would leave random weights frozen. Use --train_type all.": (
            scratch.from_scratch and tuning.train_type != "all"
        ),
        "A trained model keeps its own tokenizer. Use --vocab_file and --tokenizer_name only with --from_scratch.": (
            not scratch.from_scratch and (scratch.vocab_file or scratch.tokenizer_name)
        ),
        "--vocab_file and --tokenizer_name both name the tokenizer. Keep one.": (
            scratch.vocab_file and scratch.tokenizer_name
        ),
    }
    for message, applies in contradictions.items():
        if applies:
            raise UserError(message)
