"""A SentencePiece model as a `tokenizers` tokenizer."""

import re
from collections.abc import Collection, Mapping

from sentencepiece.sentencepiece_model_pb2 import ModelProto, NormalizerSpec, TrainerSpec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from zerotune.models.chatglm.merges import join_by_rank, merges_from_ranks

Piece = ModelProto.SentencePiece
_SPACE = "▁"


def from_sentencepiece(proto: ModelProto, spellings: Mapping[str, str]) -> Tokenizer:
    """`spellings` maps text to the pieces that stand for it. They apply in order, before all else."""
    builders = {TrainerSpec.BPE: _bpe, TrainerSpec.UNIGRAM: _unigram}
    if not proto.pieces or proto.trainer_spec.model_type not in builders:
        raise ValueError("it holds no BPE or unigram model")
    tokenizer = builders[proto.trainer_spec.model_type](proto)
    tokenizer.normalizer = normalizers.Sequence(
        [*(normalizers.Replace(text, piece) for text, piece in spellings.items()), *_normalizers(proto.normalizer_spec)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(proto.normalizer_spec.add_dummy_prefix)),
            *(decoders.Replace(piece, text) for text, piece in spellings.items()),
        ]
    )
    return tokenizer


def _normalizers(spec: NormalizerSpec) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return [*steps, normalizers.Replace(" ", _SPACE)]


def _unigram(proto: ModelProto) -> Tokenizer:
    lowest = min(piece.score for piece in proto.pieces)

    def score(piece: ModelProto.SentencePiece) -> float:
        if piece.type == Piece.NORMAL:
            return piece.score
        # `tokenizers` matches every piece against the text. A name such as </s> must lose to its own letters.
        return 0.0 if piece.type == Piece.USER_DEFINED else lowest * (len(piece.piece) + 1)

    scores = [(piece.piece, score(piece)) for piece in proto.pieces]
    unknown = [piece.type for piece in proto.pieces].index(Piece.UNKNOWN)
    tokenizer = Tokenizer(models.Unigram(scores, unknown, proto.trainer_spec.byte_fallback))
    # An unknown letter costs more than any name. No ordinary piece holds it, so cutting around it changes nothing else.
    names = "".join(piece.piece for piece in proto.pieces if piece.type not in (Piece.NORMAL, Piece.USER_DEFINED))
    known = "".join(piece.piece for piece in proto.pieces if piece.type == Piece.NORMAL)
    if letters := re.escape("".join(sorted(set(names) - set(known)))):
        symbols = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
        tokenizer.pre_tokenizer = pre_tokenizers.Split(
            Regex("|".join([*_longest_first(symbols), f"[{letters}]"])), "isolated"
        )
    return tokenizer


def _bpe(proto: ModelProto) -> Tokenizer:
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == Piece.NORMAL}
    symbols = {piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED}
    tokenizer = Tokenizer(
        models.BPE(
            ids,
            merges_from_ranks(ranks),
            unk_token=proto.trainer_spec.unk_piece,
            fuse_unk=True,
            byte_fallback=proto.trainer_spec.byte_fallback,
            ignore_merges=bool(symbols),
        )
    )
    if symbols:
        tokenizer.pre_tokenizer = _isolate(symbols, ids.keys() - ranks.keys() - symbols, ranks)
    return tokenizer


def _isolate(symbols: Collection[str], names: Collection[str], ranks: Mapping[str, float]) -> pre_tokenizers.Sequence:
    """Cuts out user-defined symbols, which no merge builds, so that they can be looked up whole.

    A name such as </s> between two of them would be looked up too. So it is cut where BPE leaves a gap anyway.
    """
    cuts = (join_by_rank(name, ranks) for name in sorted(names))
    starts = "|".join(rf"{re.escape(first)}(?={re.escape(''.join(rest))}\z)" for first, *rest in cuts)
    patterns = ["|".join(_longest_first(symbols)), rf"\A(?:{starts})"]
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns])


def _longest_first(symbols: Collection[str]) -> list[str]:
    """Patterns in the order in which SentencePiece tries user-defined symbols."""
    return [re.escape(symbol) for symbol in sorted(symbols, key=lambda symbol: (-len(symbol), symbol))]
