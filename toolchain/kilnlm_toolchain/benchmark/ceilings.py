"""Timing, and what torch reaches on this machine."""

import time
from collections.abc import Callable

_GPU_COPY_BYTES = 1 << 30
_SGEMM_SIZE = 1536


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def fastest(work: Callable[[], object]) -> float:
    """A limit is the best that was seen."""
    return min(seconds(work) for _ in range(4))


def gpu_bandwidth_meter() -> Callable[[], float] | None:
    """Bytes read and written in a second by a copy. None unless torch can use the GPU."""
    import torch

    if not torch.accelerator.is_available():
        return None
    gpu = torch.accelerator.current_accelerator()
    source, target = (torch.ones(_GPU_COPY_BYTES, dtype=torch.uint8, device=gpu) for _ in range(2))

    def copy() -> None:
        target.copy_(source)
        torch.accelerator.synchronize()

    return lambda: 2 * _GPU_COPY_BYTES / fastest(copy)


def sgemm_meter(threads: int) -> Callable[[], float]:
    """Float32 operations in a second."""
    import torch

    torch.set_num_threads(threads)
    a, b = torch.randn(2, _SGEMM_SIZE, _SGEMM_SIZE)
    return lambda: 2 * _SGEMM_SIZE**3 / fastest(lambda: a @ b)
