"""The runs of a prompt's rows that a tower makes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """An image, or a tile of one: a text for the tower. Its rows hold a placeholder token in the prompt."""

    start: int  # the position of its first row
    rows: int
    digest: bytes  # equal digests give equal rows
    patches: int  # the tower's rows
    # The tower's `tokens`, int32 [2, patches], and its `floats`, float32 [patches, width].
    inputs: Callable[[], tuple[np.ndarray, np.ndarray]]
    sees_ahead: bool = False  # whether each row also sees the span's later ones
    columns: int = 0  # unless 0, the rows are a grid so wide, and RoPE follows the grid
    shift: int = 0  # what RoPE adds to the position of the text before it

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def offsets(self) -> np.ndarray:
        """What RoPE adds to each row's position, as int32 [rows, 3]: for time, height and width."""
        at = np.arange(self.rows, dtype=np.int32)
        places = [0 * at, *np.divmod(at, self.columns)] if self.columns else [at] * 3
        return np.stack(places, 1) - at[:, None] + self.shift

    @property
    def shift_after(self) -> int:
        """For the text after it, on all three axes."""
        extent = max(self.columns, self.rows // self.columns) if self.columns else self.rows
        return self.shift + extent - self.rows
