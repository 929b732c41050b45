"""The two ways from text to ids."""

from collections.abc import Callable, Mapping

import msgspec

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.added_tokens import TokenFinder
from kilnlm_runtime.tokenizer.hf_tokenizers import LibraryEncoder, piece_ids, plain_encoder
from kilnlm_runtime.tokenizer.sentencepiece_bpe import SentencePieceEncoder
from kilnlm_runtime.tokenizer.stored import SCORES_FILE, TOKENIZER_FILE, Definition, TokenizerSettings

Check = Callable[[], None]


class GGUFPipeline:
    """Cuts out the added tokens as llama.cpp does, and encodes what lies between."""

    def __init__(self, files: Mapping[str, str], definition: Definition, settings: TokenizerSettings) -> None:
        self._control = TokenFinder(token for token in definition.added_tokens if token.special)
        self._user_defined = TokenFinder(token for token in definition.added_tokens if not token.special)
        self._plain: Callable[[str, Check], list[int]]
        if not settings.sentencepiece:
            library = plain_encoder(files[TOKENIZER_FILE], definition.pre_tokenizer)
            self._plain = lambda text, check: library.encode(text)
            return
        scores = msgspec.json.decode(files[SCORES_FILE], type=list[float])
        vocabulary = piece_ids(definition.model.vocab)
        if len(scores) != len(vocabulary):
            raise ValueError(f"{len(scores)} scores for {len(vocabulary)} tokens")
        skipped = {token.content for token in definition.added_tokens if token.special}
        self._plain = SentencePieceEncoder(
            vocabulary, scores, skipped, settings.unknown, settings.space_prefix
        ).encode

    def encode(self, text: str, special: bool, check: Check) -> list[int]:
        check_unicode(text)
        tokens = []
        for part in self._control.split(text) if special else [text]:
            for piece in [part] if isinstance(part, int) else self._user_defined.split(part):
                check()
                tokens += [piece] if isinstance(piece, int) else self._plain(piece, check)
        return tokens


class CheckpointPipeline:
    """Leaves everything to the checkpoint's tokenizer.json."""

    def __init__(self, source: str) -> None:
        self._library = LibraryEncoder(source)

    def encode(self, text: str, special: bool, check: Check) -> list[int]:
        check_unicode(text)
        check()
        return self._library.encode(text, special)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PromptError(
            "The text holds a lone surrogate, or bytes that are not UTF-8. Remove them."
        ) from None
