"""Builds a tokenizer from a GGUF file's metadata, with llama.cpp's defaults for what the file leaves out."""

import itertools
import math
import operator
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from gguf import TokenType

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import array_length
from kilnlm_exporter.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from kilnlm_exporter.tokenizer.sampling_defaults import sampling_defaults
from kilnlm_exporter.tokenizer.tokenizer_json import (
    AddedToken,
    byte_level_stages,
    sentencepiece_stages,
    tokenizer_json,
)
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_runtime.tokenizer import SCORES_FILE, TEMPLATE_FILE, TOKENIZER_FILE, Tokenizer, TokenizerSettings

_PREFIX = "tokenizer.ggml."
_SENTENCEPIECE, _BYTE_LEVEL = "llama", "gpt2"
_DEFAULT_IDS = {_SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2}, _BYTE_LEVEL: {"bos": 11, "eos": 11}}

# Files often declare one end token and are trained to give another, or label these as ordinary text.
_END_MARKERS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>"),
    *(
        "_<EOT>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "</s>",
        "<eos>",
    ),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_INFILL_MARKERS = (
    *(
        form.format(part)
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
        for part in ("prefix", "middle", "suffix")
    ),
    *(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
    *(f"{space}<{part}>" for space in ("", "\u2581") for part in ("PRE", "MID", "SUF")),
)


def vocabulary_problems(metadata: Mapping[str, Any]) -> list[str]:
    """Every reason to refuse the vocabulary that shows without reading it."""
    model = metadata.get(_PREFIX + "model")
    if model is None:
        return [f"it has no tokenizer ({_PREFIX}model is missing)"]
    if not isinstance(model, str) or model not in _DEFAULT_IDS:
        return [f"the tokenizer {model!r} is not supported (SentencePiece and byte-level BPE are)"]
    problems = []
    count = _length(metadata, "tokens")
    if not count:
        problems.append(f"the vocabulary is empty ({_PREFIX}tokens)")
    for key in ("scores", "token_type"):
        if _PREFIX + key in metadata and (size := _length(metadata, key) or 0) < (count or 0):
            problems.append(f"{_PREFIX}{key} has {size} entries for {count} tokens")
    if model == _BYTE_LEVEL:
        name = metadata.get(_PREFIX + "pre", "")
        if not isinstance(name, str) or (name and name not in PRE_TOKENIZERS):
            problems.append(f"the pre-tokenizer {name!r} is not supported")
        if _length(metadata, "merges") is None:
            problems.append(f"the BPE merges are missing ({_PREFIX}merges)")
    return problems


def tokenizer_from_gguf(file: GGUFFile) -> Tokenizer:
    if problems := vocabulary_problems(file.metadata):
        raise UnsupportedModelError(
            f"Cannot use the vocabulary of {file.paths[0]}: {'; '.join(problems)}. "
            "Use a model of a supported family."
        )
    try:
        return _Vocabulary(file.metadata).tokenizer()
    except (TypeError, ValueError) as error:
        raise ModelFileError(
            f"The vocabulary of {file.paths[0]} is damaged: {error}. Download or convert the model again."
        ) from None


def _length(metadata: Mapping[str, Any], key: str) -> int | None:
    return array_length(metadata, _PREFIX + key)


class _Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.model = self.get("model")
        self.pieces = [piece or f"[EMPTY_{token}]" for token, piece in enumerate(self.texts("tokens"))]
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}
        if len(self.ids) < len(self.pieces):
            raise ValueError(f"the token {Counter(self.pieces).most_common(1)[0][0]!r} appears twice")
        self.types = [int(kind) for kind in self.column("token_type", TokenType.NORMAL)]
        for token in self.find(_END_MARKERS + _INFILL_MARKERS):
            if self.types[token] != TokenType.USER_DEFINED or self.pieces[token] in _END_MARKERS:
                self.types[token] = TokenType.CONTROL

    def tokenizer(self) -> Tokenizer:
        files, sentencepiece = {}, self.model == _SENTENCEPIECE
        space_prefix = sentencepiece and bool(self.get("add_space_prefix", True))
        bos, unknown, added = self.special_id("bos"), self.special_id("unknown"), self.added_tokens()
        if sentencepiece:
            scores = self.scores()
            files[SCORES_FILE] = msgspec.json.encode(scores).decode()
            unknown_text = None if unknown is None else self.pieces[unknown]
            stages = sentencepiece_stages(self.ids, scores, {t.id for t in added}, unknown_text, space_prefix)
            usual_bos = True
        else:
            rule = PRE_TOKENIZERS[self.pre_tokenizer()]
            stages, usual_bos = byte_level_stages(self.ids, self.texts("merges"), rule), rule.add_bos
        add_bos = bool(self.get("add_bos_token", usual_bos))
        start = (bos, self.pieces[bos]) if add_bos and bos is not None else None
        files[TOKENIZER_FILE] = tokenizer_json(stages, added, start)
        if (template := self.metadata.get("tokenizer.chat_template")) and isinstance(template, str):
            files[TEMPLATE_FILE] = template
        settings = TokenizerSettings(
            sentencepiece=sentencepiece,
            add_bos=add_bos,
            space_prefix=space_prefix,
            bos=bos,
            eos=self.special_id("eos"),
            unknown=unknown,
            end_tokens=self.end_tokens(),
            unused=self.unused_ranges(),
            sampling_defaults=sampling_defaults(self.metadata),
        )
        return Tokenizer(files, settings)

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(_PREFIX + key, default)

    def texts(self, key: str) -> list[str]:
        texts = list(self.get(key))
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{_PREFIX}{key} does not hold text")
        return texts

    def column(self, key: str, default: float) -> list[Any]:
        return list(itertools.islice(self.get(key, itertools.repeat(default)), len(self.pieces)))

    def find(self, texts: Sequence[str]) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]

    def scores(self) -> list[float]:
        scores = [float(score) for score in self.column("scores", 0)]
        if any(map(math.isnan, scores)):
            raise ValueError("a token's score is not a number")
        return [max(-1e300, min(score, 1e300)) for score in scores]  # JSON has no infinity

    def pre_tokenizer(self) -> str:
        if not self.get("pre"):
            warnings.warn(
                f"The file names no pre-tokenizer ({_PREFIX}pre), so a general one is used, and the "
                "model's answers may be worse than they should be. Convert the model again.",
                stacklevel=1,
            )
        return self.get("pre") or "default"

    def special_id(self, name: str) -> int | None:
        """Converters write -1 or 4294967295 for a token that the model does not have."""
        for token in (self.get(f"{name}_token_id"), _DEFAULT_IDS[self.model].get(name)):
            if token is not None and 0 <= operator.index(token) < len(self.pieces):
                return int(token)
        return None

    def end_tokens(self) -> tuple[int, ...]:
        declared = map(self.special_id, ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        return tuple(dict.fromkeys(t for t in (*declared, *self.find(_END_MARKERS)) if t is not None))

    def added_tokens(self) -> list[AddedToken]:
        # Phi-3's markers swallow the white space after them, which only the model's name tells.
        name = str(self.metadata.get("general.name", "")).lower()
        swallows = "phi-3" in name or "phi3" in name
        return [
            AddedToken(
                token,
                piece,
                special=kind != TokenType.USER_DEFINED,
                rstrip=swallows and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, (piece, kind) in enumerate(zip(self.pieces, self.types, strict=True))
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]

    def unused_ranges(self) -> tuple[tuple[int, int], ...]:
        flags = [False, *(kind == TokenType.UNUSED for kind in self.types), False]
        edges = [token for token, (before, here) in enumerate(itertools.pairwise(flags)) if before != here]
        return tuple(zip(edges[::2], edges[1::2], strict=True))
