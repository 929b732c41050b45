"""POST /v1/rerank, as Cohere's and Jina's clients send it."""

import math
import uuid
from typing import Annotated

from msgspec import Meta, Struct

from kilnlm_runtime.generation.options import OptionError
from kilnlm_runtime.generation.prompt_rows import Encoded
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import MAX_JOBS, Body, Served, body_of


class _Document(Struct):
    text: str


class _Body(Body, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False


def read(fields: Json, served: Served) -> Reply:
    body = body_of(fields, _Body)
    if len(body.documents) > MAX_JOBS:
        raise OptionError(f"`documents` has more than {MAX_JOBS}. Send them in parts.", "documents")
    return _Ranking(served, body)


class _Ranking(Reply):
    def __init__(self, served: Served, body: _Body) -> None:
        self._body, self._texts = (
            body,
            [each if isinstance(each, str) else each.text for each in body.documents],
        )
        super().__init__(
            served, served.model.jobs.for_reranking(body.query, self._texts, served.check, body.truncate)
        )

    def whole(self) -> Json:
        scores = [job.rows.score for job in self.jobs if isinstance(job.rows, Encoded)]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._body.top_n]
        results = [
            {"index": index, "relevance_score": _probability(scores[index])}
            | ({"document": {"text": self._texts[index]}} if self._body.return_documents else {})
            for index in best
        ]
        tokens = self.tally().prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {
            "id": uuid.uuid4().hex,
            "object": "list",
            "model": self._name,
            "results": results,
            "usage": usage,
        }


def _probability(score: float) -> float:
    return 1 / (1 + math.exp(min(-score, 700)))
