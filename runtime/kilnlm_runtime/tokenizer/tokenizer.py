"""Text to token ids and back: llama.cpp's ids for a GGUF file, and transformers' for a checkpoint."""

import codecs
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from kilnlm_runtime.chat.conversation import Message, check_strings, for_template, in_call_order
from kilnlm_runtime.chat.marks import SPAN, SPAN_TOKEN
from kilnlm_runtime.errors import BundleError, ContextFullError, PromptError, UsageError
from kilnlm_runtime.tokenizer.hf_tokenizers import (
    byte_level_spelling,
    piece_ids,
    sentencepiece_spelling,
    wordpiece_spelling,
)
from kilnlm_runtime.tokenizer.infill import SPELLINGS
from kilnlm_runtime.tokenizer.pipelines import Check, CheckpointPipeline, GGUFPipeline
from kilnlm_runtime.tokenizer.stored import (
    SCORES_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Definition,
    TokenizerSettings,
)

if TYPE_CHECKING:
    from kilnlm_runtime.chat.fitting import Fitter, Images

Adapt = Callable[[list[Message], Mapping[str, Any]], tuple[list[Message], Mapping[str, Any]]]

_SLICE = 1 << 14  # characters that are counted at a time
_TOKENS_PER_CUT = 64  # far more than cutting a text adds to its count


class Tokenizer:
    """Control tokens, such as `<|im_end|>`, are read and printed only on request.

    User-defined tokens, such as `<think>`, always stay whole and are always printed.
    """

    def __init__(self, files: Mapping[str, str], settings: TokenizerSettings) -> None:
        self._files, self._settings = dict(files), settings
        definition = msgspec.json.decode(files[TOKENIZER_FILE], type=Definition)
        self._added = {token.id: token for token in definition.added_tokens}
        self._pieces = {token: piece for piece, token in piece_ids(definition.model.vocab).items()}
        self._pieces |= {token.id: token.content for token in definition.added_tokens}
        self._size = max(max(self._pieces) + 1, *(stop for _, stop in settings.unused), 0)
        if max([*settings.end_tokens, *settings.appended, settings.bos or 0, settings.eos or 0]) >= len(self):
            raise ValueError("a special token is outside the vocabulary")
        self.kind, self._prepended = definition.model.type, definition.prepended  # BPE, WordPiece or Unigram
        self._is_byte_level = self.kind == "BPE" and not definition.model.byte_fallback
        self._spellings: dict[int, bytes] = {}
        self._templates: dict[str, Fitter] = {}
        self._pipeline: CheckpointPipeline | GGUFPipeline
        if settings.from_checkpoint:
            self._pipeline = CheckpointPipeline(files[TOKENIZER_FILE])
        else:
            self._pipeline = GGUFPipeline(files, definition, settings)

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
        return self._size

    @property
    def bos(self) -> int | None:
        return self._settings.bos

    @property
    def adds_bos(self) -> bool:
        return self._settings.add_bos

    @functools.cached_property
    def infill_tokens(self) -> dict[str, int]:
        """The marks for filling in the middle that the model has, by their roles."""
        ids = {token.content: token.id for token in self._added.values()}
        spelt = {role: ids[text] for role, texts in SPELLINGS.items() for text in texts if text in ids}
        return spelt | self._settings.infill

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer, the model's declared ones first."""
        return self._settings.end_tokens

    @functools.cached_property
    def control_tokens(self) -> frozenset[int]:
        """The ids that print as nothing, such as those that delimit messages."""
        return frozenset(token.id for token in self._added.values() if token.special)

    @property
    def suffix(self) -> tuple[int, ...]:
        """The ids that the model expects after a text to embed, and that `encode` leaves out."""
        return () if self._settings.from_checkpoint else self._settings.appended

    @property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that go before a text to embed, and those that go after it."""
        return () if self.bos is None else (self.bos,) * self.adds_bos, self._settings.appended

    @property
    def prompts(self) -> dict[str, str]:
        """What may go before a text to embed, by name."""
        return dict(self._settings.prompts)

    def prompt(self, name: str | None) -> str:
        """With no name, the model's default one, or nothing."""
        if (name := name or self._settings.default_prompt) and name not in self.prompts:
            known = f"Choose from: {', '.join(self.prompts)}" if self.prompts else "Put it before each text"
            raise UsageError(f"This model has no prompt named {name!r:.100}. {known}.")
        return self.prompts[name] if name else ""

    @property
    def rerank_template(self) -> str | None:
        return self._settings.rerank_template

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The options that the model's makers recommend, such as `temperature`. Often there are none."""
        bias = dict.fromkeys(self._settings.suppressed, -100.0)
        return {**self._settings.sampling_defaults, **({"logit_bias": bias} if bias else {})}

    @property
    def chat_template(self) -> str | None:
        """The template's Jinja source. Assign to it to use another."""
        return self._files.get(TEMPLATE_FILE)

    @chat_template.setter
    def chat_template(self, source: str) -> None:
        if not isinstance(source, str) or not source.strip():
            raise PromptError("The chat template is empty, or not text. Give a template's Jinja source.")
        self._files[TEMPLATE_FILE], self._templates = source, {}
        self._settings = msgspec.structs.replace(self._settings, tool_template=None)

    @functools.cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._pieces.values()))

    def encode(
        self,
        text: str,
        add_bos: bool | None = None,
        special: bool = True,
        *,
        limit: int | None = None,
        check: Check = lambda: None,
    ) -> list[int]:
        """`add_bos=None` follows the model. With `special=False`, control tokens in the text stay text.

        More than `limit` tokens raise `ContextFullError`, early. `check` is called often, and may raise.
        """
        if not isinstance(text, str):
            raise PromptError(f"Text must be a str, not {type(text).__name__}. Decode or convert it first.")
        self._refuse_characters(len(text), limit)
        _refuse_early(limit, text, lambda text: self._pipeline.encode(text, special, check))
        tokens = self._pipeline.encode(text, special, check)
        if (self._settings.add_bos if add_bos is None else add_bos) and self.bos is not None:
            tokens.insert(0, self.bos)
        if add_bos is None and self._settings.from_checkpoint:
            tokens += self._settings.appended
        _refuse_above(limit, len(tokens))
        return tokens

    def encode_start(self, text: str, most: int, special: bool, check: Check = lambda: None) -> list[int]:
        """A text's own ids, up to `most` and one more. Little of a long text is read."""
        size = 8 * (most + _TOKENS_PER_CUT)
        while True:
            tokens = self.encode(text[:size], False, special, check=check)
            if size >= len(text) or len(tokens) > most + _TOKENS_PER_CUT:
                return tokens[: most + 1]
            size *= 2

    def encode_chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
        limit: int | None = None,
        check: Check = lambda: None,
        adapt: Adapt | None = None,
        images: "Images | None" = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. The template's marks stay text in any given string.

        `variables` go to the template: `tools`, say, or `enable_thinking`, or `add_generation_prompt`.
        `adapt` may change the messages and variables once they are checked, and sign marks of its own.
        With `images`, a `SPAN_TOKEN` stands for each run of their rows.
        """
        if isinstance(messages, list | tuple):
            _refuse_above(limit, len(messages))  # each takes a token at least
        turns, variables = in_call_order(for_template(messages)), variables or {}
        self._refuse_characters(sum(len(message["content"]) for message in turns), limit)
        check_strings({**variables, "messages": turns}, check)
        if adapt:
            turns, variables = adapt(turns, variables)
        fitter = self.fitter(bool(variables.get("tools")))
        pieces = fitter.pieces(turns, variables, continue_final_message, check, images)
        _refuse_above(limit, len(pieces))
        tokens: list[int] = []
        for piece, has_marks in pieces:
            if piece == SPAN:
                tokens.append(SPAN_TOKEN)
                continue
            encode = functools.partial(self._pipeline.encode, special=has_marks, check=check)
            _refuse_early(limit, piece, encode)
            tokens += self._following(piece, encode) if tokens else encode(piece)
            _refuse_above(limit, len(tokens))
        starts = self._settings.add_bos and not self._settings.from_checkpoint
        if starts and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        _refuse_above(limit, len(tokens))
        return tokens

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
        if not special and (added := self._added.get(token)) and added.special:
            return b""
        if token not in self._spellings:
            if not 0 <= token < len(self):
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {len(self) - 1}.")
            self._spellings[token] = self._spelling(token)
        return self._spellings[token]

    def _spelling(self, token: int) -> bytes:
        if any(start <= token < stop for start, stop in self._settings.unused):
            return b""
        piece, added = self._pieces.get(token, ""), self._added.get(token)
        spell = byte_level_spelling if self._is_byte_level else sentencepiece_spelling
        if self.kind == "WordPiece":
            return wordpiece_spelling(piece)
        if added is None:
            return spell(piece)
        if not self._settings.from_checkpoint:
            return piece.encode() if added.special or self._is_byte_level else spell(piece)
        # A checkpoint's added token may be spelt like a piece, as `Ġword` is, or be plain, as `café` is.
        spelling = spell(self._prepended * added.normalized + piece)
        return spelling if spelling.decode(errors="ignore").encode() == spelling else piece.encode()

    def _following(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Encodes what follows other text, and so must not get the space that a text's start may get."""
        tokens = encode(text)
        spelt = b"".join(self.token_bytes(token, special=True) for token in tokens[:1])
        if not spelt.startswith(b" ") or text.startswith(" "):
            return tokens
        return [self._byte_tokens[byte] for byte in spelt[1:]] + tokens[1:]

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """A token for each byte. A byte's fallback, which has a longer name, is the last choice."""
        short = sorted((-len(piece), token) for token, piece in self._pieces.items() if len(piece) in (1, 6))
        return {spelt[0]: token for _, token in short if len(spelt := self.token_bytes(token)) == 1}

    def fitter(self, has_tools: bool) -> "Fitter":
        from kilnlm_runtime.chat.fitting import Fitter  # spares plain prompts the import of Jinja

        source = (has_tools and self._settings.tool_template) or self.chat_template
        if source is None:
            raise PromptError(
                "This model has no chat template. Give it a plain prompt, or supply a template "
                "(--chat-template, or `tokenizer.chat_template`)."
            )
        if source not in self._templates:
            ids = {"bos_token": self.bos, "eos_token": self._settings.eos}
            names = {
                name: "" if token is None else self._pieces.get(token, "") for name, token in ids.items()
            }
            self._templates[source] = Fitter(
                source, names | self._settings.named_tokens, self._added.values()
            )
        return self._templates[source]

    def _refuse_characters(self, count: int, limit: int | None) -> None:
        if limit is not None and count > limit:
            _refuse_above(limit, count // self.longest_token)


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


def _refuse_above(limit: int | None, count: int) -> None:
    if limit is not None and count > limit:
        raise ContextFullError(f"The text is longer than {limit} tokens. Shorten it.")


def _refuse_early(limit: int | None, text: str, encode: Callable[[str], list[int]]) -> None:
    """Counts a long text slice by slice, so that the work ends soon after the limit is passed."""
    if limit is not None and len(text) > max(limit, 2 * _SLICE):
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(encode(text[start : start + _SLICE])) - _TOKENS_PER_CUT
            _refuse_above(limit, count)
