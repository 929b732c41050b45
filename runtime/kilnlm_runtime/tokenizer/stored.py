"""What a bundle stores of its tokenizer."""

from typing import Annotated

import msgspec

from kilnlm_runtime.tokenizer.added_tokens import AddedToken
from kilnlm_runtime.tokenizer.hf_tokenizers import Stage

TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
SCORES_FILE = "token_scores.json"  # SentencePiece only

Id = Annotated[int, msgspec.Meta(ge=0)]


class TokenizerSettings(msgspec.Struct, frozen=True):
    """What tokenizer.json cannot hold. Format 1 bundles lack the fields that have defaults."""

    sentencepiece: bool  # encode by the scores, not by tokenizer.json's merges
    add_bos: bool
    space_prefix: bool
    bos: Id | None
    eos: Id | None
    unknown: Id | None
    end_tokens: tuple[Id, ...]
    unused: tuple[tuple[Id, Id], ...]  # half-open ranges of ids that print as nothing
    from_checkpoint: bool = False  # tokenizer.json is the model's own, and decides everything
    appended: tuple[Id, ...] = ()  # to a text
    named_tokens: dict[str, str] = {}  # for templates, such as `pad_token`
    tool_template: str | None = None  # replaces the chat template when there are tools
    sampling_defaults: dict[str, int | float] = {}
    suppressed: tuple[Id, ...] = ()
    infill: dict[str, Id] = {}  # the marks that the file declares, by their roles
    prompts: dict[str, str] = {}  # that may go before a text to embed, by name
    default_prompt: str | None = None
    rerank_template: str | None = None  # with `{query}`, and later `{document}`


class _Model(msgspec.Struct):
    vocab: dict[str, Id] | list[tuple[str, float]]
    type: str = "BPE"
    byte_fallback: bool = False


class Definition(msgspec.Struct):
    """The parts of tokenizer.json that are read here, and not only by the library."""

    added_tokens: list[AddedToken]
    model: _Model
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None

    @property
    def prepended(self) -> str:
        """What normalising puts before a text, and so before each added token that is `normalized`."""
        steps = self.normalizer.get("normalizers", [self.normalizer]) if self.normalizer else []
        return "".join(step.get("prepend", "") for step in steps)
