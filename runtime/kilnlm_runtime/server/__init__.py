"""Serves models over HTTP, in several protocols. `docs/server.md` describes it."""
