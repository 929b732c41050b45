"""An OpenAI-compatible server over one bundle. `docs/server.md` describes it."""
