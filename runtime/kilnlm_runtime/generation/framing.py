"""Puts a model's marks around a text to embed, or around a query and a document, within its context."""

from collections.abc import Callable
from functools import cached_property

from kilnlm_runtime.errors import ContextFullError
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer


class Framer:
    """What does not fit is cut with `truncate`, and else raises `ContextFullError`."""

    def __init__(self, tokenizer: Tokenizer, context: int, truncate: bool, check: Callable[[], None]) -> None:
        self._tokenizer, self._context, self._truncate, self._check = tokenizer, context, truncate, check
        self._queries: dict[str, list[int]] = {}

    def text(self, text: str, special: bool = False) -> list[int]:
        return self._between(*self._tokenizer.frame, text, special)

    def pair(self, query: str, document: str) -> tuple[list[int], int]:
        """Their tokens, and how many of the last are of the second segment."""
        if self._tokenizer.rerank_template:
            return self._asked(query, document), 0
        opening, closing = self._tokenizer.frame
        has_segments = self._tokenizer.kind == "WordPiece"  # BERT has, and RoBERTa doubles the mark instead
        middle = closing * (1 if has_segments else 2)
        room = self._context - len(opening + middle + closing)
        first, second = self._query(query), self._start(document, self._context)
        if len(first) + len(second) > room:
            self._require(self._truncate and room >= 2)
            shorter = min(len(first), len(second), room // 2)  # the longer gives way first
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = first[:kept], second[: room - kept]
        return [*opening, *first, *middle, *second, *closing], (len(second) + len(closing)) * has_segments

    def _asked(self, query: str, document: str) -> list[int]:
        """The text between the template's nearest control tokens is encoded as one, as in training."""
        opening, before, between, closing = self._template
        lead = before + query + between
        self._require(len(opening + closing) + len(self._query(lead)) < self._context)
        return self._between(opening, closing, lead + document)

    @cached_property
    def _template(self) -> tuple[tuple[int, ...], str, str, tuple[int, ...]]:
        """Its first ids, the texts on each side of the query, and the ids after the document."""
        tokenizer = self._tokenizer
        assert tokenizer.rerank_template
        before, _, rest = tokenizer.rerank_template.partition("{query}")
        between, _, after = rest.partition("{document}")
        opening, closing = (tokenizer.encode(part, add_bos=False) for part in (before, after))
        start = max(
            (at + 1 for at, token in enumerate(opening) if token in tokenizer.control_tokens), default=0
        )
        return tuple(opening[:start]), tokenizer.decode(opening[start:]), between, tuple(closing)

    def _between(
        self, opening: tuple[int, ...], closing: tuple[int, ...], text: str, special: bool = False
    ) -> list[int]:
        room = max(self._context - len(opening + closing), 0)
        tokens = self._start(text, room, special)
        self._require(len(tokens) <= room or (self._truncate and room > 0))
        return [*opening, *tokens[:room], *closing]

    def _query(self, query: str) -> list[int]:
        if query not in self._queries:
            self._queries[query] = self._start(query, self._context)
        return self._queries[query]

    def _start(self, text: str, most: int, special: bool = False) -> list[int]:
        return self._tokenizer.encode_start(text, most, special, self._check)

    def _require(self, fits: bool) -> None:
        if not fits:
            raise ContextFullError
