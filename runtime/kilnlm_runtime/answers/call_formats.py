"""How each family of models writes a tool call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

# Text stands for itself, and a pattern for whatever it matches.
Pieces = tuple[str | re.Pattern[str], ...]


@dataclass(frozen=True)
class CallFormat:
    """Calls read: opening, call, then separator and call any number of times, then closing.

    A call reads: before_name, the name, before_arguments, a JSON object, after_arguments.
    """

    sign: str  # in the template's own rendering of a call to `probe`, less all white space
    triggers: tuple[str, ...]  # the text with which the first call starts
    before_name: Pieces
    before_arguments: Pieces
    after_arguments: Pieces = ()
    opening: Pieces = ()
    separator: Pieces | None = None  # None: one call in a turn
    closing: Pieces = ()
    name: re.Pattern[str] = re.compile(r'"name": "([^"]+)"')  # finds the name, in text that fits the format
    unmarked: bool = False  # a call is bare JSON: known by a tool's name, at the start of the answer
    short_ids: bool = False  # the template takes only ids of nine letters and digits

    def triggers_for(self, names: Sequence[str]) -> list[str]:
        if self.unmarked:
            return [f'{trigger}{name}"' for trigger in self.triggers for name in names]
        return list(self.triggers)

    def literals(self) -> str:
        parts = (self.opening, self.before_name, self.before_arguments, self.after_arguments, self.closing)
        return " ".join(piece for part in parts for piece in part if isinstance(piece, str))


_ID = re.compile("[A-Za-z0-9]{9}")

HERMES = CallFormat(  # Qwen, Granite 4 and many fine-tunes; also the generic form
    sign='<tool_call>{"name":"probe","arguments":',
    triggers=("<tool_call>",),
    before_name=("<tool_call>", re.compile(r"\n?"), '{"name": "'),
    before_arguments=('", "arguments": ',),
    after_arguments=("}\n</tool_call>",),
    separator=("\n",),
)
LLAMA_3 = CallFormat(
    sign='{"name":"probe","parameters":',
    triggers=('{"name": "', '{"type": "function", "name": "'),
    before_name=(re.compile(r'\{("type": "function", )?"name": "'),),
    before_arguments=('", "parameters": ',),
    after_arguments=("}",),
    unmarked=True,
)
MISTRAL_LIST = CallFormat(  # Mistral 7B v0.3 and NeMo
    sign='[TOOL_CALLS][{"name":"probe","arguments":',
    triggers=("[TOOL_CALLS]",),
    opening=("[TOOL_CALLS]", re.compile(r" ?\[")),
    before_name=('{"name": "',),
    before_arguments=('", "arguments": ',),
    after_arguments=(re.compile(rf'(, "id": "{_ID.pattern}")?\}}'),),
    separator=(", ",),
    closing=("]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(  # Devstral and Ministral 3
    sign="[TOOL_CALLS]probe[ARGS]",
    triggers=("[TOOL_CALLS]",),
    before_name=("[TOOL_CALLS]",),
    before_arguments=("[ARGS]",),
    separator=(),
    name=re.compile(r"\[TOOL_CALLS\]([^\[]+)\["),
    short_ids=True,
)
MISTRAL_IDS = replace(  # Mistral Small 3.2
    MISTRAL_ARGS, sign="[TOOL_CALLS]probe[CALL_ID]", before_arguments=("[CALL_ID]", _ID, "[ARGS]")
)

FORMATS = (HERMES, LLAMA_3, MISTRAL_LIST, MISTRAL_ARGS, MISTRAL_IDS)
