"""The form of an answer, worked out once for all the jobs of a call."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from kilnlm_runtime.answers.call_formats import CallFormat
from kilnlm_runtime.answers.markers import StopStrings, control_tokens
from kilnlm_runtime.answers.reasoning import Reasoning
from kilnlm_runtime.answers.tools import Tools
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kilnlm_runtime.answers.grammars import Grammars
    from kilnlm_runtime.answers.matcher import Matcher


@dataclass(frozen=True)
class Calls:
    format: CallFormat
    tools: Tools
    triggers: list[str]
    grammar: "Matcher"  # of the calls alone
    spell: Callable[[str], list[int]]


@dataclass
class Form:
    stops: StopStrings
    shown: dict[int, str] = field(default_factory=dict)  # control tokens that the reader must see
    grammar: "Matcher | None" = None  # of all that follows any reasoning
    verbatim: bool = False  # white space at the start belongs to that grammar
    reasoning: Reasoning | None = None
    opening: "Matcher | None" = None  # of the reasoning, which may come before a grammar
    unfinished: np.ndarray | None = None  # a mask without the end tokens, for reasoning before a grammar
    stops_after_reasoning: bool = False
    calls: Calls | None = None


class Forms:
    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._lock = threading.Lock()
        self._made: Grammars | None = None

    def form(
        self,
        options: Options,
        reasoning: Reasoning | None = None,
        tools: tuple[Tools, CallFormat] | None = None,
    ) -> Form:
        stops = StopStrings(options.stop_strings, self._tokenizer)
        form = Form(stops, dict(stops.stand_ins), reasoning=reasoning)
        if tools or options.constraint:
            self._constrain(form, options, tools)
        if reasoning:
            form.shown |= control_tokens(self._tokenizer, " ".join(reasoning.texts))
            form.stops_after_reasoning = any(reasoning.closing in stop for stop in options.stop_strings)
            if form.grammar and not reasoning.over:
                form.opening = self._grammars().for_text(reasoning.opening)
                form.unfinished = self._grammars().unfinished
        return form

    def _constrain(self, form: Form, options: Options, offer: tuple[Tools, CallFormat] | None) -> None:
        from kilnlm_runtime.answers.grammars import GAP

        grammars, reasoning = self._grammars(), form.reasoning
        form.verbatim = options.constraint in ("regex", "grammar")
        gap = GAP if reasoning and not reasoning.over and not form.verbatim else ""
        if options.constraint:
            lead = grammars.literal(reasoning.header) if reasoning and reasoning.header else gap
            form.grammar = grammars.for_answer(options, lead)
        if not offer:
            return
        tools, format = offer
        calls = grammars.for_calls(tools, format, gap if tools.required or form.grammar else "")
        if tools.required:
            form.grammar = calls
        elif form.grammar:
            form.grammar |= calls
        triggers = format.triggers_for(list(tools.callable))
        form.calls = Calls(format, tools, triggers, calls, grammars.tokens)
        form.shown |= control_tokens(self._tokenizer, format.literals())

    def _grammars(self) -> "Grammars":
        from kilnlm_runtime.answers.grammars import Grammars  # spares free text the import

        with self._lock:
            self._made = self._made or Grammars(self._tokenizer, self._vocab)
            return self._made
