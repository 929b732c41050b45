"""The machines that a module can be compiled for."""

from dataclasses import dataclass, replace
from typing import Literal

from kilnlm_runtime.bundle.manifest import Processor
from kilnlm_runtime.devices import cuda, host
from kilnlm_runtime.errors import UsageError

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

    def runs_here(self) -> bool:
        """Whether this machine's CPU has the instructions."""
        return self.architecture == host.architecture() and host.cpu_features().issuperset(self.features)


_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")  # also what Android's x86-64 ABI promises
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEON = ("neon",)
# Every instruction set that kernels exist for, the most demanding first.
CPU_TIERS = (
    Target("x86-64-v4-bf16", "x86_64", (*_V4, "avx512vnni", "avx512bf16")),
    Target("x86-64-v4-vnni", "x86_64", (*_V4, "avx512vnni")),
    Target("x86-64-v4", "x86_64", _V4),
    Target("x86-64-v3-vnni", "x86_64", (*_V3, "avxvnni")),
    Target("x86-64-v3", "x86_64", _V3),
    Target("x86-64-v2", "x86_64", _V2),
    Target("arm64-bf16", "aarch64", (*_NEON, "dotprod", "i8mm", "bf16")),
    Target("arm64-i8mm", "aarch64", (*_NEON, "dotprod", "i8mm")),
    Target("arm64-dotprod", "aarch64", (*_NEON, "dotprod")),
    Target("arm64", "aarch64", _NEON),
)
_ANDROID = (
    *(
        replace(tier, name=f"android-{tier.name}", android=True)
        for tier in reversed(CPU_TIERS)
        if tier.architecture == "aarch64"
    ),
    Target("android-x86-64", "x86_64", _V2, android=True),
)
_GPUS = tuple(Target(f"cuda-sm_{level}", "cuda", (f"sm_{level}",)) for level in CUDA_LEVELS)
_FIXED = {target.name: target for target in (*CPU_TIERS, *_ANDROID, *_GPUS)}
TARGET_NAMES = ("cpu", "cuda", *_FIXED)


def resolve_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise UsageError(f"There is no target {name!r}. Choose from: {', '.join(TARGET_NAMES)}.")
    return _FIXED.get(name) or replace(_this_cpu() if name == "cpu" else _this_gpu(), name=name)


def _this_cpu() -> Target:
    for tier in CPU_TIERS:
        # BF16 products are 1.8 times as fast as f32 on Zen 4, slower on a Xeon, and not timed on Arm.
        if tier.runs_here() and (not tier.name.endswith("bf16") or host.is_amd()):
            return tier
    raise UsageError(
        f"There are no kernels for this machine's processor ({host.architecture()}). "
        "Name another machine's with --target."
    )


def _this_gpu() -> Target:
    level = cuda.cuda_level() or DEFAULT_CUDA_LEVEL
    for gpu in reversed(_GPUS):
        if gpu.cuda_level <= level:
            return gpu
    raise UsageError(
        f"This machine's GPU is sm_{level}, and the kernels need sm_{CUDA_LEVELS[0]} or later. "
        f"Use --target cpu, or name another machine's GPU, as in --target cuda-sm_{DEFAULT_CUDA_LEVEL}."
    )
