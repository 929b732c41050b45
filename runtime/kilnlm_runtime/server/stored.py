"""Recent answers, which later requests may name in place of sending them again.

They are kept in front of the replicas, so a service only ever sees a whole conversation.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec import Raw, Struct

from kilnlm_runtime.generation.options import checked
from kilnlm_runtime.server.protocol.fields import decoded
from kilnlm_runtime.server.refusals import Refusal, too_large
from kilnlm_runtime.server.service import Kept, Output, Query, Service

STORED_BYTES = 64 << 20
_ENTRY_BYTES = 600  # what Python needs for an entry, beside its text
_RESPONSES, _ITEMS = "/responses", "items"
STORING_ROUTES = (_RESPONSES, "/chat/completions")


class _Entry(NamedTuple):
    json: bytes
    history: bytes = b"[]"  # of a response: all the items that led to it, and its own


class _Sequel(Struct):
    input: str | list[dict[str, Any]] | None = None
    previous_response_id: str | None = None


class Store:
    def __init__(self, service: Service, max_body: int) -> None:
        self._service, self._max_body, self._lock = service, max_body, threading.Lock()
        self._entries: LRUCache[tuple[bytes, str, str], _Entry] = LRUCache(
            STORED_BYTES, lambda entry: _ENTRY_BYTES + len(entry.json) + len(entry.history)
        )

    async def answer(self, query: Query) -> AsyncGenerator[Output]:
        items: list[Any] = []
        if query.route == _RESPONSES:
            query, items = await asyncio.to_thread(self._written_out, query)
        async with aclosing(self._service.answer(query)) as outputs:
            async for output in outputs:
                if isinstance(output, Kept):
                    await asyncio.to_thread(self._keep, query, items, output.json)
                else:
                    yield output

    def get(self, credential: bytes, route: str, id: str) -> bytes:
        return self._entry(credential, route, id).json

    def delete(self, credential: bytes, route: str, id: str) -> dict[str, Any]:
        answer = msgspec.json.decode(self.get(credential, route, id))
        with self._lock:
            for kind, each in [(route, answer), *((_ITEMS, item) for item in answer.get("output", ()))]:
                self._entries.pop((credential, kind, each["id"]), None)
        return {"id": id, "object": f"{answer['object']}.deleted", "deleted": True}

    def _written_out(self, query: Query) -> tuple[Query, list[Any]]:
        """The query with all that it names in its `input`, and those items."""
        fields = decoded(query.body)
        sequel, size = checked(fields, _Sequel), len(query.body)
        items: list[Any] = []
        if (id := sequel.previous_response_id) is not None:
            history = self._entry(query.credential, _RESPONSES, id, "previous_response_id").history
            size, items = size + len(history), msgspec.json.decode(history, type=list[Raw])
        given = [{"role": "user", "content": sequel.input}] if isinstance(sequel.input, str) else sequel.input
        for item in given or ():
            if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
                text = self._entry(query.credential, _ITEMS, str(item.get("id")), "input").json
                size += len(text)
                items.append(Raw(text))
            else:
                items.append(item)
        if size > self._max_body:
            raise too_large(self._max_body, "The body, with the stored items that it names,")
        return query._replace(body=msgspec.json.encode(fields | {"input": items})), items

    def _keep(self, query: Query, items: list[Any], json: bytes) -> None:
        answer = msgspec.json.decode(json)
        output = answer.get("output", [])
        entries = {(_ITEMS, item["id"]): _Entry(msgspec.json.encode(item)) for item in output}
        entries[query.route, answer["id"]] = _Entry(json, msgspec.json.encode(items + output))
        with self._lock, suppress(ValueError):  # it alone is larger than the store
            self._entries.update({(query.credential, *key): entry for key, entry in entries.items()})

    def _entry(self, credential: bytes, kind: str, id: str, field: str | None = None) -> _Entry:
        with self._lock:
            if entry := self._entries.get((credential, kind, id)):
                return entry
        raise Refusal(
            400 if field else 404,
            "previous_response_not_found" if field == "previous_response_id" else "not_found",
            f"Nothing is stored as {id[:100]!r} for this API key: the server keeps only recent answers, "
            "until it stops. Send the whole conversation, with `store` false if a library names items.",
            field,
        )
