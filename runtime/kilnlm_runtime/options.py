"""What a caller can ask of one generation. Python, the commands and the server share these checks."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.manifest import Graph

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # None: until an end token, or the context's end
    mode: Graph | None = None  # None: kv, if the bundle has it
    ignore_eos: bool = False
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=64)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # how many alternatives to list
    reuse_prefix: bool = False

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()

    @property
    def needs_logits(self) -> bool:
        """If not, the module's own argmax will do."""
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(self.temperature or penalised or self.logit_bias or self.logprobs is not None)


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
    try:
        return msgspec.convert(plain, Options)
    except msgspec.ValidationError as error:
        raise OptionError.from_validation(error) from None
