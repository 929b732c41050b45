"""llama-server's own routes. /tokenize and /detokenize take vLLM's words too."""

from typing import Any

import msgspec
from msgspec import Struct

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import OptionError
from kilnlm_runtime.server.catalog import Card
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.openai import chat
from kilnlm_runtime.server.protocol.replies import Block, BlockReply, Ready, Reply
from kilnlm_runtime.server.protocol.requests import (
    Body,
    GenerationBody,
    Request,
    Served,
    body_of,
    split_generation,
)
from kilnlm_runtime.server.protocol.wires import event
from kilnlm_runtime.tokenizer.infill import Gap


class _Generation(GenerationBody):
    response_fields: list[str] | None = None  # the only ones to send, by paths such as timings/prompt_n
    # Ignored: editors send these hints to have an answer end sooner.
    n_indent: int = 0
    t_max_prompt_ms: int = 0
    t_max_predict_ms: int = 0


class _Completion(_Generation, kw_only=True):
    prompt: str | list[int]


class _File(Struct):
    text: str
    filename: str = "tmp"


class _Infill(_Generation, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = msgspec.field(default_factory=list)
    prompt: str = ""  # follows the prefix


class _Text(Body):
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool | None = None


class _Tokens(Body):
    tokens: list[int]


def complete(fields: Json, served: Served) -> Reply:
    body, options = split_generation(fields, _Completion)
    return _Reply(served, Request(options, prompts=[body.prompt]).jobs(served), body)


def infill(fields: Json, served: Served) -> Reply:
    body, options = split_generation(fields, _Infill)
    others = [(file.filename, file.text) for file in body.input_extra]
    gap = Gap(body.input_prefix + body.prompt, body.input_suffix, others)
    return _Reply(served, Request(options, prompts=[gap]).jobs(served), body)


def apply_template(fields: Json, served: Served) -> Reply:
    tokens = chat.translated(fields)[1].prompt_tokens(served)
    return Ready(served, {"prompt": served.model.tokenizer.decode(tokens, special=True)})


def props(card: Card, slots: int) -> Json:
    return {
        "model_alias": card.name,
        "total_slots": slots,
        "default_generation_settings": {"n_ctx": card.context, "params": card.traits.sampling},
        "chat_template": card.traits.template,
        "modalities": {"vision": bool(card.manifest.vision), "audio": False},
    }


def tokenize(fields: Json, served: Served) -> Reply:
    body = body_of(fields, _Text)
    if (body.content is None) == (body.prompt is None):
        raise OptionError("Give the text as either `content` or `prompt`.", "content")
    usual = body.add_special or body.prompt is not None
    framed = usual if body.add_special_tokens is None else body.add_special_tokens
    text, tokenizer = body.content or body.prompt or "", served.model.tokenizer
    ids = tokenizer.encode(text, None if framed else False, body.parse_special, check=served.check)
    tokens = (
        [{"id": id, "piece": _piece(tokenizer.token_bytes(id, special=True))} for id in ids]
        if body.with_pieces
        else ids
    )
    return Ready(served, {"tokens": tokens, "count": len(ids), "max_model_len": served.model.context})


def detokenize(fields: Json, served: Served) -> Reply:
    text = served.model.tokenizer.decode(body_of(fields, _Tokens).tokens, special=True)
    return Ready(served, {"content": text, "prompt": text})


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


class _Reply(BlockReply):
    def __init__(self, served: Served, jobs: list[Job], body: _Generation) -> None:
        super().__init__(served, jobs, body.stream)
        self._wanted = body.response_fields

    def closing(self) -> bytes:
        return event(self._last(""))

    def _whole(self) -> Json:
        return self._last(self._job.result().text)

    def _grow(self, block: Block, text: str) -> bytes:
        return event({"index": 0, "content": text, "stop": False})

    def _last(self, content: str) -> Json:
        job, timings = self._job, self._job.timings
        spent: Json = {"cache_n": timings.cached_tokens}
        for stage, count, seconds in (
            ("prompt", timings.prompt_tokens - timings.cached_tokens, timings.prefill_seconds),
            ("predicted", timings.decode_tokens, timings.decode_seconds),
        ):
            spent |= {f"{stage}_n": count, f"{stage}_ms": 1e3 * seconds}
            spent[f"{stage}_per_token_ms"] = 1e3 * seconds / max(count, 1)
            spent[f"{stage}_per_second"] = count / seconds if seconds else 0.0
        whole: dict[str, Any] = {
            "index": 0,
            "content": content,
            "model": self._name,
            "stop": True,
            "stop_type": "limit" if job.finish_reason == "length" else "word" if job.stop_string else "eos",
            "stopping_word": job.stop_string or "",
            "truncated": False,
            "tokens_evaluated": timings.prompt_tokens,
            "tokens_cached": timings.cached_tokens,
            "tokens_predicted": len(job.tokens),
            "timings": spent,
        }
        by_path = whole | {f"timings/{name}": value for name, value in spent.items()}
        return {path: by_path[path] for path in self._wanted if path in by_path} if self._wanted else whole
