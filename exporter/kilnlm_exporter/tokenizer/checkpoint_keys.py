"""The metadata in which a converted file keeps its checkpoint's tokenizer whole."""

import msgspec

DEFINITION_KEY = "tokenizer.huggingface.json"
EXTRAS_KEY = "tokenizer.kilnlm.extras"  # only with this key is the definition known to fit the file


class Extras(msgspec.Struct, frozen=True):
    """What neither GGUF nor tokenizer.json has a place for."""

    strips_space: bool  # the decoder drops a text's first space
    appended: tuple[int, ...]
    more_end_tokens: tuple[int, ...]  # beyond GGUF's three
    named_tokens: dict[str, str]
    prompts: dict[str, str] = {}  # that may go before a text to embed
    default_prompt: str | None = None
