"""Gives running jobs the rows of their images, just before their calls need them."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.scheduler import Running
from kilnlm_runtime.engine.tower import Tower
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.images.spans import Span

_KEPT_BYTES = 64 << 20  # of rows, for an image that comes again after another text


class ImageFeed:
    """Rows are shared as pages are: within a scope, among jobs that reuse prefixes."""

    def __init__(self, engine: Engine, tower: Tower | None) -> None:
        self._engine, self.tower = engine, tower
        self._kept: OrderedDict[Hashable, np.ndarray] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0
        if tower:
            tower.free_memory = engine.module.free_memory

    @property
    def backed_bytes(self) -> int:
        """On the decoder's device."""
        return self.tower.backed_bytes + self._kept_bytes if self.tower else 0

    def check(self, spans: Sequence[Span]) -> None:
        if spans and not self.tower:
            raise UsageError("This bundle takes no images. Export the model again, with --mmproj.")
        for span in spans:
            if span.sees_ahead and not abi.DRAFT_ROWS < span.rows <= self._engine.chunk:
                raise UsageError(
                    f"This model takes an image of {abi.DRAFT_ROWS + 1} to {self._engine.chunk} tokens, "
                    f"not {span.rows}. Resize it."
                )

    def lacking(self, running: Running) -> Span | None:
        """The first that its next call may reach, and that has yet to be encoded."""
        start, rows = len(running.cached), running.image_rows
        coming = [span for span in running.job.images if span.end > start]
        for digest in rows.keys() - {span.digest for span in coming}:
            del rows[digest]
        for span in coming:
            if span.digest not in rows and span.start < start + self._engine.chunk:
                if (name := _name(running, span)) not in self._kept:
                    return span
                self._kept.move_to_end(name)
                rows[span.digest] = self._kept[name]
        return None

    def next_of(self, waiting: Sequence[Running]) -> Running:
        """The one whose image is under way, or else the shortest."""

        def rank(running: Running) -> tuple[bool, int]:
            span = self.lacking(running)
            return not (span and self.tower and _name(running, span) == self.tower.under_way), running.missing

        return min(waiting, key=rank)

    def advance(self, running: Running, seconds: float) -> None:
        assert self.tower
        end = time.perf_counter() + seconds
        while seconds > 0 and (span := self.lacking(running)):
            if (rows := self.tower.advance(span, name := _name(running, span), seconds)) is not None:
                running.image_rows[span.digest] = rows
                if running.job.options.reuse_prefix:
                    self._keep(name, rows)
            seconds = end - time.perf_counter()

    def rest(self, forget: bool = False) -> None:
        if self.tower:
            self.tower.rest()
        if forget:
            self._kept, self._kept_bytes = OrderedDict(), 0

    def _keep(self, name: Hashable, rows: np.ndarray) -> None:
        self._kept[name] = rows
        self._kept_bytes += rows.nbytes
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes


def _name(running: Running, span: Span) -> Hashable:
    job = running.job
    return job.scope, job.options.reuse_prefix, span.digest
