"""Writes a vocabulary in the format of Hugging Face's `tokenizers`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from kilnlm_exporter.tokenizer.pre_tokenizers import PreTokenizer
from kilnlm_runtime.tokenizer.added_tokens import AddedToken
from kilnlm_runtime.tokenizer.hf_tokenizers import (
    BYTE_ALPHABET,
    SPACE_MARK,
    Stage,
    removal_stages,
    split_stage,
)


def byte_level_stages(ids: Mapping[str, int], merges: Iterable[str], rule: PreTokenizer) -> Stage:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    missing = [byte for letter, byte in BYTE_ALPHABET.items() if letter not in ids]
    steps = [*map(split_stage, rule.patterns), *removal_stages(missing), to_bytes]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": rule.whole_words,
            "vocab": ids,
            "merges": _known(ids, merges),
        },
    }


def gemma4_stages(ids: Mapping[str, int], merges: Iterable[str], unknown: str | None) -> Stage:
    """SentencePiece's spelling, with a list of merges."""
    stages = _marked_stages(ids, _known(ids, merges), unknown, space_prefix=False)
    return stages | {"pre_tokenizer": split_stage(r"\n+")}


def sentencepiece_stages(
    ids: Mapping[str, int],
    scores: Sequence[float],
    unmerged: Collection[int],
    unknown: str | None,
    space_prefix: bool,
) -> Stage:
    # Among equal scores, the longest left part comes nearest to "leftmost first".
    ranked = sorted(
        (-scores[token], -cut, piece)
        for piece, token in ids.items()
        if token not in unmerged
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    merges = [(piece[:-minus_cut], piece[-minus_cut:]) for _, minus_cut, piece in ranked]
    return _marked_stages(ids, merges, unknown, space_prefix)


def _known(ids: Mapping[str, int], merges: Iterable[str]) -> list[tuple[str, str]]:
    """`tokenizers` lets the last of a repeated merge win, and rejects one that names no token."""
    pairs = (merge.partition(" ") for merge in dict.fromkeys(merges))
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _marked_stages(
    ids: Mapping[str, int], merges: list[tuple[str, str]], unknown: str | None, space_prefix: bool
) -> Stage:
    normalizers = [_replace(" ", SPACE_MARK)]
    decoders = [_replace(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "unk_token": unknown, "byte_fallback": True, "vocab": ids, "merges": merges},
    }


def tokenizer_json(
    stages: Stage,
    added: Iterable[AddedToken],
    bos: tuple[int, str] | None,
    end: tuple[int, str] | None = None,
) -> str:
    """`bos` is the id and the text of the token that starts every plain prompt, if one does.

    With an `end` too, texts are framed as BERT's or RoBERTa's.
    """
    processor = _prepend(*bos) if bos else None
    if bos and end:
        kind = "BertProcessing" if stages["model"]["type"] == "WordPiece" else "RobertaProcessing"
        processor = {"type": kind, "cls": bos[::-1], "sep": end[::-1]}
        processor |= {"trim_offsets": False, "add_prefix_space": False} if kind == "RobertaProcessing" else {}
    definition = {
        "version": "1.0",
        "added_tokens": list(added),
        "post_processor": processor,
        **stages,
    }
    return msgspec.json.encode(definition).decode()


def _replace(old: str, new: str) -> Stage:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _prepend(token: int, text: str) -> Stage:
    def started(sequence: str, kind: int) -> list[Stage]:
        return [
            {"SpecialToken": {"id": text, "type_id": kind}},
            {"Sequence": {"id": sequence, "type_id": kind}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": started("A", 0),
        "pair": started("A", 0) + started("B", 1),
        "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]}},
    }
