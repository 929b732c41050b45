"""Splits an answer into reasoning, text and tool calls as its tokens come, and says which may come next."""

import math
import secrets
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm_runtime.answers.form import Form
from kilnlm_runtime.answers.markers import Markers
from kilnlm_runtime.answers.notations import ObjectEnd
from kilnlm_runtime.answers.reasoning import MESSAGE, RECIPIENT
from kilnlm_runtime.generation.results import Part, PartKind
from kilnlm_runtime.tokenizer.tokenizer import Decoder

if TYPE_CHECKING:
    from kilnlm_runtime.answers.matcher import Matcher


class Reader:
    """Each phase is a method that takes what it can of `_held`, and returns whether another should go on."""

    def __init__(self, form: Form, decoder: Decoder, parts: list[Part]) -> None:
        """Whatever becomes final is appended to `parts`."""
        self._form, self._decoder, self._parts = form, decoder, parts
        self.calls: list[dict[str, Any]] = []  # those that are whole, in OpenAI's shape
        self.stopped = False  # by a stop string
        self.stop_string: str | None = None
        self._held = self._before_stop = ""
        self._trim = False  # drop white space until other text comes
        self._since_control = math.inf  # characters, from the start of the last control token
        self._matcher: Matcher | None = None
        # Of a call that the reasoning may end in, with which `_held` starts.
        self._draft: Matcher | None = None
        self._seen = 0  # how much of `_held` the draft, or the arguments' notation, has been shown
        self._given: set[PartKind] = set()
        self._gap = ""  # before the next reasoning
        self._phase: Callable[[], bool]
        reasoning, calls = form.reasoning, form.calls
        self._has_headers = bool(reasoning and reasoning.header)
        self._breaks = reasoning.breaks if reasoning and (self._has_headers or not form.grammar) else ()
        self._triggers = Markers(calls.triggers if calls else ())
        self._anywhere = calls.triggers if calls and not (self._has_headers or calls.format.unmarked) else []
        if reasoning and reasoning.begun:
            self._begin_reasoning()
        else:
            self._begin_answer()
            if reasoning and not reasoning.over:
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

    @property
    def _ends_in_a_call(self) -> bool:
        return bool(self._draft and self._draft.may_end)

    def mask(self) -> np.ndarray | None:
        if self.is_reasoning:
            return None if self._ends_in_a_call else self._form.unfinished
        return self._matcher.mask() if self._matcher else None

    def masks_after(self, draft: list[int]) -> list[np.ndarray]:
        return self._matcher.masks_after(draft) if self._matcher and self._phase != self._opening else []

    def forced(self) -> list[int]:
        return self._matcher.forced() if self._matcher else []

    def add(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume(token)
        piece = self._form.shown.get(token) or self._decoder.add(token)
        self._since_control = len(piece) + (0 if token in self._form.shown else self._since_control)
        self._held += piece
        self._read()

    def finish(self, by_choice: bool = True) -> None:
        """`by_choice` is whether the model ended its turn, and was not cut short."""
        if by_choice and self._ends_in_a_call:
            self._phase = self._between_calls
            self._read()
        rest = self._held + self._decoder.finish()
        if self.is_reasoning:
            self._emit("reasoning", rest.rstrip())
        elif self._phase not in (self._header, self._between_calls, self._arguments) and not self.stopped:
            self._add_text(
                "" if self._phase == self._opening and rest.lstrip().startswith(self._breaks) else rest
            )
        self._emit("text", self._before_stop)

    def _read(self) -> None:
        while self._held and not self.stopped and self._phase():
            pass

    def _find(self, marks: Markers) -> tuple[int, str] | None:
        """A mark in `_held`. One that names a control token is mere text if the model spelled that out."""
        start = 0
        while (found := marks.find(self._held[start:])) is not None:
            at = start + found
            mark = marks.first(self._held[at:])
            if self._since_control <= len(self._held) - at or not any(
                name in mark for name in self._form.shown.values()
            ):
                return at, mark
            start = at + 1
        return None

    def _opening(self) -> bool:
        assert self._form.reasoning
        opening, text = self._form.reasoning.opening, self._held.lstrip()
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            self._begin_reasoning()
        elif opening.startswith(text):
            return False
        elif self._has_headers and not self._matcher and RECIPIENT.startswith(text[: len(RECIPIENT)]):
            if len(text) < len(RECIPIENT):
                return False
            self._phase = self._header
        else:
            self._phase = self._answer
        return True

    def _begin_reasoning(self) -> None:
        assert self._form.reasoning
        # With no grammar to start, any break ends a message that has a header.
        closings = (
            self._breaks if self._has_headers and not self._form.grammar else (self._form.reasoning.closing,)
        )
        self._marks = Markers([*closings, *self._anywhere])
        self._closing = Markers(closings)
        self._phase, self._matcher, self._trim = self._reasoning, None, True
        self._gap = "\n" * ("reasoning" in self._given)

    def _reasoning(self) -> bool:
        if not (found := self._find(self._closing)):
            if not self._holds_a_call():
                self._emit(
                    "reasoning", self._take(len(self._held[: self._marks.settled(self._held)].rstrip()))
                )
            return False
        self._emit("reasoning", self._take(found[0]).rstrip())
        self.stopped, self._draft = self._form.stops_after_reasoning, None
        self._begin_answer()
        if self._matcher:
            self._held = ""  # with the rest of the closing mark's last token, which no mask had checked
        elif not self._has_headers:
            self._take(len(found[1]))
        self._trim = not self._form.verbatim and "text" not in self._given
        return True

    def _holds_a_call(self) -> bool:
        """A call counts if the turn ends with it, so the reasoning waits for as long as it fits one."""
        calls = self._form.calls
        while calls and self._anywhere:
            if not self._draft:
                if (at := self._triggers.find(self._held)) is None:
                    break
                self._emit("reasoning", self._take(len(self._held[:at].rstrip())))
                self._draft, self._seen = calls.grammar.copy(), len(self._held) - len(self._held.lstrip())
            new = self._held[self._seen :].rstrip()
            if self._draft.catch_up(calls.spell(self._form.stops.visible(new))):
                self._seen += len(new)
                return True
            self._draft = None
            self._emit("reasoning", self._take(len(self._held) - len(self._held.lstrip()) + 1))
        return False

    def _begin_answer(self) -> None:
        form, calls = self._form, self._form.calls
        self._matcher = form.grammar.copy() if form.grammar else None
        self._trim = bool(form.grammar and not form.verbatim)
        self._marks = Markers([*self._breaks, *(() if form.grammar else self._anywhere)])
        if calls and calls.tools.required:
            self._phase = self._between_calls
        else:
            self._phase = self._call_or_text if calls and (form.grammar or not self._anywhere) else self._text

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
        elif not (found := self._find(self._marks)):
            self._add_text(self._take(len(text[: self._marks.settled(text)].rstrip())))
        elif found[1] in self._breaks:
            self._add_text(self._take(found[0]))
            self._phase = self._header
            return True
        else:
            at = found[0]
            self._add_text(text[:at].rstrip() if self._begin_calls(text[at:]) else self._take(at + 1))
            return True
        return False

    def _header(self) -> bool:
        """What starts with a break, and says whether reasoning, text or a call comes next."""
        assert self._form.reasoning
        opening, text = self._form.reasoning.opening, self._held
        if self._has_headers:
            header, ended, _ = text.partition(MESSAGE)
            if (at := self._triggers.find(header)) is not None and self._begin_calls(text[at:]):
                return True
            if not ended:
                return False
            channel = self._take(len(header + ended)).rpartition("<|channel|>")[2]
            # What goes to a tool that nobody offered is not meant for the user either.
            thinks = channel.startswith("analysis") or RECIPIENT in header.replace(
                f"{RECIPIENT}assistant", ""
            )
        elif thinks := text.startswith(opening):
            self._take(len(opening))
        elif opening.startswith(text):
            return False
        else:
            self._take(len(Markers(self._breaks).first(text)))
        if thinks:
            self._begin_reasoning()
        else:
            self._phase = self._text
        return True

    def _begin_calls(self, text: str) -> bool:
        """The trigger's last token may run on in a way that no call does. Then it was only text."""
        calls = self._form.calls
        assert calls
        if not self._form.grammar:  # which covers calls too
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
        self._written, self._seen, self._phase, self._trim = "", 0, self._arguments, False
        self._parts.append(self._call)
        return True

    def _arguments(self) -> bool:
        """JSON is passed on as it comes, and another notation once it has ended."""
        calls = self._form.calls
        assert calls
        if notation := calls.format.notation:
            new, self._seen = self._held[self._seen :], len(self._held)
            schema = calls.tools.callable[self._call.text]
            if notation.closing[-1] not in new or not (found := notation.read(self._held, schema)):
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
            self.stop_string = None if at is None else stops.given[stops.first(text[at:])]
            free = stops.settled(text) if at is None else at
            text, self._before_stop = text[:free], "" if self.stopped else text[free:]
        self._emit("text", text)

    def _emit(self, kind: PartKind, text: str) -> None:
        if text := self._form.stops.visible(text.lstrip() if self._trim else text):
            self._trim = False
            self._parts.append(Part(kind, self._gap * (kind == "reasoning") + text))
            self._gap = ""
            self._given.add(kind)


def _call_id() -> str:
    """Mistral's templates take no other shape."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
