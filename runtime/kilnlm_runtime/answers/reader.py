"""Splits an answer into reasoning, text and tool calls as its tokens come, and says which may come next."""

import secrets
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm_runtime.answers.form import Form
from kilnlm_runtime.answers.markers import Markers
from kilnlm_runtime.answers.notations import ObjectEnd
from kilnlm_runtime.generation.results import Part, PartKind
from kilnlm_runtime.tokenizer.tokenizer import Decoder

if TYPE_CHECKING:
    from kilnlm_runtime.answers.grammars import Matcher


class Reader:
    """Each phase is a method that takes what it can of `_held`, and returns whether another should go on."""

    def __init__(self, form: Form, decoder: Decoder, parts: list[Part]) -> None:
        """Whatever becomes final is appended to `parts`."""
        self._form, self._decoder, self._parts = form, decoder, parts
        self.calls: list[dict[str, Any]] = []  # those that are whole, in OpenAI's shape
        self.stopped = False  # by a stop string
        self._held = self._before_stop = ""
        self._trim = False  # drop white space until other text comes
        self._matcher: Matcher | None = None
        self._phase: Callable[[], bool]
        self._headers = form.reasoning.headers if form.reasoning else ()
        self._triggers = Markers(form.calls.triggers if form.calls else ())
        if form.reasoning and form.reasoning.begun:
            self._begin_reasoning()
        else:
            self._begin_answer()
            if form.reasoning:
                self._answer, self._phase = self._phase, self._opening
                if self._matcher and form.opening:
                    self._matcher |= form.opening.copy()

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return bool(self._matcher and self._matcher.complete)

    @property
    def is_reasoning(self) -> bool:
        return self._phase == self._reasoning

    def mask(self) -> np.ndarray | None:
        if self.is_reasoning:
            return self._form.unfinished
        return self._matcher.mask() if self._matcher else None

    def masks_after(self, draft: list[int]) -> list[np.ndarray]:
        return self._matcher.masks_after(draft) if self._matcher and self._phase != self._opening else []

    def forced(self) -> list[int]:
        return self._matcher.forced() if self._matcher else []

    def add(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume(token)
        self._held += self._form.shown.get(token) or self._decoder.add(token)
        while self._held and not self.stopped and self._phase():
            pass

    def finish(self) -> None:
        rest = self._held + self._decoder.finish()
        if self.is_reasoning:
            self._emit("reasoning", rest.rstrip())
        elif self._phase not in (self._between_calls, self._arguments) and not self.stopped:
            self._add_text(rest)
        self._emit("text", self._before_stop)

    def _opening(self) -> bool:
        assert self._form.reasoning
        opening, text = self._form.reasoning.opening, self._held.lstrip()
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            self._begin_reasoning()
        elif opening.startswith(text):
            return False
        else:
            self._phase = self._answer
        return True

    def _begin_reasoning(self) -> None:
        assert self._form.reasoning
        self._closing = Markers([self._form.reasoning.closing])
        self._phase, self._matcher, self._trim = self._reasoning, None, True

    def _reasoning(self) -> bool:
        assert self._form.reasoning
        if (at := self._closing.find(self._held)) is None:
            self._emit("reasoning", self._take(len(self._held[: self._closing.settled(self._held)].rstrip())))
            return False
        self._emit("reasoning", self._take(at).rstrip())
        self._take(len(self._form.reasoning.closing))
        self.stopped = self._form.stops_after_reasoning
        self._begin_answer()
        if self._matcher:
            self._held = ""  # the rest of the closing mark's last token, which no mask had checked
        self._trim = not self._form.verbatim
        return True

    def _begin_answer(self) -> None:
        form, calls = self._form, self._form.calls
        self._matcher = form.grammar.copy() if form.grammar else None
        self._trim = bool(form.grammar and not form.verbatim)
        only_at_start = bool(calls and (form.grammar or calls.format.unmarked))
        self._marks = Markers([*self._headers, *(calls.triggers if calls and not only_at_start else ())])
        if calls and calls.tools.required:
            self._phase = self._between_calls
        else:
            self._phase = self._call_or_text if only_at_start else self._text

    def _call_or_text(self) -> bool:
        text = self._held.lstrip()
        if self._triggers.find(text) == 0 and self._begin_calls(text):
            return True
        if self._triggers.may_begin(text):
            return False
        self._phase = self._text
        return True

    def _text(self) -> bool:
        text = self._held
        if not self._marks:
            self._add_text(self._take(len(text)))
        elif (at := self._marks.find(text)) is None:
            self._add_text(self._take(len(text[: self._marks.settled(text)].rstrip())))
        elif header := next((each for each in self._headers if text.startswith(each, at)), None):
            self._add_text(self._take(at + len(header))[:at])
            return True
        else:
            self._add_text(text[:at].rstrip() if self._begin_calls(text[at:]) else self._take(at + 1))
            return True
        return False

    def _begin_calls(self, text: str) -> bool:
        """The trigger's last token may run on in a way that no call does. Then it was only text."""
        calls = self._form.calls
        assert calls
        if calls.grammar:
            matcher = calls.grammar.copy()
            if not matcher.catch_up(calls.spell(text)):
                return False
            self._matcher = matcher
        self._held, self._phase = text, self._between_calls
        return True

    def _between_calls(self) -> bool:
        assert self._form.calls
        self._emit("text", self._before_stop)
        self._before_stop = ""
        format = self._form.calls.format
        if not (head := format.head.search(format.name_first(self._held) or "")):
            return False
        self._held = head.string[head.end() :]
        self._call, self._object = Part("call", head[1], _call_id()), ObjectEnd()
        self._written, self._phase, self._trim = "", self._arguments, False
        self._parts.append(self._call)
        return True

    def _arguments(self) -> bool:
        """JSON is passed on as it comes, and another notation once it has ended."""
        calls = self._form.calls
        assert calls
        if notation := calls.format.notation:
            if not (found := notation.read(self._held, calls.tools.callable[self._call.text])):
                return False
            piece, ended = found[0], True
            self._take(found[1])
        else:
            end = self._object.find(self._held)
            piece, ended = self._take(end or len(self._held)), end is not None
        self._written += piece
        self._parts.append(Part("arguments", piece))
        if ended:
            function = {"name": self._call.text, "arguments": self._written}
            self.calls.append({"id": self._call.id, "type": "function", "function": function})
            self._phase = self._between_calls
        return True

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _add_text(self, text: str) -> None:
        """Passes text on up to the first stop string, and holds back whatever may be the start of one."""
        if stops := self._form.stops:
            text = self._before_stop + (text.lstrip() if self._trim else text)
            self._trim &= not text
            at = stops.find(text)
            self.stopped = at is not None
            free = stops.settled(text) if at is None else at
            text, self._before_stop = text[:free], "" if self.stopped else text[free:]
        self._emit("text", text)

    def _emit(self, kind: PartKind, text: str) -> None:
        if text := self._form.stops.visible(text.lstrip() if self._trim else text):
            self._trim = False
            self._parts.append(Part(kind, text))


def _call_id() -> str:
    """Mistral's templates take no other shape."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
