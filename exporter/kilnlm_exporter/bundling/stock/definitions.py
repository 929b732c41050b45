"""What is traced beside the ops: paging, and the choice of tokens. Keywords are compiled in.

The state is seen as a table of granules, so small that every page and entry is a whole number of them.
A page is [position][layer][keys, values]. `paging` is the state's header and page table, as i32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_exporter.models import ops
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import HEADER_BYTES


def _page(paging: Tensor, cache: int, slots: Tensor, pages: Tensor) -> Tensor:
    index = HEADER_BYTES // 4 + (cache * paging[0] + slots) * paging[1] + pages
    return F.embedding(index.clamp(0, paging.shape[0] - 1), paging[:, None])[:, 0]


def extent(
    rows: Tensor,
    paging: Tensor,
    *,
    token_ids: int,
    context: int,
    page: int,
    units: tuple[int, ...],
    recurrent: int,
) -> Tensor:
    """How many places the rows may see: a run of slots, up to the furthest position. 0 if a row is bad.

    `recurrent` is the number of the cache that has only one page, or -1.
    """
    tokens, slots, positions = rows.unbind()
    pages = positions.div(page, rounding_mode="trunc")
    bounded: list[tuple[Tensor, Any]] = [
        (tokens, token_ids),
        (slots, paging[0]),
        (positions, context),
        (pages, paging[1]),
    ]
    for cache, size in enumerate(units):
        start = _page(paging, cache, slots, pages * (cache != recurrent))
        bounded.append((start - paging[2], paging[3] - paging[2] - size + 1))
    faults = torch.cat([(value < 0).int() + (value >= limit).int() for value, limit in bounded])
    places = (slots.amax(0, keepdim=True) - slots.amin() + 1) * (positions.amax() + 1)
    return places * (faults.amax() == 0).int()


def locate(
    rows: Tensor,
    paging: Tensor,
    blank: Tensor,
    *,
    cache: int,
    window: int,
    page: int,
    sizes: tuple[int, int, int],
) -> list[Tensor]:
    """The granule of each row's position, those of the `extent` places, and which of them each row sees.

    `sizes` are the granules in a unit and in a position, and the units in a page.
    """
    _, slots, positions = rows.unbind()
    index, length = torch.arange(blank.shape[0], dtype=torch.int32, device=rows.device), positions.amax() + 1

    def granule(slots: Tensor, positions: Tensor) -> Tensor:
        pages = positions.div(page, rounding_mode="trunc")
        start = _page(paging, cache, slots, pages).maximum(paging[2]).minimum(paging[3] - sizes[2])
        return start * sizes[0] + (positions - pages * page) * sizes[1]

    run, own = index.div(length, rounding_mode="trunc"), granule(slots, positions)
    seen = ops.visible((slots - slots.amin()) * length + positions, positions, index, window).int()
    # A place that no row sees may hold a NaN, which a weight of zero would not hide.
    return [own, granule(slots.amin() + run, index - run * length).where(seen.amax(0) > 0, own.amin()), seen]


def locate_state(rows: Tensor, paging: Tensor, *, cache: int, unit: int) -> Tensor:
    """The granule of each row's recurrent state. `unit` is the granules in one."""
    return _page(paging, cache, rows[1], rows[1] * 0) * unit


def stored(cache: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Each row's values go to its granules. One reshape would tie the trace to a number of rows."""
    granules = values.flatten(1).unflatten(1, (-1, cache.shape[1])).flatten(0, 1)
    return cache.index_put((places.flatten(),), granules.to(cache.dtype))


def hidden(x: Tensor, norm: Tensor, *, epsilon: float) -> Tensor:
    return ops.unit_rms(x, epsilon) * norm


def greedy(logits: Tensor) -> Tensor:
    """Not `argmax`, which promises nothing about ties on a GPU and passes over a NaN."""
    vocab = logits.shape[1]
    index = torch.arange(vocab, dtype=torch.int32, device=logits.device)
    best = index.where(logits == logits.amax(1, keepdim=True), vocab)
    return best.where(logits.abs() < torch.inf, abi.NOT_FINITE).amin(1)


def advance(rows: Tensor, tokens: Tensor, stop: Tensor) -> list[Tensor]:
    """The rows of the next step, and whether decoding ends here."""
    ended = (tokens[:, None] == stop).int().amax(1) + (tokens < 0).int()
    return [torch.stack([tokens, rows[1], rows[2] + 1]), ended.amax(0, keepdim=True)]
