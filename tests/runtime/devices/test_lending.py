"""A GPU's buffers for arguments, on the CPU's device."""

import gc

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.devices.cpu.device import Cpu
from kilnlm_runtime.devices.lending import Lender
from kilnlm_runtime.devices.lifetime import Held


def test_a_buffer_is_used_again_even_after_its_view_was_caught_in_a_cycle():
    owner, made = Cpu(1).owner, []
    lender = Lender(owner)

    def allocate():
        made.append(True)
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
        return Held(owner.hal.allocator.allocate_buffer(memory, usage, 64), owner)

    def lend(word):
        return lender.view_of(np.array([word], np.int32), rt.HalElementType.INT_32, allocate)

    cycle = [lend(1)]
    cycle.append(cycle)  # as when Ctrl-C ends a call
    del cycle
    gc.collect()
    views = lend(2), lend(3)
    assert [np.frombuffer(view.object.map(), np.int32)[0] for view in views] == [2, 3]
    assert len(made) == 2
