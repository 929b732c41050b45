"""Reads text from a file or stdin, however an editor or a shell saved it."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnlm_runtime.errors import PromptError

STDIN = Path("-")
# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path) -> Iterator[str]:
    """Lines as they arrive, with no byte-order mark, and each line break as `\\n`."""
    name = "standard input" if path == STDIN else str(path)
    try:
        file: Any = sys.stdin.buffer if path == STDIN else path.open("rb")
        with io.TextIOWrapper(file, _encoding(file.peek())) as lines:
            for line in lines:
                if "\0" in line:
                    raise PromptError(f"There are NUL bytes in {name}, so it is not text. Save it as UTF-8.")
                yield line
    except OSError as error:
        raise PromptError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise PromptError(
            f"Cannot read {name} as {error.encoding}, near {near!r}. Save it as UTF-8."
        ) from None


def _encoding(data: bytes) -> str:
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return encoding
    # UTF-16 with no mark: the high byte of each ASCII character is zero, and plain text has no other zeros.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), len(data) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
