"""What `embed` and `rerank` have in common: many texts, and a bar that counts them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import console
from kilnlm_runtime.cli.text_input import STDIN, read_text
from kilnlm_runtime.errors import PromptError, UsageError

Lines = Annotated[
    Path | None, typer.Option("--file", help="A file with one on each line. By default, standard input.")
]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut what is too long, and do not refuse it.")]
Context = Annotated[
    int | None, typer.Option(min=2, help="The most tokens in a text. By default, as the model was trained.")
]


def given_texts(arguments: list[str] | None, file: Path | None, name: str) -> list[str]:
    if arguments and file:
        raise UsageError(f"Give the {name} as arguments or with --file, not both.")
    if arguments:
        return arguments
    if not file and sys.stdin.isatty():
        raise UsageError(f"There are no {name}. Give them as arguments or with --file, or pipe them in.")
    lines = read_text(file or STDIN).rstrip().split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():  # to skip it would shift the results against the lines
            raise PromptError(f"Line {number} of the {name} is empty. Put one on each line.")
    return lines


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[], object]]:
    """Yields what advances a bar, which shows on a terminal."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
