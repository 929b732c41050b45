"""Loads models when they are asked for, and unloads idle ones to keep within one budget of memory."""

import asyncio
import gc
import math
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.devices import device_of, host
from kilnlm_runtime.engine.loading import choose_target, up_to_date
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.catalog import Card, Catalog
from kilnlm_runtime.server.worker import Worker
from kilnlm_runtime.tokenizer.stored import TOKENIZER_FILE

_POOL_ROOM = 100 << 20  # a pool grows by a piece at a time, and only if that leaves a margin
_TOKENIZER_GROWTH = 32  # its bytes in memory for each byte of its file
_POLL_SECONDS = 0.01  # of those who wait for a model to fall idle


class Residence(NamedTuple):
    size: int
    on_gpu: bool
    expires: float | None


class _Place:
    def __init__(self, card: Card) -> None:
        recipe = card.recipe
        bundle = up_to_date(Bundle(recipe.bundle), recipe.target)  # now, so that no request compiles
        if bundle.manifest.model.task == "generate" and "kv" not in bundle.manifest.graphs:
            raise UsageError(f"The bundle of {card.name} has no kv graph. Export it again with --graph kv.")
        self.recipe, target = replace(recipe, bundle=bundle.path), choose_target(bundle, recipe.target)
        module = bundle.module(target)
        self.on_gpu, plan = device_of(module).is_gpu, module.plan
        self.fixed = bundle.weight_bytes(target) + plan.scratch_with(recipe.threads or host.default_threads())
        self.fixed += _TOKENIZER_GROWTH * bundle.manifest.files[TOKENIZER_FILE].size * (not self.on_gpu)
        if recipe.draft:
            draft = Bundle(recipe.draft)
            self.fixed += draft.weight_bytes(choose_target(draft))
        self._growth = _POOL_ROOM + plan.state.bytes(plan.chunk)
        self._tower = bundle.archive_bytes(module.tower) if module.tower else 0
        self.loaded: Model | None = None
        self.loading: asyncio.Task[None] | None = None
        self.expiry: asyncio.Task[None] | None = None
        self.expires: float | None = None
        self.users, self.last_used = 0, 0.0

    @property
    def growth(self) -> int:
        """The room that one more step may need. A tower loads with the first image."""
        tower = self.loaded.batcher.tower if self.loaded and self._tower else None
        return self._growth + (0 if tower and tower.backed_bytes else self._tower)

    @property
    def size(self) -> int:
        loaded = self.loaded
        return self.fixed + loaded.runner.backed_bytes if loaded else 0


class Shelf:
    """A model is busy while it has users, or jobs in the worker. The host and a GPU each get the budget."""

    def __init__(self, catalog: Catalog, slots: int, budget: int | None) -> None:
        """With no `budget`, models take what memory there is."""
        self._places = {card.name: _Place(card) for card in catalog.cards}
        for name, place in self._places.items():
            if budget is not None and (least := place.fixed + place.growth) > budget:
                raise UsageError(
                    f"{name} needs {(least >> 20) + 1}MiB. Give a larger --memory, or use a smaller model."
                )
        self._budget, self._available = budget, host.available_memory()
        self._lock = threading.Lock()  # while it is held, no idle model gets a user
        self._turn = asyncio.Lock()  # models load one at a time, in the order in which they were asked for
        self._short: _Place | None = None  # the one that waits for room
        self._arriving: _Place | None = None  # the one that is being loaded
        self.worker = Worker(slots, self._before_step)
        if len(self._places) == 1:  # what is wrong with it shows at the start
            self._load(*self._places.values())

    def residences(self) -> dict[str, Residence]:
        places = self._places.items()
        return {name: Residence(p.size, p.on_gpu, p.expires) for name, p in places if p.loaded}

    def close(self) -> None:
        self.worker.stop()
        for place in self._places.values():
            self._unload(place)

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[Model]:
        place = self._places[name]
        while self._must_make_way(place):
            await asyncio.sleep(_POLL_SECONDS)  # or a model in demand would never make way
        with self._lock:
            place.users += 1
        try:
            self.keep(name, None)
            while not place.loaded:
                if not place.loading or place.loading.done():
                    place.loading = asyncio.create_task(self._load_in_turn(place))
                await asyncio.shield(place.loading)
            yield place.loaded
        finally:
            place.users -= 1
            place.last_used = time.monotonic()

    def keep(self, name: str, seconds: float | None) -> None:
        """Unloads the model after so long. None is for as long as there is room."""

        async def expire(seconds: float) -> None:
            await asyncio.sleep(seconds)
            while not await asyncio.to_thread(self._unload, place):
                await asyncio.sleep(_POLL_SECONDS)

        place = self._places[name]
        if place.expiry:
            place.expiry.cancel()
        place.expiry = None if seconds is None else asyncio.create_task(expire(seconds))
        place.expires = None if seconds is None else time.time() + seconds

    async def _load_in_turn(self, place: _Place) -> None:
        async with self._turn:
            while place.users and not await asyncio.to_thread(self._make_room, place):
                self._short = place
                await asyncio.sleep(_POLL_SECONDS)
            self._short, self._arriving = None, place
            try:
                if place.users:
                    await asyncio.to_thread(self._load, place)
            finally:
                self._arriving = None

    def _load(self, place: _Place) -> None:
        model = place.recipe.load()
        model.runner.reserve(self.worker.slots)
        if self._budget is not None:
            model.module.allowance = lambda: self._unspent(place)
        place.loaded = model

    def _before_step(self, model: Model) -> None:
        for place in self._places.values():
            if place.loaded is model:
                place.last_used = time.monotonic()
                self._make_room(place)

    def _make_room(self, place: _Place) -> bool:
        """Unloads idle models until this one has room to run. One that is alone may try anyway."""
        others = [other for other in self._neighbours(place) if other is not place]
        needed = place.growth
        if not place.loaded:
            needed += place.fixed + sum(other.growth for other in others if self._is_busy(other))
        for other in sorted(others, key=lambda other: other.last_used):
            if self._room(place) < needed:
                self._unload(other)
        return not any(other.loaded for other in others) or self._room(place) >= needed

    def _must_make_way(self, place: _Place) -> bool:
        """Whether another model waits for room: to load, or to go on with an answer."""
        if place.loaded and self._short and self._short.on_gpu == place.on_gpu:
            return True
        others = (other.loaded for other in self._neighbours(place) if other is not place)
        return any(loaded and self.worker.is_owed_room(loaded) for loaded in others)

    def _is_busy(self, place: _Place) -> bool:
        loaded = place.loaded
        return bool(place.users or (loaded and self.worker.runs(loaded)))

    def _unload(self, place: _Place) -> bool:
        """Unless it is busy."""
        with self._lock:
            if not place.loaded:
                return True
            if self._is_busy(place):
                return False
            place.loaded.close()
            place.loaded = None
        gc.collect()  # a tokenizer and its templates refer to each other
        return True

    def _neighbours(self, place: _Place) -> list[_Place]:
        """The loaded models on the same kind of device."""
        return [other for other in self._places.values() if other.loaded and other.on_gpu == place.on_gpu]

    def _unspent(self, place: _Place) -> float:
        """It takes no lock, as pools ask in the midst of a step."""
        budget = self._budget or (math.inf if place.on_gpu else self._available)
        if (new := self._arriving) and not new.loaded and new.on_gpu == place.on_gpu:
            budget -= new.fixed
        return budget - sum(other.size for other in self._neighbours(place))

    def _room(self, place: _Place) -> float:
        """The device's own count misses mapped weights, and ours misses other programs."""
        with self._lock:
            models = [other.loaded for other in self._neighbours(place) if other.loaded]
            return min([self._unspent(place), *(m.module.free_memory() for m in models[:1])])
