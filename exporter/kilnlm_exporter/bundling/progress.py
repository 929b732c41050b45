"""Show an export's stages on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress


@dataclass
class Stages:
    shown: bool = False

    @contextmanager
    def __call__(self, name: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
        """A bar on a terminal, then one line with the time taken. Yields a function that advances it."""
        console = Console(stderr=True, quiet=not self.shown, markup=False, highlight=False)
        started = time.perf_counter()
        with Progress(
            console=console, transient=True, disable=not (self.shown and console.is_terminal)
        ) as bar:
            task = bar.add_task(name, total=total)
            yield lambda amount: bar.advance(task, amount)
        console.print(f"{name}: {time.perf_counter() - started:.1f} s")
