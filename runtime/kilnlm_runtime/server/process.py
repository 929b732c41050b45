"""The server's socket, its start and its end."""

import asyncio
import signal
import socket

import uvicorn

from kilnlm_runtime.batcher import Batcher
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.model import Model
from kilnlm_runtime.options import Options
from kilnlm_runtime.prompts import JobMaker
from kilnlm_runtime.server.app import Api
from kilnlm_runtime.server.worker import Worker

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
    """Takes over the model's cache: nothing else may generate with that model."""

    def __init__(self, model: Model, slots: int, queue: int, max_body: int, api_key: str | None) -> None:
        manifest = model.bundle.manifest
        jobs = JobMaker(manifest, model.tokenizer)
        jobs.mode(Options(mode="kv"))  # refuses a bundle that has no cache
        self._worker = Worker(Batcher(model.engine), slots, queue)
        api = Api(manifest.model.name, model.tokenizer, jobs, self._worker, api_key, max_body)
        config = uvicorn.Config(
            api.app(), log_level="warning", lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS + 2
        )
        super().__init__(config)
        # uvicorn raises a signal again once it has shut down, which would otherwise kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=GRACE_SECONDS)
        await asyncio.to_thread(self._worker.stop)
        await closing
