"""What the bodies of requests have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.generation.options import OptionError, Options, checked

Json = dict[str, Any]
MAX_JOBS = 2048  # of one request: its prompts times its `n`, or its texts to embed

# These cannot change the answer.
_IGNORED = frozenset(
    {"model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "keep_alive"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"}
    | {"id_slot", "timings_per_token", "return_progress", "n_cache_reuse", "priority", "request_id"}
)
# These can, and are taken only with a value that does not.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "background": [False],
    "truncation": ["disabled"],
    "include": [[], ["reasoning.encrypted_content"]],
    "reasoning_format": ["auto", "deepseek"],
    "skip_special_tokens": [True],
    "typical_p": [1],
    **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs")},
}
# llama.cpp's names for our options, and the values by which other servers' clients turn one off.
_ALIASES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "cache_prompt": "reuse_prefix"}
_OFF = {"n_predict": -1, "top_k": -1, "grammar": ""}
# These mean what they do in Python, and `Options` checks them.
_SHARED = frozenset(Options.__struct_fields__) - {
    "mode",
    "logprobs",
    "prompt_logprobs",
    "logit_bias",
    "temperature",
}


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # where the Responses API and llama.cpp have it

    def options(self, field: str) -> Json:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise OptionError(f"`{field}` has the type json_schema, but no `schema`. Add one.", field)
        return (
            {} if self.type == "text" else {"json_schema": {"type": "object"} if schema is None else schema}
        )


class GenerationBody(Body):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")], float] = {}


class ChoicesBody(GenerationBody):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    response_format: ResponseFormat | None = None
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True


Generation = TypeVar("Generation", bound=GenerationBody)
Prompts = str | list[int | str | list[int]]


def given_fields(data: bytes) -> Json:
    """Those that ask for something."""
    try:
        given = msgspec.json.decode(data, type=Json)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"The body must be a JSON object: {error}.") from None
    fields = {name: value for name, value in given.items() if value not in (None, _OFF.get(name))}
    for name in sorted(fields.keys() & _NEUTRAL.keys()):
        if fields.pop(name) not in _NEUTRAL[name]:
            raise OptionError(f"`{name}` is not supported with this value. Leave it out.", name)
    return {name: value for name, value in fields.items() if name not in _IGNORED}


def split_generation(fields: Json, kind: type[Generation]) -> tuple[Generation, Json]:
    """The request's own fields, and the options of its generation."""
    fields = {_ALIASES[name]: fields.pop(name) for name in fields.keys() & _ALIASES.keys()} | fields
    options = {name: fields.pop(name) for name in fields.keys() & _SHARED}
    body = checked(fields, kind)
    bias = {int(token): amount for token, amount in body.logit_bias.items()}
    return body, {"reuse_prefix": True, "temperature": body.temperature, "logit_bias": bias} | options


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
