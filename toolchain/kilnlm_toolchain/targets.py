"""The machines that a module can be compiled for."""

import re
from dataclasses import dataclass
from typing import Literal

from kilnlm_runtime import cuda, host
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.manifest import Processor

CUDA_LEVELS = (70, 75, 80, 86, 87, 89, 90, 100, 103, 120)
DEFAULT_CUDA_LEVEL = 80


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Processor
    features: tuple[str, ...]  # LLVM's names for what the CPU needs, or a GPU's "sm_NN"
    android: bool = False

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.architecture == "cuda" else "cpu"

    @property
    def cuda_level(self) -> int:
        return int(self.features[0].removeprefix("sm_"))

    @property
    def flags(self) -> tuple[str, ...]:
        """What iree-compile needs to know about the target."""
        if self.device == "cuda":
            # IREE knows few levels. The driver compiles PTX for an older one, and ours passes through.
            known = max(level for level in (70, 75, 80, 86, 89, 120) if level <= self.cuda_level)
            return ("--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{known}")
        system = "none-linux-android29" if self.android else "unknown-linux-gnu"
        return (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.architecture}-{system}",
            "--iree-llvmcpu-target-cpu=generic",
            "--iree-llvmcpu-target-cpu-features=" + ",".join(f"+{feature}" for feature in self.features),
        )


_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")  # also what Android's x86-64 ABI promises
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEON = ("neon",)
# The instruction sets that kernels exist for, best first.
_TIERS: dict[Processor, tuple[tuple[str, ...], ...]] = {
    "x86_64": ((*_V4, "avx512vnni"), _V4, (*_V3, "avxvnni"), _V3, _V2),
    "aarch64": ((*_NEON, "dotprod", "i8mm"), (*_NEON, "dotprod"), _NEON),
}
_FIXED = {
    target.name: target
    for target in (
        Target("x86-64-v3", "x86_64", _V3),
        Target("x86-64-v4", "x86_64", _V4),
        Target("arm64", "aarch64", _NEON),
        Target("android-arm64", "aarch64", _NEON, android=True),
        Target("android-arm64-dotprod", "aarch64", (*_NEON, "dotprod"), android=True),
        Target("android-arm64-i8mm", "aarch64", (*_NEON, "dotprod", "i8mm"), android=True),
        Target("android-x86-64", "x86_64", _V2, android=True),
    )
}


def resolve_target(name: str) -> Target:
    if name in _FIXED:
        return _FIXED[name]
    if name == "cpu":
        return _this_cpu()
    if name == "cuda":
        level = cuda.cuda_level() or DEFAULT_CUDA_LEVEL
        usable = max((known for known in CUDA_LEVELS if known <= level), default=CUDA_LEVELS[0])
        return Target(name, "cuda", (f"sm_{usable}",))
    if (match := re.fullmatch(r"cuda-(sm_(\d+))", name)) and int(match[2]) in CUDA_LEVELS:
        return Target(name, "cuda", (match[1],))
    names = ["cpu", *_FIXED, "cuda", *(f"cuda-sm_{level}" for level in CUDA_LEVELS)]
    raise UsageError(f"There is no target {name!r}. Choose from: {', '.join(names)}.")


def _this_cpu() -> Target:
    for architecture, tiers in _TIERS.items():
        for features in tiers:
            if architecture == host.architecture() and host.cpu_features().issuperset(features):
                return Target("cpu", architecture, features)
    raise UsageError(
        f"There are no kernels for this machine's processor ({host.architecture()}). "
        "Name another machine's with --target."
    )
