"""A checkpoint's generation settings."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.tokenizer.sampling_defaults import GGUF_KEYS
from kilnlm_runtime.generation.options import OptionError, checked_options

Json = dict[str, Any]

_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50}  # the defaults of transformers
# Settings that change transformers' text and have no counterpart here, with the value that turns each off.
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1,
    **dict.fromkeys(
        ("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"), 0
    ),
    **dict.fromkeys(
        ("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "penalty_alpha")
    ),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}


def read_generation_config(folder: Path) -> Json:
    """config.json supplies the ids that generation_config.json lacks, or everything if there is none."""
    config, own = read_json(folder, "config.json"), read_json(folder, "generation_config.json")
    inherited = _given(config.get("text_config") or {}) | _given(config)
    return {key: value for key, value in inherited.items() if not own or key.endswith("_token_id")} | _given(
        own
    )


def listed_ids(config: Json, key: str, vocab: int) -> list[int]:
    listed = config.get(key)
    return [
        i for i in (listed if isinstance(listed, list) else [listed]) if type(i) is int and 0 <= i < vocab
    ]


def sampling_metadata(config: Json, vocab: int) -> Json:
    if ignored := [key for key, off in _UNSUPPORTED.items() if config.get(key) and config[key] != off]:
        warnings.warn(f"These generation settings are not supported: {', '.join(ignored)}.", stacklevel=1)
    if config.get("do_sample"):
        wanted = _WHEN_SAMPLING | {option: config[option] for option in GGUF_KEYS if option in config}
    else:
        wanted = {option: config[option] for option in ["repetition_penalty"] if option in config}
        wanted |= {"temperature": 0.0} if "do_sample" in config else {}
    metadata: Json = {}
    for option, value in wanted.items():
        try:
            value = getattr(
                checked_options({option: 0 if (option, value) == ("top_k", -1) else value}), option
            )
        except OptionError as error:
            warnings.warn(f"The checkpoint's {option} is ignored. {error}", stacklevel=1)
        else:
            metadata[GGUF_KEYS[option]] = np.int32(min(value, vocab)) if option == "top_k" else value
    if suppressed := listed_ids(config, "suppress_tokens", vocab):
        metadata["tokenizer.ggml.suppress_tokens"] = suppressed
    return metadata


def _given(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}
