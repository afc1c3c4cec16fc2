"""Tiny ChatGLM checkpoints in the published layout, with vocabularies trained on the spot."""

import base64
import functools
import io
import json
import string
from pathlib import Path

import sentencepiece
import tiktoken
import torch
from safetensors.torch import save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = ["glm", "glm2", "glm3", "glm4"]

V1_SPECIALS = ["[MASK]", "[gMASK]", "[sMASK]", "<unused_0>", "<sop>", "<eop>", "<ENC>", "<dBLOCK>"]
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
GLM4_SPECIALS = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *ROLES]
GLM4_SPECIALS += [f"<|{edge}_of_{medium}|>" for medium in ("image", "video") for edge in ("begin", "end")]
GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CORPUS = [
    "你好，世界！今天天气很好，我们一起去公园散步。",
    "问：请从下面的句子里抽取三元组。 答：发动机的故障原因是水温过高。",
    "[Round 1] 问：晚上睡不着应该怎么办？ 答：你好，可以先喝一杯热牛奶。",
    "The quick brown fox jumps over the lazy dog, and the people don't stop.",
    "Aesop told a philosopher that isopods sop up soup; neophytes and people agree. xsop ysop zsop",
    "You are a helpful assistant. Answer the user's question about the system in 2024 or 1999...",
    "def main():        return    [1, 22, 333]  # <b>bold</b> aaa aaaa",
    " ".join(string.ascii_letters + string.digits + string.punctuation),
]


def _train_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 3),
        model_writer=model,
        character_coverage=1.0,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return ModelProto.FromString(model.getvalue())


@functools.cache
def sentencepiece_vocabulary(symbols=()):
    """tokenizer.model of versions 2 and 3: BPE with byte fallback, on text as it is. "sop" is one of its pieces."""
    return _train_sentencepiece(
        model_type="bpe",
        vocab_size=640,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=list(symbols),
    ).SerializeToString()


@functools.cache
def ice_text_vocabulary(early=False):
    """ice_text.model: a unigram model on NFKC text. The early file stops before the special tokens."""
    proto = _train_sentencepiece(model_type="unigram", vocab_size=300, pad_id=3, user_defined_symbols=["<n>"])
    if not early:
        kinds = ModelProto.SentencePiece
        for name in V1_SPECIALS:
            proto.pieces.add(piece=name, type=kinds.CONTROL)
        for name in ["<|tab|>", *(f"<|blank_{length}|>" for length in range(2, 81))]:
            proto.pieces.add(piece=name, type=kinds.USER_DEFINED)
        for byte in range(256):
            proto.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
        proto.trainer_spec.byte_fallback = True
    return proto.SerializeToString()


@functools.cache
def tiktoken_ranks():
    """GLM-4's vocabulary, as bytes and their ranks."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(GLM4_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([*CORPUS, "one\n\ntwo \n\n\nthree.\n"] * 3, trainer)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}


def vocabulary_file(version):
    """The name and content of a version's vocabulary file."""
    if version == "glm":
        return "ice_text.model", ice_text_vocabulary()
    if version == "glm4":
        ranked = sorted(tiktoken_ranks(), key=tiktoken_ranks().get)
        return "tokenizer.model", b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(ranked))
    return "tokenizer.model", sentencepiece_vocabulary()


@functools.cache
def special_ids(version):
    """The ids of the special tokens, under the names that `load_tokenizer` gives them."""
    if version == "glm4":
        return {name: index for index, name in enumerate(GLM4_SPECIALS, len(tiktoken_ranks()))}
    pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary_file(version)[1])
    if version == "glm":
        return {name: pieces.piece_to_id(name) for name in ["<unk>", "</s>", "<pad>", *V1_SPECIALS]}
    appended = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *(ROLES if version == "glm3" else [])]
    return {"<unk>": 0, "</s>": 2} | {name: index for index, name in enumerate(appended, len(pieces))}


@functools.cache
def reference_encoder(version):
    """Text to ids, by the library that the published tokenizer uses."""
    if version == "glm4":
        encoding = tiktoken.Encoding("tiny", pat_str=GLM4_PATTERN, mergeable_ranks=tiktoken_ranks(), special_tokens={})
        return encoding.encode
    pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary_file(version)[1])

    def encode_v1(text):
        text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
        for length in range(80, 1, -1):
            text = text.replace(" " * length, f"<|blank_{length}|>")
        return pieces.encode(text)

    return encode_v1 if version == "glm" else pieces.encode


def _tokenizer_config(version):
    name = "ChatGLM4Tokenizer" if version == "glm4" else "ChatGLMTokenizer"
    settings = {
        "auto_map": {"AutoTokenizer": [f"tokenization_chatglm.{name}", None]},
        "tokenizer_class": name,
        "do_lower_case": False,
        "remove_space": False,
    }
    if version == "glm":
        settings |= {"bos_token": "<sop>", "eos_token": "<eop>", "pad_token": "<pad>", "num_image_tokens": 0}
    if version in ("glm3", "glm4"):
        names = GLM4_SPECIALS if version == "glm4" else ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]
        settings["added_tokens_decoder"] = {
            special_ids(version)[name]: {
                "content": "sop" if (version, name) == ("glm3", "<sop>") else name,
                "special": version == "glm4",
            }
            for name in names
        }
    return settings


def _config(version):
    ids = special_ids(version)
    fixture = "chatglm1-tiny" if version == "glm" else "chatglm2-tiny"
    config = json.loads((FIXTURES / fixture / "config.json").read_text()) | {"_name_or_path": "tiny"}
    if version == "glm":
        marks = {"bos": "<sop>", "eos": "<eop>", "mask": "[MASK]", "gmask": "[gMASK]"}
        return config | {"vocab_size": 704} | {f"{key}_token_id": ids[name] for key, name in marks.items()}
    config |= {"padded_vocab_size": 704}
    if version == "glm4":
        stops = [ids[name] for name in ("<|endoftext|>", "<|user|>", "<|observation|>")]
        config |= {"eos_token_id": stops, "pad_token_id": stops[0], "rope_ratio": 500, "num_hidden_layers": 2}
    return config


def _shapes_v1(config):
    width, inner = config["hidden_size"], config["inner_hidden_size"]
    block = {
        "input_layernorm": (width,),
        "attention.query_key_value": (3 * width, width),
        "attention.dense": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.dense_h_to_4h": (inner, width),
        "mlp.dense_4h_to_h": (width, inner),
    }
    modules = {
        f"layers.{index}.{name}": shape for index in range(config["num_layers"]) for name, shape in block.items()
    }
    shapes = {"word_embeddings.weight": (config["vocab_size"], width)}
    for name, shape in (modules | {"final_layernorm": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes | {f"layers.{index}.attention.rotary_emb.inv_freq": (4,) for index in range(config["num_layers"])}


def _shapes_v2(config):
    width, inner, heads = config["hidden_size"], config["ffn_hidden_size"], config["num_attention_heads"]
    groups = config["multi_query_group_num"] if config["multi_query_attention"] else heads
    fused = (heads + 2 * groups) * config["kv_channels"]
    block = {
        "input_layernorm.weight": (width,),
        "self_attention.query_key_value.weight": (fused, width),
        "self_attention.dense.weight": (width, heads * config["kv_channels"]),
        "post_attention_layernorm.weight": (width,),
        "mlp.dense_h_to_4h.weight": (2 * inner, width),
        "mlp.dense_4h_to_h.weight": (width, inner),
    } | ({"self_attention.query_key_value.bias": (fused,)} if config["add_qkv_bias"] else {})
    return {
        "embedding.word_embeddings.weight": (config["padded_vocab_size"], width),
        "rotary_pos_emb.inv_freq": (config["kv_channels"] // 4,),
        **{f"encoder.layers.{i}.{name}": shape for i in range(config["num_layers"]) for name, shape in block.items()},
        "encoder.final_layernorm.weight": (width,),
        "output_layer.weight": (config["padded_vocab_size"], width),
    }


def _random_weights(version, config, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"transformer.{name}": 0.1 * torch.randn(shape, generator=generator) + name.endswith("layernorm.weight")
        for name, shape in (_shapes_v1 if version == "glm" else _shapes_v2)(config).items()
    }
    if version == "glm":
        weights["lm_head.weight"] = weights["transformer.word_embeddings.weight"].clone()
    return weights


def _write_shards(folder, weights, safetensors):
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    shard_of = {name: f"{stem}-0000{2 * i // len(weights) + 1}-of-00002.{suffix}" for i, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        part = {name: weight for name, weight in weights.items() if shard_of[name] == shard}
        if safetensors:
            save_file(part, folder / shard, {"format": "pt"})
        else:
            torch.save(part, folder / shard)
    index = {"metadata": {"total_size": sum(weight.nbytes for weight in weights.values())}, "weight_map": shard_of}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))


def write_folder(folder, version, seed=0, **config_changes):
    """A whole checkpoint in two shards: safetensors for GLM-4, .bin for the others. Running its code fails."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _config(version) | config_changes
    (folder / "config.json").write_text(json.dumps(config))
    _write_shards(folder, _random_weights(version, config, seed), safetensors=version == "glm4")
    name, content = vocabulary_file(version)
    (folder / name).write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(_tokenizer_config(version)))
    for module in ("configuration", "modeling", "tokenization"):
        roles = ROLES if version in ("glm3", "glm4") else []
        (folder / f"{module}_chatglm.py").write_text(f"ROLES = {roles}\nraise RuntimeError('checkpoint code ran')\n")
    return folder
