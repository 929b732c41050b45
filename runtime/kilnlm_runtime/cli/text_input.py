"""Reads text from a file or stdin: UTF-8, unless a byte-order mark says otherwise."""

import io
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kilnlm_runtime.errors import PromptError

STDIN = Path("-")
_MOST_CHARACTERS = 1 << 24  # of a schema, a grammar or a template
# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = {(BOM_UTF32_LE, BOM_UTF32_BE): "utf-32", (BOM_UTF16_LE, BOM_UTF16_BE): "utf-16"}


def read_text(path: Path, limit: int = -1) -> str:
    """Up to `limit` characters, with no byte-order mark, and each line break as `\\n`."""
    with _opened(path) as file:
        return _checked(file.read(limit), path)


def read_document(path: Path, most: int = _MOST_CHARACTERS) -> str:
    if len(text := read_text(path, most + 1)) > most:
        raise PromptError(f"There are over {most} characters in {_name(path)}. Is it the right file?")
    return text


def read_lines(path: Path, limit: int) -> Iterator[str]:
    """Lines as they arrive. One of more than `limit` characters comes in pieces."""
    with _opened(path) as file:
        while line := file.readline(limit):
            yield _checked(line, path)


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        file: Any = sys.stdin.buffer if path == STDIN else path.open("rb")
        encoding = next(
            (name for marks, name in _MARKS.items() if file.peek().startswith(marks)), "utf-8-sig"
        )
        with io.TextIOWrapper(file, encoding) as text:
            yield text
    except OSError as error:
        raise PromptError(f"Cannot read {_name(path)}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise PromptError(
            f"Cannot read {_name(path)} as {error.encoding}, near {near!r}. Save it as UTF-8."
        ) from None


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise PromptError(
            f"There are NUL bytes in {_name(path)}: it is not text, or it is UTF-16 with no byte-order mark. "
            "Save it as UTF-8."
        )
    return text


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)
