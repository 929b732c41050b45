"""Whether a model fits its GPU whole, and if not, what goes where."""

from typing import NamedTuple

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices import device_of, host
from kilnlm_runtime.devices.placement import Placement, place
from kilnlm_runtime.errors import DeviceMemoryError
from kilnlm_runtime.sizes import size_text

_MARGIN_BYTES = 160 << 20  # for the module's code, a call's results, and the cache's last piece
HOST_SHARE = 0.9  # of its memory, as none of this can be paged out
# The cache has room for so many positions, unless a context is given. Fewer cached experts cost little.
_LEAST_POSITIONS, _USUAL_POSITIONS, _POSITIONS_BESIDE_EXPERTS = 1024, 8192, 32768
_CACHE_SHARE = 1 / 4  # but no more of the GPU


class Fit(NamedTuple):
    budget: int  # of the GPU's memory, besides the driver's
    placement: Placement | None = None  # unless all is on the GPU
    positions: int = 0  # that a placement leaves room for

    def __str__(self) -> str:
        return f"{self.placement}; room for {self.positions:,} tokens" if self.placement else "all on the GPU"


def fit(bundle: Bundle, target: str, context: int | None, limit: int | None) -> Fit | None:
    """In the memory that is free now, up to a `limit` that counts the driver's share. None for a CPU."""
    module, longest = bundle.module(target), bundle.manifest.model.default_context
    if not (device := device_of(module)).is_gpu:
        return None
    spare = device.spare_memory()
    budget = spare if limit is None else min(spare, limit - device.driver_bytes)
    weights, budget = bundle.weight_bytes(target), max(budget, 0)
    if not module.split:
        if weights > budget:
            raise _refusal(
                f"{size_text(weights)} for its weights, and the GPU has {size_text(budget)} for it"
            )
        return Fit(budget)
    room = budget - (bundle.archive_bytes(module.tower) if module.tower else 0)
    if weights + _beside_weights(module.plan, context, min(_USUAL_POSITIONS, longest), room)[1] <= room:
        return Fit(budget)
    try:
        return split_fit(module.split.plan, context, longest, room)._replace(budget=budget)
    except DeviceMemoryError:
        if weights + _beside_weights(module.plan, context, _LEAST_POSITIONS, room)[1] > room:
            raise
        return Fit(budget)  # the host has no room, but a shorter text fits the GPU alone


def split_fit(plan: Plan, context: int | None, longest: int, budget: int) -> Fit:
    """Of a split module's plan."""
    split = plan.split
    assert split
    usual = _POSITIONS_BESIDE_EXPERTS if any(group.count > 1 for group in split.groups) else _USUAL_POSITIONS
    positions, rest = _beside_weights(plan, context, min(usual, longest), budget)
    host_bytes = int(HOST_SHARE * host.available_memory())
    if placement := place(split, budget - rest, host_bytes):
        return Fit(budget, placement, positions)
    emptied = Placement(split, (0,) * len(split.groups))
    least = rest + emptied.gpu_bytes
    raise _refusal(
        f"{size_text(emptied.host_bytes + least)} for {positions:,} tokens, of which {size_text(least)} "
        f"must be on the GPU. The GPU has {size_text(budget)} for it, and the host {size_text(host_bytes)}"
    )


def _beside_weights(plan: Plan, context: int | None, usual: int, budget: int) -> tuple[int, int]:
    """The positions that get room, and the bytes of all but the weights."""
    positions = context or usual
    while (
        not context and positions > _LEAST_POSITIONS and plan.state.bytes(positions) > _CACHE_SHARE * budget
    ):
        positions //= 2
    cache = plan.state.bytes(positions, plan.chunk) + plan.state.bytes(1)  # a chat marks a recurrent state
    return positions, cache + plan.scratch_bytes + _MARGIN_BYTES


def _refusal(need: str) -> DeviceMemoryError:
    return DeviceMemoryError(
        f"The model needs {need}. Free some memory, or use a smaller quantisation or a smaller --context."
    )
