"""Frees IREE's objects in an order that it survives, and puts its errors into words."""

import errno
import os
from typing import Any

from kilnlm_runtime.errors import DeviceMemoryError

IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError, MemoryError)
# How IREE, the system and Python say it. A thread needs memory for its stack.
_NO_MEMORY = ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", os.strerror(errno.ENOMEM), "can't start new thread")


class Owner:
    """Frees an IREE device after its last user, and what is `kept` after that.

    IREE crashes if a buffer outlives its device. A worker thread may hold the module and the archive for a
    moment after a call, and must not be the last to: freeing them needs the GIL, which the device's shutdown
    holds while it waits for the workers. Python's collector keeps no order, so users are counted.
    """

    def __init__(self, hal: Any) -> None:
        self.hal = hal
        self.kept: list[object] = []
        self.users: set[int] = set()

    def leave(self, user: object) -> None:
        self.users.discard(id(user))
        if not self.users:
            self.hal = None
            self.kept.clear()


class Held:
    """An IREE object that needs its device: a buffer, or a context."""

    def __init__(self, object: Any, owner: Owner) -> None:
        self.object, self._owner = object, owner
        owner.users.add(id(self))

    def __del__(self) -> None:
        self.object = None
        self._owner.leave(self)


def reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400].rstrip("; ")


def out_of_memory(error: Exception) -> DeviceMemoryError | None:
    if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _NO_MEMORY):
        return None
    return DeviceMemoryError(
        f"The device has too little memory: {reason(error)}. "
        "Free some, or use a smaller --context or a smaller quantisation."
    )
