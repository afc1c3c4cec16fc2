"""Tiny models, tokenizers and data, made from seeds."""

import random

import peft
import tokenizers
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForPreTraining,
    AutoModelForSeq2SeqLM,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = "What is the colour of the sky? The sky is blue. Name a fruit: an apple. user assistant system 你好"


def config_for(model_type, **changes):
    defaults = AutoConfig.for_model(model_type)
    known = defaults.to_dict()
    settings = {key: value for key, value in SIZES.items() if defaults.attribute_map.get(key, key) in known}
    settings |= {key: 0.0 for key, value in known.items() if "drop" in key and isinstance(value, float)}
    return AutoConfig.for_model(model_type, **settings | changes)


def write_model(folder, model_type="llama", tokenizer=None, auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    auto.from_config(config_for(model_type, **changes)).save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


def write_adapter(folder, base, targets="all-linear", auto=AutoModelForCausalLM):
    """Both of its matrices are random, so that every path through it has a gradient."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(auto.from_pretrained(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def make_tokenizer(template=CHATML, spaces="bytes"):
    """`spaces="sentencepiece"` puts a space and <s> before every text, as Llama's tokenizers do."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if spaces == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        alphabet = ["\n", *map(chr, range(33, 127))]
    specials = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def awkward_rows(seed=0, longest=24):
    """Thirteen rows for steps of six: branches, duplicates, prefixes of others, and a last step of one row."""
    chance = random.Random(seed)

    def tokens(count):
        return [chance.randrange(5, VOCABULARY - 20) for _ in range(count)]

    def row(prompt, answer):
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    system, document, answer = tokens(5), tokens(7), tokens(6)
    return [
        row(system + document, answer),
        row(system + document, answer),
        row(system + document, answer[:3]),
        row(system + document, tokens(4)),
        row(system, document[:4] + tokens(3)),
        row(tokens(3), tokens(longest - 3)),
        *(row(system[: chance.randrange(6)] + tokens(chance.randrange(1, 9)), tokens(5)) for _ in range(6)),
        row(tokens(1), tokens(2)),
    ]


WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    ".",
    *"abcdefghijklmnopqrstuvwxyz",
    *(f"##{c}" for c in "abcdefghijklmnopqrstuvwxyz"),
]
SEQ2SEQ_SIZES = {"d_model": 32, "decoder_start_token_id": 0}
BART_SIZES = SEQ2SEQ_SIZES | {"init_std": 0.2, "forced_eos_token_id": None}
for side in ("encoder", "decoder"):
    BART_SIZES |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def write_translator(folder, model_type):
    tokenizer = make_tokenizer(template=None)
    closing = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = closing
    sizes = (
        SEQ2SEQ_SIZES | {"d_ff": 48, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
        if "t5" in model_type
        else BART_SIZES
    )
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(
        config_for(model_type, **sizes, **{"decoder_vocab_size": VOCABULARY} if model_type == "marian" else {})
    )
    if model_type == "marian":
        model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_encoder(folder, model_type="bert", auto=AutoModelForPreTraining):
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    return write_model(folder, model_type, tokenizer, auto, vocab_size=len(WORDS))
