"""Control and user-defined tokens, and finding them in text."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

_SPACES = re.compile(r"[ \t\n\v\f\r]*")


class AddedToken(msgspec.Struct, frozen=True):
    """An entry of tokenizer.json's `added_tokens`."""

    id: Annotated[int, msgspec.Meta(ge=0)]
    content: Annotated[str, msgspec.Meta(min_length=1)]
    special: bool
    rstrip: bool = False
    lstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class TokenFinder:
    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._by_start: dict[str, list[AddedToken]] = {}  # thousands may share one, such as `<unused1>`
        for token in tokens:
            self._by_start.setdefault(token.content[:3], []).append(token)

    def present(self, text: str) -> list[AddedToken]:
        """The tokens that `text` holds, the longest first."""
        groups = (group for start, group in self._by_start.items() if start in text)
        found = (token for group in groups for token in group if token.content in text)
        return sorted(found, key=lambda token: (-len(token.content.encode(errors="replace")), token.id))

    def split(self, text: str) -> Iterator[str | int]:
        """Cuts out the tokens, and leaves their ids. Where two overlap the longer wins, as in llama.cpp."""
        taken, spans = bytearray(len(text)), []
        for token in self.present(text):
            start = text.find(token.content)
            while start >= 0:
                end = start + len(token.content)
                if taken.find(1, start, end) >= 0:
                    start = text.find(token.content, start + 1)
                    continue
                if token.rstrip and (spaces := _SPACES.match(text, end)):
                    end = spaces.end()
                taken[start:end] = b"\1" * (end - start)
                spans.append((start, end, token))
                start = text.find(token.content, end)
        done = 0
        for start, end, token in sorted(spans, key=lambda span: span[0]):
            if before := text[done:start].rstrip() if token.lstrip else text[done:start]:
                yield before
            yield token.id
            done = max(done, end)
        if done < len(text):
            yield text[done:]
