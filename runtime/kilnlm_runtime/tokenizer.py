"""Text to token ids and back, with the ids that llama.cpp gives."""

import codecs
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec

from kilnlm_runtime.conversation import Message, check_messages
from kilnlm_runtime.encoders import ByteLevelEncoder, Encoder, SentencePieceEncoder
from kilnlm_runtime.errors import BundleError, ContextFullError, PromptError

if TYPE_CHECKING:
    from kilnlm_runtime.chat_template import ChatTemplate

__all__ = ["Decoder", "Message", "Tokenizer", "TokenizerSettings", "check_messages"]

TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
SCORES_FILE = "token_scores.json"  # SentencePiece only

Id = Annotated[int, msgspec.Meta(ge=0)]


class TokenizerSettings(msgspec.Struct, frozen=True):
    """What tokenizer.json cannot hold."""

    sentencepiece: bool
    add_bos: bool
    space_prefix: bool
    bos: Id | None
    eos: Id | None
    unknown: Id | None
    end_tokens: tuple[Id, ...]
    unused: tuple[tuple[Id, Id], ...]  # half-open ranges of ids that print as nothing
    sampling_defaults: dict[str, int | float] = {}


class _AddedToken(msgspec.Struct):
    id: Id
    content: Annotated[str, msgspec.Meta(min_length=1)]
    special: bool
    rstrip: bool


class _Model(msgspec.Struct):
    vocab: dict[str, Id]


class _Definition(msgspec.Struct):
    added_tokens: list[_AddedToken]
    model: _Model


class Tokenizer:
    """Control tokens, such as `<|im_end|>`, are read and printed only on request.

    User-defined tokens, such as `<think>`, always stay whole and are always printed.
    """

    def __init__(self, files: Mapping[str, str], settings: TokenizerSettings) -> None:
        self._files, self._settings = dict(files), settings
        definition = msgspec.json.decode(files[TOKENIZER_FILE], type=_Definition)
        vocabulary = definition.model.vocab
        self._pieces = sorted(vocabulary, key=vocabulary.__getitem__)
        self._added = {token.id: token for token in definition.added_tokens}
        longest_first = sorted(definition.added_tokens, key=lambda token: -len(token.content.encode()))
        self._control = [token for token in longest_first if token.special]
        self._user_defined = [token for token in longest_first if not token.special]
        self._spellings: dict[int, bytes] = {}
        self._encoder = self._build_encoder(vocabulary)
        if max([*self._added, *settings.end_tokens, settings.bos or 0, settings.eos or 0]) >= len(self):
            raise ValueError("a special token is outside the vocabulary")

    @classmethod
    def load(cls, folder: str | Path, settings: Mapping[str, Any]) -> Self:
        paths = [Path(folder, name) for name in (TOKENIZER_FILE, TEMPLATE_FILE, SCORES_FILE)]
        try:
            files = {path.name: path.read_bytes().decode() for path in paths if path.exists()}
            return cls(files, msgspec.convert(settings, TokenizerSettings))
        except Exception as error:  # `tokenizers` raises no narrower type
            cause = f"{error.args[0]} is missing" if isinstance(error, KeyError) else error
            raise BundleError(f"The tokenizer in {folder} is damaged: {cause}. Export it again.") from None

    def files(self) -> dict[str, str]:
        """The files that `load` needs, by name."""
        return dict(self._files)

    def settings(self) -> dict[str, Any]:
        return msgspec.to_builtins(self._settings)

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def bos(self) -> int | None:
        return self._settings.bos

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer, the model's declared ones first."""
        return self._settings.end_tokens

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The options that the model's makers recommend, such as `temperature`. Often there are none."""
        return dict(self._settings.sampling_defaults)

    @property
    def chat_template(self) -> str | None:
        """The template's Jinja source. Assign to it to use another."""
        return self._files.get(TEMPLATE_FILE)

    @chat_template.setter
    def chat_template(self, source: str) -> None:
        self._files[TEMPLATE_FILE] = source
        self.__dict__.pop("_template", None)

    @functools.cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._pieces))

    def encode(
        self,
        text: str,
        add_bos: bool | None = None,
        special: bool = True,
        *,
        limit: int | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> list[int]:
        """`add_bos=None` follows the model. With `special=False`, control tokens in the text stay text."""
        tokens = self._encode(text, self._control if special else [])
        wanted = self._settings.add_bos if add_bos is None else add_bos
        check()
        return _within(limit, [self.bos, *tokens] if wanted and self.bos is not None else tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
        limit: int | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. Control tokens inside a message stay text.

        `variables` go to the template: `enable_thinking`, say, or `add_generation_prompt`.
        """
        mark, hidden = os.urandom(8).hex(), {}

        def hide(text: str) -> str:
            for token in self._control:
                if token.content in text:
                    stand_in = f"{mark}{token.id}{mark}"
                    hidden[stand_in] = token.content
                    text = text.replace(token.content, stand_in)
            return text

        def reveal(text: str) -> str:
            for stand_in, content in hidden.items():
                text = text.replace(stand_in, content)
            return text

        check_messages(messages)
        text = self._template.prompt(messages, variables or {}, continue_final_message, hide)
        tokens = self._encode(text, self._control, reveal)
        check()
        if self._settings.add_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return _within(limit, tokens)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`. With `special=True`, control tokens are printed too."""
        decoder = self.decoder(at_start=True, special=special)
        return "".join(map(decoder.add, ids)) + decoder.finish()

    def decoder(self, at_start: bool = False, special: bool = False) -> "Decoder":
        """Decodes token by token. `at_start` drops the space that SentencePiece puts before a text."""
        spell = functools.partial(self.token_bytes, special=special)
        return Decoder(spell, drop_space=at_start and self._settings.space_prefix)

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """One token's text, which may be only part of a UTF-8 character."""
        if added := self._added.get(token):
            return added.content.encode() if special or not added.special else b""
        if token not in self._spellings:
            if not 0 <= token < len(self):
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {len(self) - 1}.")
            unused = any(start <= token < stop for start, stop in self._settings.unused)
            self._spellings[token] = b"" if unused else self._encoder.spelling(self._pieces[token])
        return self._spellings[token]

    def _build_encoder(self, vocabulary: Mapping[str, int]) -> Encoder:
        settings = self._settings
        if not settings.sentencepiece:
            return ByteLevelEncoder(self._files[TOKENIZER_FILE])
        scores = msgspec.json.decode(self._files[SCORES_FILE], type=list[float])
        if len(scores) != len(vocabulary):
            raise ValueError(f"{len(scores)} scores for {len(vocabulary)} tokens")
        control = {token.content for token in self._control}
        return SentencePieceEncoder(vocabulary, scores, control, settings.unknown, settings.space_prefix)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from kilnlm_runtime.chat_template import ChatTemplate  # spares plain prompts the import of Jinja

        if self.chat_template is None:
            raise PromptError(
                "This model has no chat template. Give it a plain prompt, or supply a template "
                "(--chat-template, or `tokenizer.chat_template`)."
            )
        ids = {"bos_token": self.bos, "eos_token": self._settings.eos}
        names = {name: "" if token is None else self._pieces[token] for name, token in ids.items()}
        return ChatTemplate(self.chat_template, names)

    def _encode(self, text: str, control: list[_AddedToken], reveal: Callable[[str], str] = str) -> list[int]:
        _check_text(text)
        tokens = []
        for part in _split(text, control):
            for piece in [part] if isinstance(part, int) else _split(reveal(part), self._user_defined):
                tokens.extend([piece] if isinstance(piece, int) else self._encoder.encode(piece))
        return tokens


class Decoder:
    """Holds back the bytes of a character until its last token has come."""

    def __init__(self, spell: Callable[[int], bytes], drop_space: bool) -> None:
        self._spell, self._drop_space = spell, drop_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        spelling = self._spell(token)
        if self._drop_space and spelling:
            self._drop_space, spelling = False, spelling.removeprefix(b" ")
        return self._utf8.decode(spelling)

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


def _within(limit: int | None, tokens: list[int]) -> list[int]:
    if limit is not None and len(tokens) > limit:
        raise ContextFullError(f"The text is longer than {limit} tokens. Shorten it.")
    return tokens


def _split(text: str, tokens: list[_AddedToken]) -> list[str | int]:
    """Cuts out each of `tokens` in turn, and leaves its id."""
    parts: list[str | int] = [text] if text else []
    for token in [token for token in tokens if token.content in text]:
        earlier, parts = parts, []
        for part in earlier:
            if isinstance(part, int):
                parts.append(part)
                continue
            first, *rest = part.split(token.content)
            parts.append(first)
            for following in rest:
                parts += [token.id, following.lstrip(" \t\n\v\f\r") if token.rstrip else following]
    return [part for part in parts if part != ""]


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise PromptError(f"Text must be a str, not {type(text).__name__}. Decode or convert it first.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PromptError(
            "The text holds a lone surrogate, or bytes that are not UTF-8. Remove them."
        ) from None
