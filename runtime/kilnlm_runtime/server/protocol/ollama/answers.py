"""POST /api/chat, /api/generate, /api/embed and /api/embeddings"""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import Alternatives, ChatOptions, Effort, OptionError
from kilnlm_runtime.images.attachments import image_part
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Block, BlockReply, Embeddings, Ready, Reply
from kilnlm_runtime.server.protocol.requests import Body, GenerationBody, Request, ResponseFormat, Served
from kilnlm_runtime.server.protocol.wires import line
from kilnlm_runtime.server.worker import Progress
from kilnlm_runtime.tokenizer.infill import Gap

# For a route, what it makes of some text and of the answer's other fields.
SHAPES: dict[str, Callable[[str, Json], Json]] = {
    "/api/chat": lambda text, rest: {"message": {"role": "assistant", "content": text} | rest},
    "/api/generate": lambda text, rest: {"response": text} | rest,
}
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
# Ignored: how to load the model, and how to cut a prompt.
_FOR_LOADING = frozenset(
    {"num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "numa", "low_vram", "f16_kv"}
    | {"use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "penalize_newline"}
)


class _Function(Struct):
    name: str
    arguments: Json | str | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Common(Body):
    options: Json = msgspec.field(default_factory=dict)
    truncate: bool = False  # of a text to embed. A conversation is never cut to fit
    shift: bool = True


class _Generation(_Common):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def request(self, tools: list[Any] | None = None, messages: Sequence[Json] = (), **rest: Any) -> Request:
        given = {name: value for name, value in self.options.items() if name not in _FOR_LOADING}
        if (most := given.pop("num_predict", None)) not in (None, -2):  # -2 fills the context
            given["max_tokens"] = most
        _, options = requests.split_generation(given, GenerationBody)
        chat = ChatOptions(
            tools,
            continue_final_message=requests.goes_on(messages),
            reasoning_effort=None if self.think is True else "none" if self.think is False else self.think,
            template_variables={"enable_thinking": True} if self.think is True else None,
        )
        schema = self.format if isinstance(self.format, dict) else None
        return Request(
            options | {"logprobs": self.top_logprobs if self.logprobs else None},
            messages,
            chat,
            format=ResponseFormat(schema, type="json_object") if self.format else None,
            format_field="format",
            defaults=_DEFAULTS,
            names=_NAMES,
            **rest,
        )


class _Chat(_Generation):
    messages: list[_Message] = msgspec.field(default_factory=list)
    tools: list[Any] | None = None


class _Generate(_Generation):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] | None = None


class _Embed(_Common):
    input: str | list[str] = ""
    dimensions: int | None = None


class _EmbedOne(_Common, kw_only=True):
    prompt: str


def chat(fields: Json, served: Served) -> Reply:
    body = requests.body_of(fields, _Chat)
    if not body.messages:
        return Ready(served, nothing("/api/chat", served.name, "load"))
    jobs = body.request(body.tools, _conversation(body.messages)).jobs(served)
    return _Reply(served, jobs, body.stream, "/api/chat")


def generate(fields: Json, served: Served) -> Reply:
    body = requests.body_of(fields, _Generate)
    if body.images and (body.suffix or body.raw):
        raise OptionError("`images` go through the chat template. Leave out `raw` and `suffix`.", "images")
    if body.suffix:
        request = body.request(prompts=[Gap(body.prompt, body.suffix)])
    elif not body.prompt and not body.images:
        return Ready(served, nothing("/api/generate", served.name, "load"))
    elif body.raw or (served.model.tokenizer.chat_template is None and not body.images):
        request = body.request(prompts=[body.prompt])
    else:
        said = {"system": body.system, "user": _content(body.prompt, body.images)}
        request = body.request(
            messages=[{"role": role, "content": text} for role, text in said.items() if text]
        )
    return _Reply(served, request.jobs(served), body.stream, "/api/generate")


def embed(fields: Json, served: Served) -> Reply:
    body = requests.body_of(fields, _Embed)
    texts = requests.prompt_list(body.input, "input") if body.input else []

    def written(vectors: list[Any], tokens: int) -> Json:
        return {
            "model": served.name,
            "embeddings": [v.tolist() for v in vectors],
            "prompt_eval_count": tokens,
        }

    return Embeddings(served, texts, body.dimensions, written, body.truncate)


def embed_one(fields: Json, served: Served) -> Reply:
    prompt = requests.body_of(fields, _EmbedOne).prompt
    return Embeddings(served, [prompt], None, lambda vectors, _: {"embedding": vectors[0].tolist()})


def nothing(route: str, name: str, reason: str) -> Json:
    """The answer to a request that only loads its model, or unloads it."""
    return _head(name) | SHAPES[route]("", {}) | {"done": True, "done_reason": reason}


def _head(name: str) -> Json:
    return {"model": name, "created_at": datetime.now(UTC), "done": False}


def _content(text: str, images: list[str] | None) -> str | list[Json]:
    return [*map(image_part, images), {"type": "text", "text": text}] if images else text


def _conversation(given: list[_Message]) -> list[Json]:
    """Calls and results often come without ids, which templates need to pair them."""
    messages, numbers, unanswered = [], count(), dict[str, str]()
    for message in given:
        content = _content(message.content or "", message.images)
        plain: Json = {"role": message.role, "content": content, "thinking": message.thinking}
        if message.role == "tool":
            fitting = (id for id, name in unanswered.items() if message.tool_name in (None, "", name))
            id = message.tool_call_id or next(fitting, "")
            plain |= {"tool_call_id": id, "name": unanswered.pop(id, message.tool_name)}
        elif message.tool_calls:
            calls = {call.id or f"call{next(numbers):05}": call.function for call in message.tool_calls}
            unanswered = {id: function.name for id, function in calls.items()}
            plain["tool_calls"] = [requests.tool_call(id, f.name, f.arguments) for id, f in calls.items()]
        messages.append(plain)
    return messages


class _Reply(BlockReply):
    def __init__(self, served: Served, jobs: list[Job], streaming: bool, route: str) -> None:
        super().__init__(served, jobs, streaming)
        self._shape, self._started = SHAPES[route], time.perf_counter_ns()

    def events(self, news: Progress) -> bytes:
        scores = self._chunk() | {"logprobs": self._logprobs(news.logprobs)}
        return super().events(news) + (line(scores) if news.logprobs else b"")

    def closing(self) -> bytes:
        return line(self._chunk() | self._ending())

    def _whole(self) -> Json:
        result, calls = self._job.result(), [call for block in self._blocks for call in self._calls(block)]
        scores = {"logprobs": self._logprobs(result.logprobs)} if result.logprobs else {}
        return self._chunk(result.text, thinking=result.reasoning, tool_calls=calls) | self._ending() | scores

    def _grow(self, block: Block, text: str) -> bytes:
        if block.kind == "call":
            return b""
        return line(self._chunk(text) if block.kind == "text" else self._chunk(thinking=text))

    def _end(self, block: Block) -> bytes:
        return line(self._chunk(tool_calls=calls)) if (calls := self._calls(block)) else b""

    def _calls(self, block: Block) -> list[Json]:
        """The block as a call, if it is a whole one."""
        if block.kind != "call" or not (arguments := block.arguments()):
            return []
        index = [each for each in self._blocks if each.kind == "call"].index(block)
        return [
            {"id": block.call_id, "function": {"index": index, "name": block.name, "arguments": arguments}}
        ]

    def _chunk(self, text: str = "", **rest: Any) -> Json:
        return _head(self._name) | self._shape(text, {name: value for name, value in rest.items() if value})

    def _ending(self) -> Json:
        timings = self._job.timings
        return {
            "done": True,
            "done_reason": "length" if self._job.finish_reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._started,
            "load_duration": 0,
            "prompt_eval_count": timings.prompt_tokens,
            "prompt_eval_duration": int(1e9 * timings.prefill_seconds),
            "eval_count": len(self._job.tokens),
            # Clients divide the count by this, and the first token's time is the prompt's.
            "eval_duration": int(1e9 * len(self._job.tokens) / (timings.decode_rate or 1e9)) or 1,
        }
