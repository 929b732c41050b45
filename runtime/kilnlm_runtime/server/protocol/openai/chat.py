"""POST /v1/chat/completions"""

from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kilnlm_runtime.answers.schemas import plain_json
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import Alternatives, ChatOptions, Effort, OptionError
from kilnlm_runtime.generation.results import Part
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.openai.choices import ChoicesBody, ChoicesReply
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import Content, Request, Served
from kilnlm_runtime.server.worker import Progress


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: None = None
    audio: None = None

    def plain(self) -> Json:
        text = None if self.content is None else requests.content_of(self.content, "messages")
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text or "" if self.role == "assistant" else text,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "name": self.name if self.role == "tool" else None,
        }


class _Reasoning(Struct):
    """As OpenRouter's clients ask for it."""

    effort: Effort | None = None
    enabled: bool | None = None


class _Body(ChoicesBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning | bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Json | None = None


def read(fields: Json, served: Served) -> Reply:
    body, request = translated(fields)
    with requests.prompt_in("messages"):
        return _Reply(served, request.jobs(served), body)


def translated(fields: Json) -> tuple[_Body, Request]:
    body, given = requests.split_generation(fields, _Body)
    if body.top_logprobs and not body.logprobs:
        raise OptionError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if body.logprobs or body.n_probs:
        given["logprobs"] = body.top_logprobs or body.n_probs
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    variables = plain_json(body.chat_template_kwargs or {}, "chat_template_kwargs")
    asked = body.reasoning if isinstance(body.reasoning, _Reasoning) else _Reasoning(enabled=body.reasoning)
    if asked.enabled:
        variables = {"enable_thinking": True} | variables
    chat = ChatOptions(
        body.tools,
        body.tool_choice,
        body.parallel_tool_calls,
        body.continue_final_message,
        body.reasoning_effort or ("none" if asked.enabled is False else asked.effort),
        {"add_generation_prompt": body.add_generation_prompt} | variables,
    )
    messages = [message.plain() for message in body.messages]
    return body, Request(given, messages, chat, copies=body.n, format=body.response_format)


class _Reply(ChoicesReply):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, jobs: list[Job], body: _Body) -> None:
        super().__init__(served, jobs, body)
        self.stored = body.store
        self._calls: Counter[int] = Counter()  # how many each choice has begun

    def opening(self) -> bytes:
        delta = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self._chunk(index, delta) for index in range(len(self.jobs)))

    def _content(self, choice: int) -> Json:
        result = self.jobs[choice].result()
        message = result.message | {"refusal": None}
        if result.tool_calls and not result.text:
            message["content"] = None
        return {
            "message": message,
            "logprobs": None
            if result.logprobs is None
            else {"content": self._logprobs(result.logprobs), "refusal": None},
        }

    def _deltas(self, news: Progress) -> list[Json]:
        deltas = [{"delta": self._delta(news.choice, part)} for part in news.parts]
        if news.logprobs:
            deltas = deltas or [self._no_delta()]
            deltas[0]["logprobs"] = {"content": self._logprobs(news.logprobs), "refusal": None}
        return deltas

    def _no_delta(self) -> Json:
        return {"delta": {}}

    def _delta(self, choice: int, part: Part) -> Json:
        if part.kind in ("text", "reasoning"):
            return {"content" if part.kind == "text" else "reasoning_content": part.text}
        call: Json = {"function": {"arguments": part.text}}
        if part.kind == "call":
            self._calls[choice] += 1
            call = {"id": part.id, "type": "function", "function": {"name": part.text, "arguments": ""}}
        return {"tool_calls": [{"index": self._calls[choice] - 1, **call}]}
