"""The JSON of each route: a function reads a body's fields, and gives a reply that holds the jobs to run."""

from collections.abc import Callable

from kilnlm_runtime.generation.prompts import Check
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol import chat, completions, embeddings, responses, tokens
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Reply

ROUTES: dict[str, Callable[[Json, Model, Check], Reply]] = {
    "/chat/completions": chat.read,
    "/completions": completions.read,
    "/responses": responses.read,
    "/embeddings": embeddings.read,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
