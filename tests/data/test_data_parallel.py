"""Parallel text, and the examples of the seq2seq and masked objectives."""

import io
import json

import pytest
import sentencepiece
from data_helpers import describe_model, examples, examples_of, prepare, refused, sequence
from support import tiny
from transformers import AutoTokenizer, MarianTokenizer


@pytest.fixture
def corpus(tmp_path):
    def write(sources, targets, name="train", prefix=""):
        paths = tmp_path / f"{name}.en", tmp_path / f"{name}.de"
        for path, text in zip(paths, (sources, targets), strict=True):
            path.write_bytes(text.encode())
        return {f"{prefix}src_file_name": paths[0], f"{prefix}tgt_file_name": paths[1]}

    return write


def pairs(folder, *texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = (tokenizer(source, text_target=target) for source, target in texts)
    return [[sequence(pair["input_ids"], pair["labels"])] for pair in encoded]


def test_only_a_line_feed_ends_a_line(translator, corpus):
    files = corpus("\ufeffa\u2028b\r\nc\rd\x0ce\r\n", "x\ny")
    assert examples(translator, **files) == pairs(translator, ("a\u2028b", "x"), ("c\rd\x0ce", "y"))


def test_tags_reversal_and_named_sets(translator, corpus):
    files = corpus("sky\n", "Himmel\n") | corpus("blue\n", "blau\n", "val", "eval_")
    prepared = prepare(translator, **files, reverse_lang_direction=True, src_tags="<en>", eval_names="back")
    assert examples_of(prepared.steps.sources[0]) == pairs(translator, ("<en> Himmel", "sky"))
    [held_out] = prepared.eval_sets
    assert (held_out.name, examples_of(held_out)) == ("back", pairs(translator, ("<en> blau", "blue")))
    [question] = prepared.questions(held_out)
    assert (prepared.template.tokenizer.decode(question.prompt), question.answer) == ("<en> blau</s>", "blue")


def test_causal_models_and_prompt_rows(model, translator, corpus, file_of):
    rows = file_of({"prompt": "<de> sky", "completion": "Himmel"})
    for folder in (model, translator):
        assert examples(folder, **corpus("sky\n", "Himmel\n"), src_tags="<de>") == examples(folder, train_path=rows)
    tokens = file_of({"input_ids": [7, 8, 2], "labels": [9, 2, -100, -100]})
    assert examples(translator, train_path=tokens) == [[sequence([7, 8, 2], [9, 2])]]


def test_limits_apply_per_side(translator, corpus, encode):
    files = corpus("0123456789\n12\n", "9876543210\n21\n")
    short = [sequence(encode("12</s>"), encode("21</s>"))]
    cut = [sequence(encode("0123</s>"), encode("987"))]
    assert examples(translator, **files, max_src_len=5, max_tgt_len=3) == [cut, short]
    assert examples(translator, **files, max_len=10, is_skip=True) == [short]
    assert prepare(translator, **files, max_len=11).steps.sources[0].tally.cut == 0


@pytest.mark.parametrize(
    ("limit", "kept"),
    [
        ({}, [1, 2, 3, 4]),
        ({"min_seq_length": 2}, [2, 3, 4]),
        ({"max_seq_length": 6}, [1, 2, 3]),
        ({"max_seq_length_diff": 2}, [1, 2, 4]),
        ({"max_seq_length_ratio": 2}, [2, 4]),
    ],
)
def test_cleaning(translator, corpus, limit, kept):
    texts = [("1" * left, "2" * right) for left, right in [(0, 3), (1, 3), (2, 4), (6, 2), (7, 7)]]
    files = corpus(*("\n".join(side) for side in zip(*texts, strict=True)))
    [source] = prepare(translator, **files, clean=True, **limit).steps.sources
    assert examples_of(source) == pairs(translator, *(texts[index] for index in kept))
    assert source.tally.unclean == 5 - len(kept)


def test_mistakes(translator, model, corpus, file_of):
    with refused("3 lines", "has 2"):
        prepare(translator, **corpus("a\nb\nc\n", "x\ny\n"))
    files = corpus("a\n", "x\n")
    for options, words in [
        ({"tgt_file_name": [files["tgt_file_name"]] * 2}, ["--tgt_file_name", "2"]),
        ({"src_tags": ["<a>", "<b>"]}, ["--src_tags"]),
        ({"max_seq_length": 9}, ["without --clean"]),
        ({"mode": "chat"}, ["--mode chat"]),
        ({"objective": "dpo"}, ["seq2seq model"]),
        ({"group_prompts": True}, ["--group_prompts"]),
        ({"train_path": file_of({"text": "a"})}, ["line 1", "seq2seq"]),
    ]:
        with refused(*words):
            prepare(translator, **files | options)
    with refused("--clean", "--src_file_name"):
        prepare(model, train_path=file_of({"text": "a"}), clean=True)


def test_marian_has_a_vocabulary_for_each_side(tmp_path, corpus):
    paths = []
    for side, text in (("source", "the sky is blue"), ("target", "der Himmel war über Zürich so blau, ja ganz quer")):
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=proto, model_type="char", hard_vocab_limit=False, minloglevel=2
        )
        names = ["</s>", "<unk>", "<pad>", *sorted(set(text.replace(" ", "▁")))]
        (tmp_path / f"{side}.spm").write_bytes(proto.getvalue())
        (tmp_path / f"{side}.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
        paths.append((str(tmp_path / f"{side}.spm"), str(tmp_path / f"{side}.json"), len(names)))
    (source_spm, source_vocabulary, size), (target_spm, target_vocabulary, target_size) = paths
    tokenizer = MarianTokenizer(source_spm, target_spm, source_vocabulary, target_vocabulary, separate_vocabs=True)
    sizes = {"vocab_size": size, "decoder_vocab_size": target_size, "share_encoder_decoder_embeddings": False}
    folder = describe_model(tmp_path / "marian", tokenizer, "marian", decoder_start_token_id=2, **sizes)
    found = examples(folder, **corpus("the sky\n", "über Zürich\n"))
    assert found == pairs(folder, ("the sky", "über Zürich"))
    assert max(found[0][0][1]) >= size


def test_masked_examples_are_bare_pieces_of_text(tmp_path, file_of):
    folder = tiny.write_encoder(tmp_path / "bert")
    words = [word for word in tiny.WORDS if word.isalpha()][:11]
    path = file_of({"text": " ".join(words)}, {"text": words[0]})
    [source] = prepare(folder, train_path=path, max_len=8).steps.sources
    ids = [tiny.WORDS.index(word) for word in words]
    assert examples_of(source) == [[(piece, piece)] for piece in (ids[:5], ids[5:9], ids[9:])]
    assert (source.label_count, source.tally.kept, source.tally.unlabelled) == (11, 1, 1)
    with refused("line 1", "only text"):
        prepare(folder, train_path=file_of({"prompt": "a", "completion": "b"}))
