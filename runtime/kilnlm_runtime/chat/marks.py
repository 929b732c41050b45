"""Tells a template's own marks, such as `<|im_end|>` and `</think>`, from callers' text that reads the same.

The marks in the template's source are signed before it runs, and only a signed one counts in its output. So
it does not matter how the template cuts and joins other text. The signs are lone surrogates, which no caller
may send.
"""

import itertools
import re
from collections.abc import Iterable

from kilnlm_runtime.chat.conversation import Message
from kilnlm_runtime.tokenizer.added_tokens import AddedToken, TokenFinder

_START, _END, _ROLE = "\ud800", "\ud801", "\ud802"
NOTHING = "\ud803"  # seen by a template, and left out of the prompt
SPAN, SPAN_TOKEN = "\ud804", -1  # where the rows of an image go, in a prompt's text and in its tokens
SIGNED = f"{_START}[^{_START}{_END}]*{_END}"
_SIGNS = re.compile(f"[{_START}-{NOTHING}]")

# What is a mark by its looks, if a template writes it or the vocabulary has a token for it.
SHAPE = (
    r"<[|\uff5c][^\s<>]+>|<[^\s<>]+\|>|\[/?[A-Z_]{4,}\]|<</?SYS>>"
    r"|</?(?:think|tools?(?:_\w+)?|function|parameter|(?:start|end)_of_turn)[=>]"
)
_ROLE_MARK = re.compile(rf"{_ROLE}(<\|(?:system|user|assistant|tool)\|>)")  # as Phi's template joins them
_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))


class Marks:
    """Every control token, and the tags that give this template's prompts their structure."""

    def __init__(self, source: str, added: Iterable[AddedToken]) -> None:
        # Other user-defined tokens are ordinary text: runs of spaces, say, or Gemma's HTML tags.
        self._tokens = {
            token.content
            for token in added
            if token.special
            or re.fullmatch(SHAPE, token.content)
            or (re.fullmatch(r"[<\[]\S+[>\]]", token.content) and token.content in source)
        }
        self._all = self._tokens | set(re.findall(SHAPE, source))
        self._finder = TokenFinder(AddedToken(0, mark, special=True) for mark in self._all)

    def sign(self, constant: str) -> str:
        """For a string of the template's own."""
        if present := self._finder.present(constant):
            constant = sign("|".join(re.escape(mark.content) for mark in present), constant)
        return re.sub(r"<\|\Z", f"{_ROLE}<|", constant)

    def sign_reasoning(self, message: Message, goes_on: bool) -> Message:
        """An answer may start with its reasoning. Only one that goes on may leave it open."""
        answer = message["content"]
        if message["role"] == "assistant" and "reasoning_content" not in message:
            for opening, closing in _REASONING:
                if (
                    closing in self._all
                    and answer.lstrip().startswith(opening)
                    and (goes_on or closing in answer)
                ):
                    answer = sign(re.escape(closing), sign(re.escape(opening), answer, 1), 1)
        return {**message, "content": answer}

    def pieces(self, rendered: str) -> list[tuple[str, bool]]:
        """The prompt's text, cut inside each mark that is not signed, and whether a piece has one that is.

        A `SPAN` is a piece of its own.
        """
        parts = re.split(f"({SIGNED})", _ROLE_MARK.sub(f"{_START}\\1{_END}", rendered))
        parts = list(map(unsigned, parts))
        text, own = "".join(parts), b"".join(bytes([n % 2]) * len(part) for n, part in enumerate(parts))
        cuts = {0, len(text), *(at for span in re.finditer(SPAN, text) for at in span.span())}
        for mark in {*parts[1::2], *(mark.content for mark in self._finder.present(text))}:
            # A mark that has no token must be cut where no tokenizer would: after its first letter.
            letter = None if mark in self._tokens else re.search(r"\w", mark)
            offsets = [letter.end() if letter else len(mark) - 1] if len(mark) > 1 else [0, 1]
            start = -1
            while (start := text.find(mark, start + 1)) >= 0:
                if own.find(0, start, start + len(mark)) >= 0:
                    cuts.update(start + offset for offset in offsets)
        return [(text[start:end], 1 in own[start:end]) for start, end in itertools.pairwise(sorted(cuts))]


def sign(pattern: str, text: str, count: int = 0) -> str:
    return re.sub(pattern, f"{_START}\\g<0>{_END}", text, count=count)


def signed(mark: str) -> str:
    return f"{_START}{mark}{_END}"


def unsigned(text: str) -> str:
    return _SIGNS.sub("", text)
