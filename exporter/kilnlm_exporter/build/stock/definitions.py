"""What is traced: `kilnlm_exporter.models.ops`, fitted to the module's arguments. Keywords are compiled in.

The cache is a table with one entry, the keys and values of one position, for each [place][layer].
A place is `slot * context + position`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_exporter.models import ops
from kilnlm_runtime import abi

Maybe = Tensor | None


def extent(rows: Tensor) -> Tensor:
    """How many places the rows may see: those of a run of slots, up to the furthest position."""
    _, slots, positions = rows.unbind()
    return (slots.amax(0, keepdim=True) - slots.amin() + 1) * (positions.amax() + 1)


def locate(rows: Tensor, blank: Tensor, *, context: int) -> list[Tensor]:
    """Each row's own place, the `extent` places (as many as `blank` is long), and where to read those."""
    _, slots, positions = rows.unbind()
    index, length = torch.arange(blank.shape[0], dtype=torch.int32, device=rows.device), positions.amax() + 1
    run = index.div(length, rounding_mode="trunc")
    own, places = slots * context + positions, (slots.amin() + run) * context + index - run * length
    # A place that no row sees may hold a NaN, which a weight of zero would not hide.
    seen = ops.visible(own, positions, places, window=0).int().amax(0) > 0
    return [own, places, places.where(seen, own.amin())]


def embed(rows: Tensor, table: Tensor, *, scale: float) -> Tensor:
    """A token out of range gives NaN, and reads nothing outside the table."""
    tokens = rows[0].clamp(0, table.shape[0] - 1)
    return ops.embed(tokens, table, scale).masked_fill((tokens != rows[0])[:, None], torch.nan)


def rotation(rows: Tensor, frequencies: Tensor, *, magnitude: float) -> Tensor:
    return ops.rotation(rows[2], frequencies, magnitude)


def project(
    x: Tensor, norm: Maybe, residual: Maybe, *weights: Tensor, epsilon: float, gate: str | None
) -> list[Tensor]:
    """`weights` alternates matrices and biases."""
    matrices = [matrix.float() for matrix in weights[::2]]
    return ops.project(x, norm, epsilon, matrices, list(weights[1::2]), gate, residual)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Maybe,
    q_norm: Maybe,
    k_norm: Maybe,
    rows: Tensor,
    own: Tensor,
    places: Tensor,
    sources: Tensor,
    layer: Tensor,
    cache: Tensor,
    *,
    layers: int,
    size: int,
    pairing: str,
    epsilon: float,
    scale: float,
    window: int,
) -> list[Tensor]:
    q, entries = ops.queries_and_entries(q, k, v, size, rotation, pairing, q_norm, k_norm, epsilon)
    cache = cache.index_put((own * layers + layer,), entries.flatten(1).to(cache.dtype))
    held = F.embedding(sources * layers + layer, cache).unflatten(1, entries.shape[1:])
    return [ops.mix(q, held, ops.visible(own, rows[2], places, window), scale), cache]


def add_norm(x: Tensor, norm: Tensor, residual: Tensor, *, epsilon: float) -> Tensor:
    return ops.add_norm(x, norm, epsilon, residual)


def head(x: Tensor, norm: Tensor, matrix: Tensor, bias: Maybe, *, epsilon: float) -> Tensor:
    return ops.head(x, norm, epsilon, matrix.float(), bias)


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
