"""The JSON of each route. A function makes a `Request` of a body, and gives a `Reply` with its jobs."""

from collections.abc import Callable

from kilnlm_runtime.server.protocol import anthropic, llama, rerank
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.ollama import answers as ollama
from kilnlm_runtime.server.protocol.openai import chat, completions, embeddings, responses
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import Served

ROUTES: dict[str, Callable[[Json, Served], Reply]] = {
    "/chat/completions": chat.read,
    "/completions": completions.read,
    "/responses": responses.read,
    "/embeddings": embeddings.read,
    "/rerank": rerank.read,
    "/v2/rerank": rerank.read,
    "/messages": anthropic.read,
    "/messages/count_tokens": anthropic.count_tokens,
    "/api/chat": ollama.chat,
    "/api/generate": ollama.generate,
    "/api/embed": ollama.embed,
    "/api/embeddings": ollama.embed_one,
    "/completion": llama.complete,
    "/infill": llama.infill,
    "/apply-template": llama.apply_template,
    "/tokenize": llama.tokenize,
    "/detokenize": llama.detokenize,
}
