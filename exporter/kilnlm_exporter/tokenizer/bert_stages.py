"""WordPiece and Unigram vocabularies in the format of Hugging Face's `tokenizers`."""

import base64
from collections.abc import Collection, Iterable, Sequence

from kilnlm_runtime.tokenizer.hf_tokenizers import INNER_MARK, SPACE_MARK, Stage

_MARK_WORDS = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "always", "split": True}
WORD_CUTS = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _MARK_WORDS]}
_NEVER = -1e4  # a score far below any spelling's


def wordpiece_stages(
    pieces: Sequence[str],
    whole: Collection[int],
    unknown: str,
    lower: bool | None,
    strip_accents: bool | None,
) -> Stage:
    """`whole` are the tokens that GGUF spells as they are. If nothing says `lower`, the vocabulary does."""

    def spelt(token: int, piece: str) -> str:
        if token in whole or (piece.startswith("[") and piece.endswith("]")):
            return piece
        return piece[1:] if piece.startswith(SPACE_MARK) and len(piece) > 1 else INNER_MARK + piece

    ids = {spelt(token, piece): token for token, piece in enumerate(pieces)}
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    normalizer |= {"lowercase": "A" not in ids if lower is None else lower, "strip_accents": strip_accents}
    model = {"type": "WordPiece", "unk_token": unknown, "vocab": ids}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": INNER_MARK, "cleanup": True},
        "model": model | {"continuing_subword_prefix": INNER_MARK, "max_input_chars_per_word": 100},
    }


def unigram_stages(
    scored: Iterable[tuple[str, float]], controls: Collection[int], unknown: int, table: bytes
) -> Stage:
    """`table` is SentencePiece's own, of characters to replace."""
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    return {
        "normalizer": normalizer if table else None,
        "pre_tokenizer": WORD_CUTS,
        "decoder": _MARK_WORDS,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": without_controls(scored, controls)},
    }


def without_controls(
    scored: Iterable[tuple[str, float]], controls: Collection[int]
) -> list[tuple[str, float]]:
    """Unigram would match a `</s>` in a user's text like any other piece."""
    return [(piece, _NEVER if token in controls else score) for token, (piece, score) in enumerate(scored)]
