"""What a body says of its model, which must be known before that is loaded."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from kilnlm_runtime.generation.options import OptionError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_SPAN = r"([0-9]+(?:\.[0-9]+)?)(ns|us|µs|ms|s|m|h|\Z)"
_FOR_EVER = 1e9  # seconds


class Envelope(Struct):
    model: Any = None
    keep_alive: Any = None
    prompt: Raw = Raw()
    messages: Raw = Raw()
    images: Raw = Raw()

    @classmethod
    def of(cls, body: bytes) -> "Envelope":
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):  # its route says what is wrong
            return msgspec.json.decode(body, type=cls)
        return cls()

    @property
    def is_empty(self) -> bool:
        return all(
            bytes(text) in (b"", b'""', b"[]", b"null") for text in (self.prompt, self.messages, self.images)
        )

    def seconds_to_stay(self) -> float | None:
        """None is for as long as there is room."""
        if self.keep_alive is None:
            return None
        text = str(self.keep_alive)[:100]
        if isinstance(self.keep_alive, int | float):
            seconds = self.keep_alive
        elif re.fullmatch(f"-?(?:{_SPAN})+", text):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, text))
            seconds *= -1 if text.startswith("-") else 1
        else:
            raise OptionError('`keep_alive` takes seconds, or a time such as "10m".', "keep_alive")
        return seconds if 0 <= seconds < _FOR_EVER else None
