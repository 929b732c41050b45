"""Where each activation of a step lies in a backend's scratch memory."""

from collections import defaultdict
from collections.abc import Callable

from kilnlm_toolchain.ir.step import Activation, Step, inputs, outputs, residual_of


def place_activations(step: Step, size_of: Callable[[Activation], int]) -> tuple[dict[Activation, int], int]:
    """An offset for each activation, and the bytes for all. A dead value's place goes to one of its size."""
    last_use = {
        value: index for index, op in enumerate(step.all_ops) for value in [*outputs(op), *inputs(op)]
    }
    places: dict[Activation, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for index, op in enumerate(step.all_ops):
        residual = residual_of(op)
        for value in outputs(op):
            if residual and value == outputs(op)[0]:
                places[value] = places[residual]
            elif free[size_of(value)]:
                places[value] = free[size_of(value)].pop()
            else:
                places[value], end = end, end + size_of(value)
        for value in dict.fromkeys([*inputs(op), *outputs(op)]):
            if last_use[value] == index and value != residual:
                free[size_of(value)].append(places[value])
    return places, end
