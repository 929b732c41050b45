"""POST /v1/embeddings"""

import base64
from typing import Literal

import numpy as np

from kilnlm_runtime.generation.options import OptionError
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Embeddings, Reply
from kilnlm_runtime.server.protocol.requests import Body, Prompts, Served, body_of, prompt_list


class _Body(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    model_token_ids: bool = False
    truncate: bool = False
    prompt_name: str | None = None


def read(fields: Json, served: Served) -> Reply:
    body = body_of(fields, _Body)
    texts = prompt_list(body.input, "input")
    if not body.model_token_ids and any(text and not isinstance(text, str) for text in texts):
        raise OptionError(
            "`input` has token ids, which may be another tokenizer's. Send text: in LangChain, set "
            "check_embedding_ctx_length=False. If the ids are this model's, set `model_token_ids` to true.",
            "input",
        )

    def encoded(vector: np.ndarray) -> str | list[float]:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def written(vectors: list[np.ndarray], tokens: int) -> Json:
        data = [{"object": "embedding", "index": at, "embedding": encoded(v)} for at, v in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": served.name, "data": data, "usage": usage}

    return Embeddings(served, texts, body.dimensions, written, body.truncate, body.prompt_name)
