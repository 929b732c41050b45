"""The one kind of request that every protocol's body becomes, and what bodies have in common."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.errors import ContextFullError, PromptError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import ChatOptions, OptionError, Options, checked, checked_options
from kilnlm_runtime.generation.prompts import Check, Prompt
from kilnlm_runtime.images.attachments import image_part
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import NO_PENALTIES, Json, given_fields, without_samplers
from kilnlm_runtime.tokenizer.infill import Gap

MAX_JOBS = 2048  # of one request: its prompts times its `n`, or its texts to embed

# These mean what they do in Python, and `Options` checks them.
_SHARED = frozenset(Options.__struct_fields__) - {
    "mode",
    "logprobs",
    "prompt_logprobs",
    "logit_bias",
    "temperature",
}
_IMAGES = ("image", "image_url", "input_image")
_TEXTS = ("text", "input_text", "output_text", "reasoning_text")


class Served(NamedTuple):
    """The model that answers a request."""

    name: str
    model: Model
    check: Check


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    store: bool = False


class _Scope(Struct):
    cache_salt: str | int | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    image_url: str | Json | None = None  # OpenAI's
    detail: str | None = None
    source: str | Json | None = None  # Anthropic's

    def image(self) -> Json:
        """In the shape of OpenAI's chat. What is not data is refused later, in the same words for all."""
        if isinstance(self.source, dict) and self.source.get("type") == "base64":
            return image_part(str(self.source.get("data")))
        given = self.image_url if isinstance(self.image_url, dict) else {"url": self.image_url}
        return {"type": "image_url", "image_url": {"detail": self.detail} | given}


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema, kw_only=True):
    """Most protocols give the schema here, and OpenAI's chat gives it one level down."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self, field: str) -> Json:
        if self.type == "text":
            return {}
        named = self.json_schema or self
        if named.schema is None and self.type == "json_schema":
            raise OptionError(f"`{field}` has the type json_schema, but no `schema`. Add one.", field)
        schema = {"type": "object"} if named.schema is None else named.schema
        guidance: object = schema.get("x-guidance", {})
        if not named.strict and isinstance(guidance, dict):
            schema = schema | {"x-guidance": {"lenient": True} | guidance}
        return {"json_schema": schema}


class GenerationBody(Body):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")], float] = {}
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None  # -1 is all of them
    samplers: list[str] | None = None


@dataclasses.dataclass
class Request:
    """A conversation to answer, or else prompts to continue."""

    options: Json  # as `Options` names them
    messages: Sequence[Json] = ()  # in OpenAI's shape
    chat: ChatOptions = dataclasses.field(default_factory=ChatOptions)
    prompts: Sequence[Prompt | Gap] = ()
    copies: int = 1
    format: ResponseFormat | None = None
    format_field: str = "response_format"
    defaults: Json = dataclasses.field(default_factory=dict)  # the protocol's, where the model has none
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the protocol's for options

    def jobs(self, served: Served) -> list[Job]:
        maker, usual = served.model.jobs, served.model.tokenizer.sampling_defaults
        schema = self.format.options(self.format_field) if self.format else {}
        if schema.keys() & self.options.keys():
            message = f"`{self.format_field}` and `json_schema` both constrain the answer. Give one."
            raise OptionError(message, self.format_field)
        given = {"reuse_prefix": True, "temperature": 1.0} | self.defaults | usual | self.options | schema
        given["logit_bias"] = usual.get("logit_bias", {}) | self.options.get("logit_bias", {})
        try:
            options = checked_options(given)
            if self.prompts:
                return maker.for_prompts(self.prompts, options, self.copies, served.check)
            return maker.for_turn(self.messages, options, self.chat, self.copies, served.check)
        except OptionError as error:
            names = {**self.names, **dict.fromkeys(schema, self.format_field)}
            if name := names.get(error.option or ""):
                raise OptionError(re.sub(rf"`{error.option}\b", f"`{name}", str(error)), name) from None
            raise

    def prompt_tokens(self, served: Served) -> list[int]:
        """Of the conversation, however long it is."""
        return served.model.jobs.turn(self.messages, self.chat, check=served.check).tokens


Kind = TypeVar("Kind", bound=Struct)
Generation = TypeVar("Generation", bound=GenerationBody)
Prompts = str | list[int | str | list[int]]
Content = str | list[ContentPart] | None


def take_scope(fields: Json, credential: bytes) -> bytes:
    """Requests share cached text only if this is the same."""
    names = {name: fields.pop(name) for name in _Scope.__struct_fields__ if name in fields}
    metadata = fields.get("metadata")
    user = metadata.get("user_id") if isinstance(metadata, dict) else None
    return hashlib.sha256(credential + msgspec.json.encode([checked(names, _Scope), user])).digest()


def body_of(fields: Json, kind: type[Kind]) -> Kind:
    return checked(given_fields(fields, kind.__struct_fields__), kind)


def split_generation(fields: Json, kind: type[Generation]) -> tuple[Generation, Json]:
    """The request's own fields, and the options of its generation."""
    fields = given_fields(fields, kind.__struct_fields__)
    options = {name: fields.pop(name) for name in fields.keys() & _SHARED}
    body = checked(fields, kind)
    options["logit_bias"] = {int(token): amount for token, amount in body.logit_bias.items()}
    if body.temperature is not None:
        options["temperature"] = body.temperature
    if (window := body.repeat_last_n) is not None:
        options |= {"penalty_window": window if window > 0 else None} if window else NO_PENALTIES
    return body, options | (without_samplers(body.samplers) if body.samplers else {})


def text_of(content: str | Sequence[ContentPart] | None, field: str, between: str = "") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in _TEXTS or part.text is None:
            raise OptionError(f"`{field}` has a part of the type {part.type[:100]!r}. Send only text.", field)
    return between.join(part.text for part in content if part.text)


def content_of(
    content: str | Sequence[ContentPart] | None, field: str, between: str = ""
) -> str | list[Json]:
    """A text, or parts if there is an image."""
    if content is None or isinstance(content, str) or not any(part.type in _IMAGES for part in content):
        return text_of(content, field, between)
    parts: list[Json] = []
    for are_images, run in itertools.groupby(content, lambda part: part.type in _IMAGES):
        if are_images:
            parts += [part.image() for part in run]
        else:
            parts.append({"type": "text", "text": text_of(list(run), field, between)})
    return parts


@contextmanager
def prompt_in(field: str) -> Iterator[None]:
    """Names the field when a prompt or an image is refused."""
    try:
        yield
    except ContextFullError:
        raise
    except PromptError as error:
        raise OptionError(f"In `{field}`: {error}", field) from None


def hosted_tool(kind: str) -> OptionError:
    return OptionError(
        f"`tools` has one of the type {kind[:100]!r}, which this server cannot run. "
        "Offer it as a function, or leave it out.",
        "tools",
    )


def goes_on(messages: Sequence[Json]) -> bool:
    """Whether the last message is the start of the answer, in a protocol that has no field to say so."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last["content"]) and not last.get("tool_calls")


def tool_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def prompt_list(given: Prompts | list[str], field: str, copies: int = 1) -> list[Any]:
    """One prompt is a text or a list of ids."""
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if len(prompts) * copies > MAX_JOBS:
        raise OptionError(f"`{field}` asks for more than {MAX_JOBS} results. Send it in parts.", field)
    return list(prompts)
