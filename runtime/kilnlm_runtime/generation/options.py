"""What a caller can ask of one generation. Python, the commands and the server share these checks."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from kilnlm_runtime.bundle.manifest import Graph
from kilnlm_runtime.errors import UsageError

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
TokenId = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]  # how many of the likeliest tokens to list
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_CONSTRAINTS = ("json_schema", "regex", "grammar")
_ANY_SEED = (-1, 0xFFFFFFFF)  # how llama.cpp's clients ask for a random one


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # None: until an end token, or the context's end
    mode: Graph | None = None  # None: kv, if the bundle has it
    ignore_eos: bool = False
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=64)] = ()
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    penalty_window: Annotated[int, Meta(ge=1)] | None = None  # the penalties see only this many last tokens
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    reuse_prefix: bool = False
    speculate: bool = True
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the answer."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def needs_sampler(self) -> bool:
        """If not, the module's own argmax will do."""
        return bool(self.temperature or self.penalised or self.logit_bias)

    @property
    def needs_logits(self) -> bool:
        scored = self.logprobs is not None or self.prompt_logprobs is not None
        return self.needs_sampler or scored or self.constraint is not None


class ChatOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What only a conversation takes."""

    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    template_variables: dict[str, Any] | None = None

    def variables(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return implied | (self.template_variables or {})


Checked = TypeVar("Checked", bound=msgspec.Struct)


class OptionError(UsageError):
    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option

    @classmethod
    def from_validation(cls, error: msgspec.ValidationError) -> "OptionError":
        problem, _, path = str(error).partition(" - at `")
        if named := re.search(r"\$\.(\w+)", path):
            return cls(f"Invalid `{path.rstrip('`').removeprefix('$.')}`: {problem}.", named[1])
        if named := re.search(r"(unknown|required) field `(.*)`", problem):
            verdict = "is not a supported option. Leave it out" if named[1] == "unknown" else "is required"
            return cls(f"`{named[2]}` {verdict}.", named[2])
        return cls(f"{problem}.")


def checked_options(given: Mapping[str, Any]) -> Options:
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    if isinstance(plain.get("json_schema"), str):
        try:
            plain["json_schema"] = msgspec.json.decode(plain["json_schema"])
        except (ValueError, RecursionError) as error:
            raise OptionError(f"Invalid `json_schema`: {error}.", "json_schema") from None
    options = checked(plain, Options)
    if len(named := [name for name in _CONSTRAINTS if getattr(options, name) is not None]) > 1:
        raise OptionError(f"`{named[0]}` and `{named[1]}` both constrain the answer. Give one.", named[1])
    return msgspec.structs.replace(options, seed=None) if options.seed in _ANY_SEED else options


def checked_chat_options(given: Mapping[str, Any]) -> tuple[Options, ChatOptions]:
    chat = {name: value for name, value in given.items() if name in ChatOptions.__struct_fields__}
    rest = {name: value for name, value in given.items() if name not in chat}
    return checked_options({"reuse_prefix": True, **rest}), checked(chat, ChatOptions)


def checked(given: Mapping[str, Any], kind: type[Checked]) -> Checked:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise OptionError.from_validation(error) from None
