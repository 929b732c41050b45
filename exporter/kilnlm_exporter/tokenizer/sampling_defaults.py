"""The sampling that a model's makers recommend, under the names of `Options`."""

import warnings
from collections.abc import Mapping
from typing import Any

from kilnlm_runtime.generation.options import OptionError, checked_options

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "penalty_window": "general.sampling.penalty_last_n",
}


def sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, int | float]:
    defaults: dict = {}
    for option, key in GGUF_KEYS.items():
        if (value := metadata.get(key)) is None:
            continue
        if option == "penalty_window" and value in (-1, 0):  # every token, or none
            if value == 0:
                defaults.pop("repetition_penalty", None)
            continue
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # as it was before float32 rounded it
        if option in ("top_k", "temperature") and isinstance(value, int | float):
            value = max(value, 0)  # llama.cpp reads a negative one as 0
        try:
            defaults[option] = getattr(checked_options({option: value}), option)
        except OptionError as error:
            warnings.warn(f"The file's {key} is ignored. {error}", stacklevel=1)
    return defaults
