"""What the bodies of requests have in common."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.generation.options import Alternatives, OptionError, Options, checked
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import NO_PENALTIES, Json, without_samplers

MAX_JOBS = 2048  # of one request: its prompts times its `n`, or its texts to embed

# These mean what they do in Python, and `Options` checks them.
_SHARED = frozenset(Options.__struct_fields__) - {
    "mode",
    "logprobs",
    "prompt_logprobs",
    "logit_bias",
    "temperature",
}


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    store: bool = False


class _Scope(Struct):
    cache_salt: str | int | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema, kw_only=True):
    """The Responses API and llama.cpp give the schema here, and a chat gives it one level down."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self, field: str) -> Json:
        if self.type == "text":
            return {}
        named = self.json_schema or self
        if named.schema is None and self.type == "json_schema":
            raise OptionError(f"`{field}` has the type json_schema, but no `schema`. Add one.", field)
        schema = {"type": "object"} if named.schema is None else named.schema
        if not named.strict and isinstance(guidance := schema.get("x-guidance", {}), dict):
            schema = schema | {"x-guidance": {"lenient": True} | guidance}
        return {"json_schema": schema}


class GenerationBody(Body):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")], float] = {}
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None  # -1 is all of them
    samplers: list[str] | None = None


class ChoicesBody(GenerationBody):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    n_probs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True


Generation = TypeVar("Generation", bound=GenerationBody)
Prompts = str | list[int | str | list[int]]


def take_scope(fields: Json, credential: bytes) -> bytes:
    """Requests share cached text only if this is the same."""
    names = {name: fields.pop(name) for name in _Scope.__struct_fields__ if name in fields}
    return hashlib.sha256(credential + msgspec.json.encode(checked(names, _Scope))).digest()


def split_generation(fields: Json, kind: type[Generation], model: Model) -> tuple[Generation, Json]:
    """The request's own fields, and the options of its generation: the model's, where it is silent."""
    given = {name: fields.pop(name) for name in fields.keys() & _SHARED}
    body = checked(fields, kind)
    options: Json = {"reuse_prefix": True, "temperature": 1.0} | model.tokenizer.sampling_defaults | given
    bias = {int(token): amount for token, amount in body.logit_bias.items()}
    options["logit_bias"] = options.get("logit_bias", {}) | bias
    if body.temperature is not None:
        options["temperature"] = body.temperature
    if (window := body.repeat_last_n) is not None:
        options |= {"penalty_window": window if window > 0 else None} if window else NO_PENALTIES
    return body, options | (without_samplers(body.samplers) if body.samplers else {})


@contextmanager
def formatted(options: Json, format: ResponseFormat | None, field: str) -> Iterator[Json]:
    """Gives the options with the format's schema, and lays that schema's faults at the field's door."""
    added = format.options(field) if format else {}
    if added.keys() & options.keys():
        raise OptionError(f"`{field}` and `json_schema` both constrain the answer. Give one.", field)
    try:
        yield options | added
    except OptionError as error:
        if added and error.option == "json_schema":
            raise OptionError(str(error).replace("`json_schema`", f"`{field}`"), field) from None
        raise


def prompt_list(given: Prompts, field: str, copies: int = 1) -> list[Any]:
    """One prompt is a text or a list of ids."""
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if len(prompts) * copies > MAX_JOBS:
        raise OptionError(f"`{field}` asks for more than {MAX_JOBS} results. Send it in parts.", field)
    return list(prompts)
