"""Stored formats have versions. An older one is migrated, and a newer one refused by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kilnlm_runtime.errors import BundleError, KilnError

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class Versioned(Generic[Stored]):
    name: str
    migrations: tuple[Callable[[Stored], Stored], ...] = ()  # from version 1 to 2, from 2 to 3, and so on
    error: type[KilnError] = BundleError
    remedy: str = "export the model again"

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def upgrade(self, stored: Stored, version: int, where: object) -> Stored:
        if not 1 <= version <= self.version:
            raise self.error(
                f"{where} has {self.name} version {version}, and the latest that this kilnlm reads is "
                f"{self.version}. Upgrade kilnlm, or {self.remedy}."
            )
        for migrate in self.migrations[version - 1 :]:
            stored = migrate(stored)
        return stored
