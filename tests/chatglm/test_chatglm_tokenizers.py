import itertools
import json
import pickle
import random

import pytest
import sentencepiece
from chatglm_folders import (
    CORPUS,
    FIXTURES,
    GLM4_SPECIALS,
    VERSIONS,
    ice_text_vocabulary,
    reference_encoder,
    sentencepiece_vocabulary,
    special_ids,
    vocabulary_file,
    write_folder,
)
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from zerotune.errors import UserError
from zerotune.models.chatglm import load_tokenizer, with_chat_template

every_version = pytest.mark.parametrize("version", VERSIONS)
NAMES = [*GLM4_SPECIALS, "sop", "eop", "</s>", "<s>", "<unk>", "<pad>", "<0x0A>", "<n>", "<image_1>", "<b>"]
RARE = ["👋", "👨‍👩‍👧", "❤️", "🇨🇳", "龘", "é", "e\u0301", "Ａ１", "I'LL", "\r\n", "\u3000", "\xa0", "▁", "\0"]


def texts(count=500):
    rng = random.Random(0)

    def fragment():
        line = rng.choice(CORPUS)
        start = rng.randrange(len(line))
        blank = rng.choice(" \n\t") * rng.choice([1, 1, 2, 3, 4, 7, 80, 81, 163])
        return rng.choice([line[start : start + rng.randint(1, 20)], rng.choice(NAMES), rng.choice(RARE), blank])

    return ["", " ", *NAMES, *("".join(fragment() for _ in range(rng.randint(1, 8))) for _ in range(count))]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def without_ties(ids):
    """A unigram model scores 9 99 and 99 9 alike, and SentencePiece leaves the choice to its float32 rounding."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=ice_text_vocabulary())
    runs = itertools.groupby(ids, key=lambda index: set(pieces.id_to_piece(index)))
    return [sorted(run) for _, run in runs]


def change_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@every_version
def test_text_encodes_as_in_the_original_library(tmp_path, version):
    tokenizer = load_tokenizer(write_folder(tmp_path / "published", version))
    tokenizer.save_pretrained(tmp_path / "saved")
    name, content = vocabulary_file(version)
    assert (tmp_path / "saved" / name).read_bytes() == content
    copies = [load_tokenizer(tmp_path / "saved"), AutoTokenizer.from_pretrained(tmp_path / "saved")]
    comparable = without_ties if version == "glm" else list
    for text in texts():
        ids = encode(tokenizer, text)
        assert comparable(ids) == comparable(reference_encoder(version)(text)), text
        assert not set(ids) & set(special_ids(version).values())
        assert [encode(copy, text) for copy in copies] == [ids, ids]


@pytest.mark.parametrize("version", ["glm2", "glm3", "glm4"])
def test_decoding_gives_the_text_back(tmp_path, version):
    tokenizer = load_tokenizer(write_folder(tmp_path, version))
    for text in texts():
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        assert tokenizer.decode(ids, skip_special_tokens=True) == (
            text if version == "glm4" else text.replace("▁", " ")
        )


def test_v1_decodes_its_white_space(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path, "glm"))
    text = f"  你好\n\tthe people{' ' * 83}👋 sop\n"
    assert tokenizer.decode([*tokenizer.encode(text), tokenizer.eos_token_id], skip_special_tokens=True) == text


@every_version
def test_special_tokens_have_their_ids(tmp_path, version):
    tokenizer, ids = load_tokenizer(write_folder(tmp_path, version)), special_ids(version)
    assert tokenizer.convert_tokens_to_ids(list(ids)) == list(ids.values())
    end, pad = {"glm": ("<eop>", "<pad>"), "glm4": ("<|endoftext|>",) * 2}.get(version, ("</s>", "<unk>"))
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (ids[end], ids[pad])
    marks, words = [ids["[gMASK]"], ids["<sop>"]], reference_encoder(version)("你好")
    assert tokenizer.encode("你好") == (words + marks if version == "glm" else marks + words)


def test_an_ordinary_piece_named_sop_stays_ordinary(tmp_path):
    piece = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_vocabulary()).piece_to_id("sop")
    assert piece in encode(load_tokenizer(write_folder(tmp_path, "glm3")), "你sop")


def test_a_tokenizer_reaches_a_worker_process_unchanged(tmp_path):
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer(write_folder(tmp_path, "glm3"))))
    assert encode(tokenizer, "a<|user|>") == reference_encoder("glm3")("a<|user|>")


def with_tied_spaces():
    proto = ModelProto.FromString(sentencepiece_vocabulary())
    kept = [piece for piece in proto.pieces if piece.piece == "▁" or piece.piece.strip("▁")]
    runs = [ModelProto.SentencePiece(piece="▁" * length, score=-1e9) for length in range(2, 17)]
    specs = {"trainer_spec": proto.trainer_spec, "normalizer_spec": proto.normalizer_spec}
    return ModelProto(pieces=kept + runs, **specs).SerializeToString()


@pytest.mark.parametrize("variant", ["user-defined symbols", "tied spaces"])
def test_other_kinds_of_bpe_pieces(tmp_path, variant):
    content = with_tied_spaces() if variant == "tied spaces" else sentencepiece_vocabulary(("<b>", "\n", "\n\n"))
    (write_folder(tmp_path, "glm2") / "tokenizer.model").write_bytes(content)
    tokenizer, reference = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=content)
    for text in [*texts(), "<b></s>", "\n<0x0A>\n"]:
        assert encode(tokenizer, text) == reference.encode(text), text


def test_early_v1_ids_follow_the_image_tokens(tmp_path):
    folder = change_settings(write_folder(tmp_path, "glm"), num_image_tokens=200)
    (folder / "ice_text.model").write_bytes(ice_text_vocabulary(early=True))
    tokenizer = load_tokenizer(folder)
    assert tokenizer.bos_token_id == 200 + special_ids("glm")["<sop>"]
    for text in texts(100):
        ids = [index - 200 for index in encode(tokenizer, text)]
        assert without_ties(ids) == without_ties(reference_encoder("glm")(text)), text


def test_v1_names_stay_text_where_their_letters_are_unknown(tmp_path):
    proto = ModelProto.FromString(ice_text_vocabulary())
    for index, piece in enumerate(proto.pieces):
        if piece.type == piece.NORMAL and set(piece.piece) & set("<[]>"):
            piece.piece = chr(0xE000 + index)
    (write_folder(tmp_path, "glm") / "ice_text.model").write_bytes(proto.SerializeToString())
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    assert encode(load_tokenizer(tmp_path), "[gMASK]<sop><\n</s>") == reference.encode("[gMASK]<sop><<n></s>")


def test_tokens_added_by_earlier_tuning_keep_their_ids(tmp_path):
    folder, free = write_folder(tmp_path, "glm4"), max(special_ids("glm4").values()) + 1
    change_settings(folder, added_tokens_decoder={free: {"content": "<think>", "special": False}})
    assert encode(load_tokenizer(folder), "<think>") == [free]
    change_settings(folder, added_tokens_decoder={free + 1: {"content": "<think>", "special": False}})
    with pytest.raises(UserError, match="<think>"):
        load_tokenizer(folder)


@pytest.mark.parametrize("fixture", ["chatglm1-tiny", "chatglm2-tiny"])
def test_a_folder_without_tokenizer_files_has_no_tokenizer(fixture):
    assert load_tokenizer(FIXTURES / fixture) is None


@every_version
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\nsize 1018370\n"], ids=len)
def test_a_broken_vocabulary_is_refused_by_name(tmp_path, version, content):
    name, _ = vocabulary_file(version)
    (write_folder(tmp_path, version) / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("key", ["do_lower_case", "remove_space"])
def test_v1_refuses_preprocessing_by_name(tmp_path, key):
    with pytest.raises(UserError, match=key):
        load_tokenizer(change_settings(write_folder(tmp_path, "glm"), **{key: True}))


def exported_tokenizer(tmp_path, version):
    with_chat_template(load_tokenizer(write_folder(tmp_path / "published", version))).save_pretrained(tmp_path / "out")
    assert encode(load_tokenizer(tmp_path / "out"), "<sop>") == reference_encoder(version)("<sop>")
    return AutoTokenizer.from_pretrained(tmp_path / "out")


def apply_template(tokenizer, turns, **options):
    messages = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("version", ["glm3", "glm4"])
def test_the_template_of_roles_is_token_exact(tmp_path, version):
    ids, words = special_ids(version), reference_encoder(version)
    turns = [("system", "Be brief."), ("user", "  你好 sop\n"), ("assistant", ""), ("user", "the people 👋")]
    expected = [ids["[gMASK]"], ids["<sop>"]]
    for role, content in turns:
        expected += [ids[f"<|{role}|>"], *words("\n"), *words(content)]
    tokens = apply_template(exported_tokenizer(tmp_path, version), turns, add_generation_prompt=True)
    assert tokens == [*expected, ids["<|assistant|>"]]


def test_the_template_of_rounds_is_token_exact(tmp_path):
    tokenizer, ids, words = exported_tokenizer(tmp_path, "glm2"), special_ids("glm2"), reference_encoder("glm2")
    turns = [("user", "你好"), ("assistant", "sop"), ("user", "the people")]
    text = "[Round 1]\n\n问：你好\n\n答：sop\n\n[Round 2]\n\n问：the people\n\n答："
    prompt = [ids["[gMASK]"], ids["<sop>"], *words(text)]
    assert apply_template(tokenizer, turns, add_generation_prompt=True) == prompt
    assert apply_template(tokenizer, [*turns, ("assistant", "agree")]) == [*prompt, *words("agree"), ids["</s>"]]
    with pytest.raises(Exception, match="in turn"):
        apply_template(tokenizer, [("system", "Be brief."), *turns])
