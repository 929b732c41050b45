"""POST /v1/embeddings"""

import base64
from typing import Annotated, Literal

from msgspec import Meta

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import OptionError, checked
from kilnlm_runtime.generation.prompt_rows import Embedding
from kilnlm_runtime.generation.prompts import Check
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import Body, Prompts, prompt_list


class _Body(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    model_token_ids: bool = False


def read(fields: Json, model: Model, check: Check) -> Reply:
    body = checked(fields, _Body)
    if (body.dimensions or 0) > model.width:
        raise OptionError(f"`dimensions` can be at most {model.width} with this model.", "dimensions")
    texts = prompt_list(body.input, "input")
    if not body.model_token_ids and any(text and not isinstance(text, str) for text in texts):
        raise OptionError(
            "`input` has token ids, which may be another tokenizer's. Send text: in LangChain, set "
            "check_embedding_ctx_length=False. If the ids are this model's, set `model_token_ids` to true.",
            "input",
        )
    return _Reply(model, model.jobs.for_embeddings(texts, check), body)


class _Reply(Reply):
    def __init__(self, model: Model, jobs: list[Job], body: _Body) -> None:
        super().__init__(model, jobs)
        self._body = body

    def whole(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(job)}
            for index, job in enumerate(self.jobs)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.tally().prompt_tokens)
        return {"object": "list", "model": self._name, "data": data, "usage": usage}

    def _encoded(self, job: Job) -> str | list[float]:
        assert isinstance(job.rows, Embedding)
        vector = job.rows.vector(self._body.dimensions)
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
