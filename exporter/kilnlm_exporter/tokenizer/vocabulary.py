"""Builds a tokenizer from a GGUF file's metadata, with llama.cpp's defaults for what the file leaves out."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import TokenType

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import array_length
from kilnlm_exporter.tokenizer import token_roles
from kilnlm_exporter.tokenizer.bert_stages import unigram_stages, wordpiece_stages
from kilnlm_exporter.tokenizer.checkpoint_keys import DEFINITION_KEY, EXTRAS_KEY, Extras
from kilnlm_exporter.tokenizer.pre_tokenizers import PRE_TOKENIZERS, recognised_name
from kilnlm_exporter.tokenizer.sampling_defaults import sampling_defaults
from kilnlm_exporter.tokenizer.tokenizer_json import (
    byte_level_stages,
    gemma4_stages,
    sentencepiece_stages,
    tokenizer_json,
)
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_runtime.tokenizer.added_tokens import AddedToken
from kilnlm_runtime.tokenizer.infill import SPELLINGS
from kilnlm_runtime.tokenizer.stored import SCORES_FILE, TEMPLATE_FILE, TOKENIZER_FILE, TokenizerSettings
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_SENTENCEPIECE, _BYTE_LEVEL, _GEMMA4 = "llama", "gpt2", "gemma4"
_DEFAULT_IDS = {
    _SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2},
    _BYTE_LEVEL: {"bos": 11, "eos": 11},
    _GEMMA4: {},
}
_WORDPIECE, _UNIGRAM = "bert", "t5"
# Only encoders have these.
_BERT_IDS = {
    _WORDPIECE: {"unknown": 100, "bos": 101, "seperator": 102},
    _UNIGRAM: {"unknown": 3, "bos": 0, "eos": 2},
}
_TEMPLATE_NAMES = {
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
_INFILL_KEYS = {"prefix": "pre", "suffix": "suf", "middle": "mid"} | {
    f"fim_{role}": role for role in SPELLINGS
}
_UNNAMED = (
    f"it names no pre-tokenizer ({_PREFIX}pre), and its vocabulary is not a known one: export the model's "
    "safetensors checkpoint, or run `gguf-new-metadata --pre-tokenizer NAME OLD.gguf NEW.gguf` with the name "
    "that its family has, such as llama-bpe, qwen2, tekken or gpt-4o"
)


def vocabulary_problems(metadata: Mapping[str, Any]) -> list[str]:
    """Every reason to refuse the vocabulary that shows without building a tokenizer."""
    model = metadata.get(_PREFIX + "model")
    if model is None:
        return [f"it has no tokenizer ({_PREFIX}model is missing)"]
    known = _BERT_IDS if "bert" in str(metadata.get("general.architecture")) else _DEFAULT_IDS
    if not isinstance(model, str) or model not in known:
        return [f"the tokenizer {model!r} is not supported (those of {', '.join(known)} are)"]
    problems = []
    count = _length(metadata, "tokens")
    if not count:
        problems.append(f"the vocabulary is empty ({_PREFIX}tokens)")
    for key in ("scores", "token_type"):
        if _PREFIX + key in metadata and (size := _length(metadata, key) or 0) < (count or 0):
            problems.append(f"{_PREFIX}{key} has {size} entries for {count} tokens")
    if model == _BYTE_LEVEL and count and EXTRAS_KEY not in metadata:
        name = _pre_tokenizer_name(metadata)
        if name is None:
            problems.append(_UNNAMED)
        elif not isinstance(name, str) or name not in PRE_TOKENIZERS:
            problems.append(f"the pre-tokenizer {name!r} is not supported")
    if model in (_BYTE_LEVEL, _GEMMA4) and _length(metadata, "merges") is None:
        problems.append(f"the BPE merges are missing ({_PREFIX}merges)")
    return problems


def tokenizer_from_gguf(file: GGUFFile) -> Tokenizer:
    if problems := vocabulary_problems(file.metadata):
        raise UnsupportedModelError(
            f"Cannot use the vocabulary of {file.paths[0]}: {'; '.join(problems)}. "
            "Use a model of a supported family."
        )
    try:
        vocabulary = _Vocabulary(file.metadata)
        if EXTRAS_KEY in file.metadata:
            return vocabulary.checkpoints_own()
        return vocabulary.rebuilt_for_bert() if vocabulary.model in _BERT_IDS else vocabulary.rebuilt()
    except Exception as error:  # `tokenizers` raises no narrower type
        raise ModelFileError(
            f"The vocabulary of {file.paths[0]} is damaged: {error}. Download or convert the model again."
        ) from None


def _pre_tokenizer_name(metadata: Mapping[str, Any]) -> Any:
    name = metadata.get(_PREFIX + "pre")
    if name in (None, "", "default"):
        return recognised_name([str(piece) for piece in metadata[_PREFIX + "tokens"]])
    return name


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
        self.template = self.text("tokenizer.chat_template")

    def rebuilt(self) -> Tokenizer:
        declared = self.declared_end_tokens()
        markers = token_roles.end_markers(self.ids, self.types, declared, self.template or "")
        for token in markers + token_roles.infill_markers(self.ids, self.types):
            self.types[token] = TokenType.CONTROL
        eos = self.special_id("eos")  # the format's default, if none is declared
        usual = (
            [eos]
            if eos is not None and (self.types[eos] != TokenType.NORMAL or self.pieces[eos] == "</s>")
            else []
        )

        files, sentencepiece = {}, self.model == _SENTENCEPIECE
        space_prefix = sentencepiece and bool(self.get("add_space_prefix", True))
        bos, added, named = self.special_id("bos"), self.added_tokens(), self.named_tokens()
        if sentencepiece:
            scores = self.scores()
            files[SCORES_FILE] = msgspec.json.encode(scores).decode()
            unmerged = {token.id for token in added}
            stages = sentencepiece_stages(self.ids, scores, unmerged, named.get("unk_token"), space_prefix)
            add_bos = bool(self.get("add_bos_token", True))
        elif self.model == _GEMMA4:
            stages = gemma4_stages(self.ids, self.texts("merges"), named.get("unk_token"))
            add_bos = True  # early files say otherwise, and the model is lost without it
        else:
            rule = PRE_TOKENIZERS[_pre_tokenizer_name(self.metadata)]
            stages = byte_level_stages(self.ids, self.texts("merges"), rule)
            add_bos = bool(self.get("add_bos_token", rule.add_bos))
        start = (bos, self.pieces[bos]) if add_bos and bos is not None else None
        files[TOKENIZER_FILE] = tokenizer_json(stages, added, start)
        return self.tokenizer(
            files,
            [*usual, *declared, *markers],
            sentencepiece=sentencepiece,
            add_bos=add_bos,
            space_prefix=space_prefix,
            bos=bos,
            eos=eos,
            appended=(eos,) if self.get("add_eos_token") and eos is not None else (),
            named_tokens=named,
        )

    def rebuilt_for_bert(self) -> Tokenizer:
        first, unknown = self.declared_id("cls") or self.special_id("bos"), self.special_id("unknown")
        last = self.special_id("seperator" if self.model == _WORDPIECE else "eos")
        if first is None or last is None or unknown is None:
            raise ValueError("it lacks the tokens for a text's start, its end and unknown words")
        for token in (first, last, unknown):
            self.types[token] = TokenType.CONTROL
        added = self.added_tokens()
        controls = {token.id for token in added if token.special}
        if self.model == _WORDPIECE:
            added = [token for token in added if token.special]
            options = self.get("normalizer.lowercase"), self.get("normalizer.strip_accents")
            stages = wordpiece_stages(self.pieces, controls, self.pieces[unknown], *options)
        else:
            scored, table = zip(self.pieces, self.scores(), strict=True), self.get("precompiled_charsmap", ())
            stages = unigram_stages(scored, controls, unknown, bytes(byte & 255 for byte in table))
        return self.tokenizer(
            {
                TOKENIZER_FILE: tokenizer_json(
                    stages, added, (first, self.pieces[first]), (last, self.pieces[last])
                )
            },
            [],
            from_checkpoint=True,
            sentencepiece=False,
            add_bos=True,
            space_prefix=True,
            bos=first,
            eos=last,
            appended=(last,),
        )

    def checkpoints_own(self) -> Tokenizer:
        extras = msgspec.json.decode(self.metadata[EXTRAS_KEY], type=Extras)
        return self.tokenizer(
            {TOKENIZER_FILE: self.metadata[DEFINITION_KEY]},
            [*self.declared_end_tokens(), *extras.more_end_tokens],
            from_checkpoint=True,
            sentencepiece=False,
            add_bos=bool(self.get("add_bos_token")),
            space_prefix=extras.strips_space,
            bos=self.declared_id("bos"),
            eos=self.declared_id("eos"),
            appended=extras.appended,
            named_tokens={"bos_token": "", "eos_token": ""} | extras.named_tokens,
            prompts=extras.prompts,
            default_prompt=extras.default_prompt,
        )

    def tokenizer(self, files: dict[str, str], end_tokens: list[int], **particulars: Any) -> Tokenizer:
        suppressed = map(operator.index, self.get("suppress_tokens", ()))
        settings = TokenizerSettings(
            unknown=self.special_id("unknown"),
            end_tokens=tuple(dict.fromkeys(end_tokens)),
            unused=self.unused_ranges(),
            tool_template=self.text("tokenizer.chat_template.tool_use"),
            rerank_template=self.text("tokenizer.chat_template.rerank"),
            sampling_defaults=sampling_defaults(self.metadata),
            suppressed=tuple(token for token in suppressed if 0 <= token < len(self.pieces)),
            infill={
                role: token
                for key, role in _INFILL_KEYS.items()
                if (token := self.declared_id(key)) is not None
            },
            **particulars,
        )
        return Tokenizer(files | ({TEMPLATE_FILE: self.template} if self.template else {}), settings)

    def text(self, key: str) -> str | None:
        value = self.metadata.get(key)
        return value if isinstance(value, str) and value.strip() else None

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(_PREFIX + key, default)

    def texts(self, key: str) -> list[str]:
        texts = list(self.get(key))
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{_PREFIX}{key} does not hold text")
        return texts

    def column(self, key: str, default: float) -> list[Any]:
        return list(itertools.islice(self.get(key, itertools.repeat(default)), len(self.pieces)))

    def scores(self) -> list[float]:
        scores = [float(score) for score in self.column("scores", 0)]
        if any(map(math.isnan, scores)):
            raise ValueError("a token's score is not a number")
        return [max(-1e300, min(score, 1e300)) for score in scores]  # JSON has no infinity

    def declared_id(self, name: str) -> int | None:
        """Converters write -1 or 4294967295 for a token that the model does not have."""
        token = operator.index(self.get(f"{name}_token_id", -1))
        return token if 0 <= token < len(self.pieces) else None

    def special_id(self, name: str) -> int | None:
        candidates = self.declared_id(name), (_DEFAULT_IDS | _BERT_IDS)[self.model].get(name)
        return next((token for token in candidates if token is not None and token < len(self.pieces)), None)

    def declared_end_tokens(self) -> list[int]:
        declared = map(self.declared_id, ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        listed = map(operator.index, self.get("eos_token_ids", ()))  # as Ollama writes them
        return [
            token for token in (*declared, *listed) if token is not None and 0 <= token < len(self.pieces)
        ]

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self.special_id(key) for name, key in _TEMPLATE_NAMES.items()}
        return {name: self.pieces[token] for name, token in ids.items() if token is not None}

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
