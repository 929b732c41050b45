"""The recurrent ops for any number of rows at once, as a trace cannot hold `ops`' loops over rows.

`own` is the granule at which each row's slot has its page, and `layer` the op's offset in that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_exporter.bundling.stock.definitions import stored
from kilnlm_exporter.models import ops
from kilnlm_toolchain.ir.step import Convolve, DeltaRule


class _Rows:
    """How the rows of a call follow one another, and the states of their slots."""

    def __init__(
        self, rows: Tensor, own: Tensor, layer: Tensor, cache: Tensor, shape: tuple[int, ...]
    ) -> None:
        _, slots, self.positions = rows.unbind()
        self.index = torch.arange(slots.shape[0], dtype=torch.int32, device=slots.device)
        self.same = slots[:, None] == slots
        self.earlier = self.same.logical_and(self.index[:, None] >= self.index)  # a row itself too
        self.count = self.earlier.int().sum(1, dtype=torch.int32)
        self.last = (self.same.int() * self.index).amax(1)
        granules = torch.Size(shape).numel() // cache.shape[1]
        self._places = own[:, None] + layer + torch.arange(granules, dtype=torch.int32, device=own.device)
        held = F.embedding(self._places, cache).flatten(1)
        self.before = held.where((self.positions >= self.count)[:, None], 0).unflatten(1, shape)

    def stored(self, cache: Tensor, states: Tensor) -> Tensor:
        """Every row of a slot must give the same state."""
        return stored(cache, self._places, states)


def convolve(op: Convolve, call: ops.Call, own: Tensor, layer: Tensor, cache: Tensor) -> list[Tensor]:
    x, weights, taps = call[op.x], call[op.weights], op.taps
    runs = _Rows(call.rows, own, layer, cache, op.state_shape)

    def input_at(back: int) -> Tensor:
        found = runs.same.logical_and(runs.positions[:, None] - back == runs.positions).int()
        values = F.embedding((found * runs.index).amax(1), x)
        for age in range(back):  # this many rows of the slot come before, so the input is in the state
            values = runs.before[:, taps - 1 - back + age].where((runs.count == age + 1)[:, None], values)
        return values

    window = torch.stack([input_at(back) for back in reversed(range(taps))], 1)
    kept = F.embedding(runs.last, window[:, 1:].flatten(1))
    return [ops.opened(op.gate, (window * weights.unflatten(0, (taps, -1))).sum(1)), runs.stored(cache, kept)]


def delta_rule(op: DeltaRule, call: ops.Call, most_rows: int, *kept: Tensor) -> list[Tensor]:
    """A row's change to the state is linear in the earlier ones', so one triangular solve gives all."""
    own, layer, cache = kept
    q, k, v, logs, strengths = ops.delta_inputs(op, call)
    runs = _Rows(call.rows, own, layer, cache, op.state_shape)
    logs = runs.earlier.float() @ logs  # from the start of the call

    def fading(ends: Tensor, seen: Tensor) -> Tensor:
        """[head, row, other row]: what is left of the other's change, at the row's entry of `ends`."""
        return (ends.T[:, :, None] - logs.T[:, None]).clamp(max=0).exp().where(seen, 0)

    def from_before(keys: Tensor) -> Tensor:
        return (runs.before * keys[..., None]).sum(2) * logs.exp()[..., None]

    left = fading(logs, runs.earlier)
    overlaps = torch.einsum("rhd,chd->hrc", k * strengths[..., None], k) * left
    targets = (v - from_before(k)) * strengths[..., None]
    changes = torch.einsum("hrc,chd->rhd", _inverse(overlaps, runs.index, most_rows), targets)
    read = from_before(q) + torch.einsum("hrc,chd->rhd", torch.einsum("rhd,chd->hrc", q, k) * left, changes)
    ends = F.embedding(runs.last, logs)
    added = torch.einsum(
        "hrc,chx->rhx", fading(ends, runs.same), (k[..., None] * changes[:, :, None]).flatten(2)
    )
    states = runs.before.flatten(2) * ends.exp()[..., None] + added
    return [ops.delta_output(op, call, read), runs.stored(cache, states)]


def _inverse(matrices: Tensor, index: Tensor, most_rows: int) -> Tensor:
    """Of one plus the part below the diagonal, by doubling the size of the blocks that are inverted."""
    inverse = (index[:, None] == index).float().expand_as(matrices)
    for level in range((most_rows - 1).bit_length()):
        block = index.div(1 << level, rounding_mode="trunc")
        pair = block.div(2, rounding_mode="trunc")
        corner = matrices.where((pair[:, None] == pair).logical_and(block[:, None] > block), 0)
        inverse = inverse - inverse @ corner @ inverse
    return inverse
