"""Reads the bodies of OpenAI's two completion requests."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.job import Job
from kilnlm_runtime.options import OptionError, Options, checked_options
from kilnlm_runtime.prompts import JobMaker

# These cannot change the answer.
_IGNORED = frozenset(
    {"user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)
# These can, and are taken only with a value that does not.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
# These mean what they do in Python, and `Options` checks them.
_SHARED = frozenset(Options.__struct_fields__) - {"mode", "logprobs", "logit_bias", "temperature"}

Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")], float] = {}


class _CompletionBody(_Body):
    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | None = None


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _ChatBody(_Body):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}


Body = TypeVar("Body", bound=_Body)


@dataclass(frozen=True)
class Order:
    """A request that is ready to run."""

    job: Job
    stream: bool
    include_usage: bool


def read_completion(data: bytes, jobs: JobMaker) -> Order:
    body, options = _parse(data, _CompletionBody)
    prompt: Any = body.prompt
    if isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt):
        if len(prompt) > 1:
            raise OptionError("`prompt` takes one prompt. Send each in a request of its own.", "prompt")
        (prompt,) = prompt
    options = {"max_tokens": 16, "logprobs": body.logprobs} | options
    return _order(jobs.for_prompt(prompt, checked_options(options)), body)


def read_chat(data: bytes, jobs: JobMaker) -> Order:
    body, options = _parse(data, _ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise OptionError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if body.logprobs:
        options["logprobs"] = body.top_logprobs
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    messages = [message.plain() for message in body.messages]
    return _order(jobs.for_chat(messages, checked_options(options), body.chat_template_kwargs), body)


def _order(job: Job, body: _Body) -> Order:
    return Order(job, body.stream, bool(body.stream_options.include_usage))


def _parse(data: bytes, kind: type[Body]) -> tuple[Body, dict[str, Any]]:
    """The request's own fields, and the options of its generation."""
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"The body must be a JSON object: {error}.") from None
    fields = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
    for name in sorted(fields.keys() & _NEUTRAL.keys()):
        if fields.pop(name) not in _NEUTRAL[name]:
            raise OptionError(f"`{name}` is not supported with this value. Leave it out.", name)
    options = {name: fields.pop(name) for name in fields.keys() & _SHARED}
    if options.get("top_k") == -1:  # how clients of other local servers turn it off
        del options["top_k"]
    try:
        body = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise OptionError.from_validation(error) from None
    bias = {int(token): amount for token, amount in body.logit_bias.items()}
    return body, {"reuse_prefix": True, "temperature": body.temperature, "logit_bias": bias} | options
