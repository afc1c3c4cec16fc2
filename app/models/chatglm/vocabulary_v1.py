"""ChatGLM-6B's ice_text.model as a `tokenizers` tokenizer."""

from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer

from zerotune.models.chatglm.vocabulary_sentencepiece import Piece, from_sentencepiece

CONTROL_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<unused_0>", "<sop>", "<eop>", "<ENC>", "<dBLOCK>"]
_BLANKS = {" " * length: f"<|blank_{length}|>" for length in range(2, 81)}
_SPELLINGS = {"\n": "<n>", "\t": "<|tab|>"} | dict(reversed(_BLANKS.items()))


def from_ice_text(content: bytes, settings: dict[str, Any]) -> Tokenizer:
    """`settings` is tokenizer_config.json."""
    proto = ModelProto.FromString(content)
    if not any(piece.piece == "<sop>" for piece in proto.pieces):
        _complete_early_release(proto)
    for piece in proto.pieces:
        if piece.piece in CONTROL_TOKENS:
            piece.type = Piece.CONTROL  # Text never spells them, whatever the file says.
    images = [Piece(piece=f"<image_{n}>", type=Piece.CONTROL) for n in range(settings.get("num_image_tokens", 20_000))]
    shifted = ModelProto(
        pieces=[*images, *proto.pieces], trainer_spec=proto.trainer_spec, normalizer_spec=proto.normalizer_spec
    )
    return from_sentencepiece(shifted, _SPELLINGS)


def _complete_early_release(proto: ModelProto) -> None:
    """The first release left these pieces out of the file, and its code appended them."""
    proto.pieces.extend(Piece(piece=name, type=Piece.CONTROL) for name in CONTROL_TOKENS)
    proto.pieces.extend(Piece(piece=name, type=Piece.USER_DEFINED) for name in ["<|tab|>", *_BLANKS.values()])
    proto.pieces.extend(Piece(piece=f"<0x{byte:02X}>", type=Piece.BYTE) for byte in range(256))
    proto.trainer_spec.byte_fallback = True
