"""The fields that clients of other servers send: which are ignored, and what the rest are called here."""

from collections.abc import Collection
from typing import Any

import msgspec

from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.generation.options import OptionError

Json = dict[str, Any]

_IGNORED = frozenset(
    # These cannot change the answer.
    {"model", "metadata", "service_tier", "prediction", "keep_alive", "priority", "request_id", "id_slot"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"}
    | {"timings_per_token", "return_progress", "n_cache_reuse", "sse_ping_interval", "backend_sampling"}
    # These tune what never happens here: cutting a prompt to fit, a server's own tools, and other samplers.
    | {"truncation", "n_keep", "n_discard", "max_tool_calls", "mirostat_tau", "mirostat_eta", "xtc_threshold"}
    | {"dynatemp_exponent", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
    | {"verbosity"}  # a hint that only OpenAI's own models were trained on
)
# These can change it, and are taken only with a value that does not.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [""] for name in ("suffix", "template")},
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_format": ["auto", "deepseek"],
    "top_n_sigma": [-1, 0],
    "min_keep": [0, 1],
    **{name: [[]] for name in ("functions", "lora", "context")},
    **{name: [1] for name in ("best_of", "typical_p", "tfs_z", "length_penalty", "skip_special_tokens")},
    **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a")},
    **{name: [0] for name in ("min_tokens", "n_indent", "t_max_predict_ms")},
    **{name: [False] for name in ("background", "use_beam_search", "include_stop_str_in_output")},
    **{name: [False] for name in ("post_sampling_probs", "return_tokens")},
}
_ALIASES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "cache_prompt": "reuse_prefix"}
# How those clients turn an option off, and how `Options` does.
_OFF: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), (-1, None)),
    **dict.fromkeys(("grammar", "stop"), ("", None)),
    "top_k": (-1, 0),
    "logit_bias": ([], {}),
}
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
# llama.cpp's samplers, each with the options that turn it off.
_SAMPLERS: dict[str, Json] = {
    "penalties": NO_PENALTIES,
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}


def decoded(body: bytes) -> Json:
    try:
        return msgspec.json.decode(body, type=Json)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"The body must be a JSON object: {error}.") from None


def given_fields(fields: Json, own: Collection[str]) -> Json:
    """Those that ask for something. The route reads its `own` itself."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & _NEUTRAL.keys() - set(own)):
        if fields.pop(name) not in _NEUTRAL[name]:
            raise OptionError(f"`{name}` is not supported with this value. Leave it out.", name)
    fields = {_ALIASES[name]: fields.pop(name) for name in fields.keys() & _ALIASES.keys()} | fields
    fields |= {name: ours for name, (theirs, ours) in _OFF.items() if fields.get(name) == theirs}
    return {name: value for name, value in fields.items() if name not in _IGNORED}


def without_samplers(kept: list[str]) -> Json:
    """The options that turn all the others off."""
    return {key: value for name, off in _SAMPLERS.items() if name not in kept for key, value in off.items()}
