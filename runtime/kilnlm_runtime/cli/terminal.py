"""What the commands print. Generated text goes to stdout, and all else to stderr."""

import re
import sys

from rich.console import Console

# Markup and emoji codes are off, so that a name from a model file prints as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text, with whatever a terminal would obey spelled out as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def notice(text: object, style: str | None = None) -> None:
    console.print(printable(text), style=style)


def write_generated(text: str) -> None:
    """A file or a pipe gets the model's text exactly. A terminal must not take orders from it."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_reasoning(text: str) -> None:
    if text:
        console.print(printable(text), style="dim", end="")
