"""The server's socket, its start and its end."""

import asyncio
import gc
import signal
import socket

import uvicorn

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.server.app import Api
from kilnlm_runtime.server.callers import Access
from kilnlm_runtime.server.service import Service

GRACE_SECONDS = 3  # after SIGTERM, for the requests in progress


def bind(host: str, port: int) -> socket.socket:
    """Claims the address. It refuses connections until somebody listens on it."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access, max_body: int | None) -> None:
        self._service, self._api = service, Api(service, access, max_body)
        super().__init__(uvicorn.Config(self._api.app(), log_level="warning", lifespan="off", ws="none"))
        # uvicorn raises a signal again once it has shut down, which would otherwise kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # a collection that went through all the imports would hold up every stream for 50 ms

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=GRACE_SECONDS)
        await self._service.stop()
        await self._requests_end()
        # Those who neither send nor read are hung up on. uvicorn would cancel their tasks, and log each.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._requests_end()
        await closing
        self._api.monitor.close()
        gc.unfreeze()  # or the model would never be freed, which IREE reports as leaks at exit

    async def _requests_end(self) -> None:
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=1)
