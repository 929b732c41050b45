"""Compiles grammars over a tokenizer's tokens, through llguidance."""

import functools
import json
import re
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from kilnlm_runtime.answers import schemas, trials
from kilnlm_runtime.answers.call_formats import CallFormat
from kilnlm_runtime.answers.call_grammar import calls_grammar
from kilnlm_runtime.answers.forcing import NOT_BY_LLGUIDANCE, Forcing
from kilnlm_runtime.answers.lark import Rules
from kilnlm_runtime.answers.markers import control_tokens
from kilnlm_runtime.answers.matcher import Digits, Matcher, brief
from kilnlm_runtime.answers.tools import Tools, not_strict
from kilnlm_runtime.bundle.abi import mask_words
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.generation.options import OptionError, Options
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

GAP = r"/[ \n]{0,2}/"  # what a model likes to put before its answer
_LIMITS = LLParserLimits(verbose_errors=False)
_LEAST_WEIGHT = trials.MAX_SECONDS / 32  # so that many light grammars are kept, or one of the heaviest

_AFTER_NUMBERS = {b",", b"}", b"]", b")", b"\n"}

_Weighed = tuple[Matcher, float]  # with its trial's seconds, which stand for its memory


class Grammars:
    """Takes up to a second to make for a large vocabulary, so a model keeps one. Copy its matchers."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        trials.prepare()
        self._tokenizer, self._vocab = tokenizer, vocab
        self._spelling = _Spelling(tokenizer, vocab)
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(self._spelling), eos_token=list(tokenizer.end_tokens) or None
        )
        self.literal = functools.cache(self._literal_anew)  # never of a caller's text
        self._lock, self._recent = threading.Lock(), dict[Hashable, _Weighed]()
        special = set(self._spelling.special_token_ids)
        texts = [b"" if token in special else text for token, text in enumerate(self._spelling.tokens)]
        self._forcing = Forcing(texts, self._spelling)
        self.unfinished = self._mask_without(tokenizer.end_tokens)
        digits = {token: len(text) for token, text in enumerate(self._spelling.tokens) if text.isdigit()}
        ends = [token for token, text in enumerate(self._spelling.tokens) if text in _AFTER_NUMBERS]
        self._digits = Digits(
            digits, self._mask_without(digits), self._spelling("a"), [*ends, *tokenizer.end_tokens]
        )

    def for_text(self, text: str) -> Matcher:
        return self._kept(text, "messages", lambda: self._compile(f"start: {self.literal(text)}"))

    def for_answer(self, options: Options, lead: str) -> Matcher:
        """The constraint that the options name, after the Lark `lead`."""
        option = str(options.constraint)
        given = schemas.plain_json(getattr(options, option), option)

        def make() -> _Weighed:
            digits = self._digits if option == "json_schema" else None
            return self._compile(
                f"start: {lead} @answer", digits, {"name": "answer", **_requested(option, given)}
            )

        return self._kept((option, lead, json.dumps(given)), option, make)

    def for_calls(self, tools: Tools, format: CallFormat, gap: str) -> Matcher:
        def make() -> _Weighed:
            strict = {name: schema for name, schema in tools.callable.items() if name in tools.strict}
            whole = [{"json_schema": schemas.for_grammar(each, "tools")} for each in strict.values()]
            for name, problem in zip(strict, _problems(whole), strict=True):
                if problem:
                    raise not_strict(name, brief(problem))
            rules = Rules(self.literal)
            with suppress(_RefusedError):
                return self._compile(calls_grammar(tools, format, rules, gap), self._digits)
            problems = _problems([_lark(f"start: {each}") for each in rules.doubted])
            refused = {each for each, problem in zip(rules.doubted, problems, strict=True) if problem}
            return self._compile(
                calls_grammar(tools, format, Rules(self.literal, refused), gap), self._digits
            )

        key = (json.dumps(tools.callable), tools.strict, tools.parallel, format.sign, gap)
        return self._kept(key, "tools", make)

    def _literal_anew(self, text: str) -> str:
        """Lark for this very text, with the control tokens that it names."""
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece) for piece in self._pieces(text)
        )

    def tokens(self, text: str) -> list[int]:
        """Tokens that spell this very text, with the control tokens that it names."""
        spelled = (
            [piece] if isinstance(piece, int) else self._spelling(piece) for piece in self._pieces(text)
        )
        return [token for tokens in spelled for token in tokens]

    def _pieces(self, text: str) -> list[str | int]:
        ids = {name: token for token, name in control_tokens(self._tokenizer, text).items()}
        pieces = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return [ids.get(piece, piece) for piece in pieces if piece]

    def _kept(self, key: Hashable, option: str, make: Callable[[], _Weighed]) -> Matcher:
        try:
            entry = self._recent.get(key) or make()
        except (_RefusedError, trials.TooCostlyError) as cause:
            raise OptionError(
                f"Invalid `{option}`: {cause}. Change that part, or leave it out.", option
            ) from None
        with self._lock:
            self._recent.pop(key, None)
            while self._recent and sum(w for _, w in [entry, *self._recent.values()]) > trials.MAX_SECONDS:
                del self._recent[next(iter(self._recent))]
            self._recent[key] = entry
        return entry[0]

    def _compile(self, lark: str, digits: Digits | None = None, *named: dict[str, Any]) -> _Weighed:
        definition = json.dumps({"grammars": [_lark(NOT_BY_LLGUIDANCE + lark), *named]})
        (problem,), seconds = trials.run("problem", [definition])
        if problem:
            raise _RefusedError(brief(problem))
        native = trials.with_room(
            lambda: LLMatcher(self._vocabulary, definition, log_level=0, limits=_LIMITS)
        )
        native.compute_bitmask()  # some impossible grammars show only now
        if native.is_error():
            raise _RefusedError(brief(native.get_error()))
        return Matcher([native], mask_words(self._vocab), self._forcing, digits), max(seconds, _LEAST_WEIGHT)

    def _mask_without(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.arange(32 * mask_words(self._vocab)) < self._vocab
        allowed[list(tokens)] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)


class _RefusedError(Exception):
    """By llguidance, whose reason it gives."""


class _Spelling:
    """A tokenizer as llguidance takes one. Its attributes' names are llguidance's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer = tokenizer
        ids = range(min(len(tokenizer), vocab))
        self.tokens = [tokenizer.token_bytes(token, special=True) for token in ids] + [b""] * (
            vocab - len(ids)
        )
        ends = tokenizer.end_tokens
        self.special_token_ids = [token for token in ids if token in ends or not tokenizer.token_bytes(token)]
        self.eos_token_id = ends[0] if ends else self.special_token_ids[0] if self.special_token_ids else 0
        self._bytes = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """Spells the middle of a text, so with no space put before it and nothing normalised."""
        text = text.decode() if isinstance(text, bytes) else text
        encode = functools.partial(self._tokenizer.encode, add_bos=False, special=False)
        with suppress(PromptError):
            for lead in ("", "\n"):
                tokens = encode(lead + text)[len(encode(lead)) :]
                if b"".join(map(self._tokenizer.token_bytes, tokens)) == text.encode():
                    return tokens
        return [self._bytes[byte] for byte in text.encode()]


def _requested(option: str, given: Any) -> dict[str, Any]:
    if option == "json_schema":
        return {"json_schema": schemas.for_grammar(given, option)}
    if option == "regex":
        return _lark(f"start: /{regex_to_lark(given, 'dw')}/" if given else 'start: ""')
    (lark,), _ = trials.run("lark", [given])
    if lark.startswith("\0"):
        raise _RefusedError(f"it is neither Lark nor GBNF: {brief(lark[1:])}")
    return _lark(lark)


def _problems(grammars: list[dict[str, Any]]) -> list[str]:
    """What is wrong with each, or nothing."""
    return (
        trials.run("problem", [json.dumps({"grammars": [each]}) for each in grammars])[0] if grammars else []
    )


def _lark(text: str) -> dict[str, Any]:
    return {"lark_grammar": text}
