"""The instruction sets that CPU kernels exist for."""

from dataclasses import replace

from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.backends.cpu.guard import guard
from kilnlm_toolchain.backends.target import Target


class CpuTarget(Target):
    @property
    def flags(self) -> tuple[str, ...]:
        system = "none-linux-android29" if self.android else "unknown-linux-gnu"
        return (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.architecture}-{system}",
            "--iree-llvmcpu-target-cpu=generic",
            "--iree-llvmcpu-target-cpu-features=" + ",".join(f"+{feature}" for feature in self.features),
        )

    def guard(self) -> str:
        return guard(self)

    def runs_here(self) -> bool:
        """Whether this machine's CPU has the instructions."""
        return self.architecture == host.architecture() and host.cpu_features().issuperset(self.features)


_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")  # also what Android's x86-64 ABI promises
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEON = ("neon",)
# The most demanding first.
CPU_TIERS = (
    CpuTarget("x86-64-v4-bf16", "x86_64", (*_V4, "avx512vnni", "avx512bf16")),
    CpuTarget("x86-64-v4-vnni", "x86_64", (*_V4, "avx512vnni")),
    CpuTarget("x86-64-v4", "x86_64", _V4),
    CpuTarget("x86-64-v3-vnni", "x86_64", (*_V3, "avxvnni")),
    CpuTarget("x86-64-v3", "x86_64", _V3),
    CpuTarget("x86-64-v2", "x86_64", _V2),
    CpuTarget("arm64-bf16", "aarch64", (*_NEON, "dotprod", "i8mm", "bf16")),
    CpuTarget("arm64-i8mm", "aarch64", (*_NEON, "dotprod", "i8mm")),
    CpuTarget("arm64-dotprod", "aarch64", (*_NEON, "dotprod")),
    CpuTarget("arm64", "aarch64", _NEON),
)
_ANDROID = (
    *(
        replace(tier, name=f"android-{tier.name}", android=True)
        for tier in reversed(CPU_TIERS)
        if tier.architecture == "aarch64"
    ),
    CpuTarget("android-x86-64", "x86_64", _V2, android=True),
)
TARGETS = (*CPU_TIERS, *_ANDROID)


def this_machine() -> Target:
    for tier in CPU_TIERS:
        # BF16 products are 1.8 times as fast as f32 on Zen 4, slower on a Xeon, and not timed on Arm.
        if tier.runs_here() and (not tier.name.endswith("bf16") or host.is_amd()):
            return tier
    raise UsageError(
        f"There are no kernels for this machine's processor ({host.architecture()}). "
        "Name another machine's with --target."
    )
