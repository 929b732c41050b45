"""Grammars over a tokenizer's tokens, through llguidance."""

import functools
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kilnlm_runtime.answers import schemas
from kilnlm_runtime.answers.markers import control_tokens
from kilnlm_runtime.bundle.abi import mask_words
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.generation.options import OptionError, Options
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

GAP = r"/[ \n]{0,2}/"  # what a model likes to put before its answer
_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """How far one answer has come in its grammar, or in each of several until they part."""

    def __init__(self, natives: list[LLMatcher], words: int) -> None:
        self._natives, self._words = natives, words
        self._mask: np.ndarray | None = None

    def __or__(self, other: "Matcher") -> "Matcher":
        """Within one grammar, llguidance would settle on one side at the first byte that both take."""
        return Matcher(self._natives + other._natives, self._words)

    def copy(self) -> "Matcher":
        return Matcher([native.deep_copy() for native in self._natives], self._words)

    @property
    def complete(self) -> bool:
        return all(native.is_stopped() for native in self._natives)

    def mask(self) -> np.ndarray:
        if self._mask is None:
            masks = [
                np.frombuffer(native.compute_bitmask(), np.int32, self._words) for native in self._natives
            ]
            self._drop_failed()
            self._mask = functools.reduce(np.bitwise_or, masks)
        return self._mask

    def masks_after(self, draft: list[int]) -> list[np.ndarray]:
        """The mask after each of the tokens, for as long as they are allowed and leave a choice."""
        if len(self._natives) > 1:
            return []
        native, masks = self._natives[0].deep_copy(), []
        for token in draft:
            if not native.try_consume_tokens([token]) or native.is_stopped() or native.compute_ff_tokens():
                break
            mask = np.frombuffer(native.compute_bitmask(), np.int32, self._words)
            if native.is_stopped():
                break
            masks.append(mask)
        return masks

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        tokens = self._natives[0].compute_ff_tokens() if len(self._natives) == 1 else []
        self._drop_failed()
        return tokens

    def consume(self, token: int) -> None:
        self._mask = None
        for native in self._natives:
            native.consume_token(token)
        self._drop_failed()

    def catch_up(self, tokens: list[int]) -> bool:
        """Takes tokens that were chosen with no mask. Returns whether the grammar allows them."""
        self._mask = None
        return all(native.try_consume_tokens(tokens) == len(tokens) for native in self._natives)

    def _drop_failed(self) -> None:
        if not (sound := [native for native in self._natives if not native.is_error()]):
            raise PromptError(
                f"The grammar cannot go on: {_brief(self._natives[0].get_error())}. Simplify it."
            )
        self._natives = sound


class Grammars:
    """Takes up to a second to make for a large vocabulary, so a model keeps one."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer = tokenizer
        self._spelling = _Spelling(tokenizer, vocab)
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(self._spelling), eos_token=list(tokenizer.end_tokens) or None
        )
        self.literal = functools.lru_cache(1024)(self._literal_anew)
        self._compile = functools.lru_cache(32)(self._compile_anew)

    def compile(self, lark: str, option: str, answer: dict[str, Any] | None = None) -> Matcher:
        """Copy the result before use. In `lark`, `@answer` stands for what `requested_grammar` gave."""
        grammars = [{"lark_grammar": lark}, *([{"name": "answer", **answer}] if answer else [])]
        return self._compile(json.dumps({"grammars": grammars}), option)

    def check_schema(self, schema: dict[str, Any], option: str) -> None:
        definition = json.dumps({"grammars": [{"json_schema": schema}]})
        if problem := LLMatcher.validate_grammar(definition, limits=_LIMITS):
            raise _invalid(option, _brief(problem))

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

    def _compile_anew(self, definition: str, option: str) -> Matcher:
        native = LLMatcher(self._vocabulary, definition, log_level=0, limits=_LIMITS)
        native.compute_bitmask()  # some impossible grammars show only now
        if native.is_error():
            raise _invalid(option, _brief(native.get_error()))
        return Matcher([native], mask_words(self._vocabulary.vocab_size))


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


def requested_grammar(options: Options) -> dict[str, Any] | None:
    if options.json_schema is not None:
        return {"json_schema": schemas.for_grammar(options.json_schema, "json_schema")}
    if options.regex is not None:
        return {
            "lark_grammar": f"start: /{regex_to_lark(options.regex, 'dw')}/" if options.regex else 'start: ""'
        }
    if options.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(options.grammar)}
        except Exception as error:  # the converter raises no narrower type
            raise _invalid("grammar", f"it is neither Lark nor GBNF: {error}") from None
    return None


def _brief(problem: str) -> str:
    return " ".join(problem.partition("<non-verbose/>")[0].split())[:400].rstrip(".")


def _invalid(option: str, cause: str) -> OptionError:
    return OptionError(f"Invalid `{option}`: {cause}. Change that part, or leave it out.", option)
