"""Finds given strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable

from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)  # decoded text never holds one


class Markers:
    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def find(self, text: str) -> int | None:
        """Where a marker starts. The first to end wins, so it does not matter how tokens cut the text."""
        matches = [(at + len(marker), at) for marker in self._sorted if (at := text.find(marker)) >= 0]
        return min(matches)[1] if matches else None

    def first(self, text: str) -> str:
        """The shortest marker with which the text starts."""
        return next(marker for marker in self._sorted if text.startswith(marker))

    def may_begin(self, text: str) -> bool:
        """Whether more text could make this a marker."""
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def settled(self, text: str) -> int:
        """How much of the text cannot belong to a marker that is still to end."""
        return next((at for at in range(len(text)) if self.may_begin(text[at:])), len(text))


class StopStrings(Markers):
    """A control token prints as nothing, so one that a stop string names goes by a stand-in character."""

    def __init__(self, stops: Iterable[str], tokenizer: Tokenizer) -> None:
        self.stand_ins: dict[int, str] = {}
        self.given = {stop: stop for stop in sorted(stops)}  # by how each may be spelled
        for given in list(self.given):
            stop = given
            for token, name in control_tokens(tokenizer, stop).items():
                unused = _SURROGATES[len(self.stand_ins) % len(_SURROGATES)]
                stop = stop.replace(name, self.stand_ins.setdefault(token, chr(unused)))
            self.given[stop] = given
        super().__init__(self.given)
        self._hidden = dict.fromkeys(map(ord, self.stand_ins.values()))

    def visible(self, text: str) -> str:
        return text.translate(self._hidden) if self._hidden else text


def control_tokens(tokenizer: Tokenizer, text: str) -> dict[int, str]:
    """Those that the text names, with their names."""
    silent = (token for token in tokenizer.encode(text, add_bos=False) if not tokenizer.token_bytes(token))
    names = {token: tokenizer.token_bytes(token, special=True).decode() for token in silent}
    return {token: name for token, name in names.items() if name and name in text}
