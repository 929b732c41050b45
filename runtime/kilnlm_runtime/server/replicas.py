"""Runs copies of the service on Ray Serve, which places them, routes to them and restarts them.

This process keeps the address, the key and the metrics, so replicas open no HTTP port.
"""

import hashlib
import logging
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.devices import device_of, host
from kilnlm_runtime.engine.loading import choose_target
from kilnlm_runtime.errors import DeviceError
from kilnlm_runtime.server.catalog import Catalog
from kilnlm_runtime.server.ray_cluster import joined, keep_replica_local
from kilnlm_runtime.server.refusals import Refusal, as_refusal, queue_full, shutting_down
from kilnlm_runtime.server.service import Load, LocalService, Output, Query, Service, Settings
from kilnlm_runtime.server.shelf import Residence, Shelf

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_PROMPT_START = 256  # characters or ids of a plain prompt that choose its replica


@contextmanager
def replicated(catalog: Catalog, settings: Settings, count: int, address: str | None) -> Iterator[Service]:
    on_gpu = False
    for card in catalog.cards:
        recipe, bundle = card.recipe, Bundle(card.recipe.bundle)
        if address is None:
            threads = recipe.threads or max(host.default_threads() // count, 1)
            card.recipe = recipe = replace(
                recipe, target=choose_target(bundle, recipe.target), threads=threads
            )
        on_gpu |= bool(recipe.target and device_of(bundle.module(recipe.target)).is_gpu)
    if address is None:
        if len(catalog.cards) > 1 and not on_gpu:
            settings = settings._replace(memory=settings.memory or host.available_memory() // count)
        Shelf(
            catalog, settings.slots, settings.memory
        ).close()  # so that what is wrong shows here, in its own words
    needs = {"num_gpus": int(on_gpu), "num_cpus": (recipe.threads or 1) if address else 0}
    with joined(address):
        import ray
        from ray import serve
        from ray.serve.config import RequestRouterConfig

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        if address is None and on_gpu and ray.cluster_resources().get("GPU", 0) < count:
            raise DeviceError("Each replica needs a GPU of its own. Ask for fewer, or use --target cpu.")
        deployment = serve.deployment(
            _Replica,
            num_replicas=count,
            # A replica with no free slot passes a request on to the next one, or leaves it to wait here.
            max_ongoing_requests=settings.slots,
            request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
            ray_actor_options=needs,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            max_constructor_retry_count=1,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        application = f"kilnlm-{uuid.uuid4().hex[:8]}"  # a cluster may run other servers
        serve.start(proxy_location="Disabled")
        try:
            try:
                handle = serve.run(
                    deployment.bind(catalog, settings, address is None),
                    name=application,
                    route_prefix=None,
                )
            except RuntimeError as error:
                raise DeviceError(
                    f"The replicas did not start: {str(error).strip().splitlines()[-1]} Every machine needs "
                    "the same kilnlm, and the bundles at the same paths."
                ) from None
            yield _Replicas(handle, catalog, settings._replace(slots=count * settings.slots))
        finally:
            serve.delete(application)


class _Replica:
    def __init__(self, catalog: Catalog, settings: Settings, local: bool) -> None:
        if local:
            keep_replica_local()
        # It has a queue, as a cancelled request leaves the worker a step later than it leaves Ray's count.
        self._service = LocalService(catalog, settings._replace(queue=settings.slots))

    async def residences(self) -> dict[str, Residence]:
        return await self._service.residences()

    async def answer(self, query: Query) -> AsyncGenerator[Output | Refusal]:
        try:
            async with aclosing(self._service.answer(query)) as outputs:
                async for output in outputs:
                    yield output
        except Exception as error:  # raised, it would be logged as a fault, with the request's words
            yield as_refusal(error)


class _Replicas:
    def __init__(self, handle: Any, catalog: Catalog, settings: Settings) -> None:
        self._handle, self.catalog, self.settings = handle, catalog, settings
        self._responses: set[Any] = set()
        self._stopping = False

    async def answer(self, query: Query) -> AsyncGenerator[Output]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        if len(self._responses) >= self.settings.slots + self.settings.queue:
            raise queue_full()
        key = conversation_key(query.body)
        handle = self._handle.options(method_name="answer", stream=True, session_id=key)
        self._responses.add(response := handle.remote(query))
        try:
            async for output in response:
                if isinstance(output, Refusal):
                    raise output
                yield output
        except (RayError, RayServeException):
            lost = (
                "The replica that ran this request has stopped, and Ray is starting another. Send it again."
            )
            raise shutting_down() if self._stopping else Refusal(503, "replica_lost", lost) from None
        finally:
            self._responses.remove(response)
            response.cancel()

    async def load(self) -> Load:
        running = min(len(self._responses), self.settings.slots)
        return Load(running, len(self._responses) - running)

    async def residences(self) -> dict[str, Residence]:
        """Those of one replica."""
        return await self._handle.options(method_name="residences", session_id=uuid.uuid4().hex).remote()

    async def stop(self) -> None:
        self._stopping = True
        for response in self._responses:
            response.cancel()


def conversation_key(body: bytes) -> str:
    """The same for every turn of a conversation: a hash of its messages up to the user's first."""
    with suppress(ValueError, RecursionError, AttributeError, TypeError, StopIteration):
        fields = msgspec.json.decode(body)
        start = fields.get("messages") or fields.get("input") or fields.get("prompt")
        if isinstance(start, list) and isinstance(start[0], dict):
            start = start[: 1 + next(at for at, message in enumerate(start) if message.get("role") == "user")]
            start = [_text(message.get("content") or "") for message in start]
        else:
            start = start[:_PROMPT_START]
        return hashlib.sha256(msgspec.json.encode(start, order="sorted")).hexdigest()
    return uuid.uuid4().hex  # any replica will do, if only to say what is wrong


def _text(content: Any) -> str:
    """Between turns, clients move marks such as `cache_control` from one part to another."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
