"""The two ways from text to ids. In both, `reveal` restores control tokens that are to stay text."""

import secrets
from collections.abc import Callable, Mapping

import msgspec

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.added_tokens import AddedToken, TokenFinder
from kilnlm_runtime.tokenizer.hf_tokenizers import LibraryEncoder, plain_encoder
from kilnlm_runtime.tokenizer.sentencepiece_bpe import SentencePieceEncoder
from kilnlm_runtime.tokenizer.stored import SCORES_FILE, TOKENIZER_FILE, Definition, TokenizerSettings

Check = Callable[[], None]


class GGUFPipeline:
    """Cuts out the added tokens as llama.cpp does, and encodes what lies between."""

    def __init__(
        self,
        files: Mapping[str, str],
        definition: Definition,
        control: TokenFinder,
        settings: TokenizerSettings,
    ) -> None:
        self._control = control
        self._user_defined = TokenFinder(token for token in definition.added_tokens if not token.special)
        self._plain: Callable[[str, Check], list[int]]
        if not settings.sentencepiece:
            library = plain_encoder(files[TOKENIZER_FILE], definition.pre_tokenizer)
            self._plain = lambda text, check: library.encode(text)
            return
        scores, vocabulary = msgspec.json.decode(files[SCORES_FILE], type=list[float]), definition.model.vocab
        if len(scores) != len(vocabulary):
            raise ValueError(f"{len(scores)} scores for {len(vocabulary)} tokens")
        skipped = {token.content for token in definition.added_tokens if token.special}
        self._plain = SentencePieceEncoder(
            vocabulary, scores, skipped, settings.unknown, settings.space_prefix
        ).encode

    def encode(
        self, text: str, special: bool, reveal: Callable[[str], str] | None, check: Check
    ) -> list[int]:
        _check_unicode(text)
        tokens = []
        for part in self._control.split(text) if special else [text]:
            for piece in [part] if isinstance(part, int) else self._user_defined.split((reveal or str)(part)):
                check()
                tokens += [piece] if isinstance(piece, int) else self._plain(piece, check)
        return tokens


class CheckpointPipeline:
    """Leaves everything to the checkpoint's tokenizer.json, unless some control tokens must stay text."""

    def __init__(self, source: str, definition: Definition, control: TokenFinder) -> None:
        # Some tokenizers put a space only before the start of a text. What follows this token is no start.
        self._earlier = f"\ue000{secrets.randbits(64)}\ue000"
        free = max(*definition.model.vocab.values(), *(token.id for token in definition.added_tokens), 0) + 1
        added = [*definition.added_tokens, AddedToken(free, self._earlier, special=False)]
        self._library, self._control = LibraryEncoder(source, added_tokens=added), control

    def encode(
        self, text: str, special: bool, reveal: Callable[[str], str] | None, check: Check
    ) -> list[int]:
        _check_unicode(text)
        check()
        if reveal is None:
            return self._library.encode(text, special)
        tokens: list[int] = []
        for part in self._control.split(text):
            check()
            if isinstance(part, int):
                tokens.append(part)
            elif tokens:
                tokens += self._library.encode(self._earlier + reveal(part), control=False)[1:]
            else:
                tokens += self._library.encode(reveal(part), control=False)
        return tokens


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PromptError(
            "The text holds a lone surrogate, or bytes that are not UTF-8. Remove them."
        ) from None
