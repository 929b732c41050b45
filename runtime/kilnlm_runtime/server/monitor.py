"""Prometheus metrics, and a log line for each request. Neither holds any text that a client sent."""

import os
import queue
import threading
import time
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kilnlm_runtime.server.protocol.replies import Tally
from kilnlm_runtime.server.service import Load

CLIENT_GONE = 499  # what proxies log for a client that hung up
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_POLLED = ("/health", "/metrics")  # logged only when they fail
_STDERR = 2


class Monitor:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "kilnlm_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("kilnlm_tokens", "Tokens of finished requests.", ["kind"], registry=registry)
        self._load = Gauge("kilnlm_requests_in_progress", "Requests now.", ["state"], registry=registry)
        self._duration = Histogram(
            "kilnlm_request_seconds", "Time to a reply's end.", ["route"], registry=registry, buckets=_SECONDS
        )
        self._first_token = Histogram(
            "kilnlm_first_token_seconds", "Time to the first token.", registry=registry, buckets=_SECONDS
        )
        # A thread writes the log, and lines are dropped when it lags: a pipe that nobody reads stops nothing.
        self._lines: queue.Queue[str | None] = queue.Queue(1000)
        self._writer = threading.Thread(target=self._write, name="kilnlm-log", daemon=True)
        self._writer.start()

    def metrics(self, load: Load) -> bytes:
        for state, count in load._asdict().items():
            self._load.labels(state).set(count)
        return generate_latest(self._registry)

    def watch(self, app: ASGIApp) -> ASGIApp:
        """The app may leave a `tally` or a `refusal` in the scope's state."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            started, state = time.perf_counter(), scope.setdefault("state", {})
            status = outcome = CLIENT_GONE

            async def noting(message: Message) -> None:
                nonlocal status, outcome
                status = message.get("status", status)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    outcome = state["refusal"].status if "refusal" in state else status
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                route = scope["route"].path_format if "route" in scope else "other"
                self._record(route, outcome, time.perf_counter() - started, state.get("tally", Tally()))

        return watched

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(0.5)

    def _record(self, route: str, status: int, seconds: float, tally: Tally) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)
        line = f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {route} {status} seconds={seconds:.3f}"
        if tally.prompt_tokens:
            for kind in ("prompt", "cached", "completion", "drafted", "accepted"):
                self._tokens.labels(kind).inc(count := getattr(tally, f"{kind}_tokens"))
                line += f" {kind}_tokens={count}"
        if tally.first_token_seconds:
            self._first_token.observe(tally.first_token_seconds)
            line += f" first_token_seconds={tally.first_token_seconds:.3f}"
        if status != 200 or not route.endswith(_POLLED):
            with suppress(queue.Full):
                self._lines.put_nowait(line)

    def _write(self) -> None:
        with suppress(OSError):
            while line := self._lines.get():
                os.write(_STDERR, f"{line}\n".encode())
