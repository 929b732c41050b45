"""One kind of machine. Each backend has a subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kilnlm_runtime.devices import device_name


@dataclass(frozen=True)
class Target(ABC):
    name: str
    architecture: str
    features: tuple[str, ...]  # LLVM's names for what a CPU needs, or a GPU's level
    android: bool = False

    @property
    def device(self) -> str:
        return device_name(self.architecture)

    @property
    @abstractmethod
    def flags(self) -> tuple[str, ...]:
        """What iree-compile needs to know about it."""

    def guard(self) -> str:
        """MLIR that stops a module from loading where it would crash."""
        return ""
