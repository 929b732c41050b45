"""Turns prompts, conversations and texts to embed or rerank into jobs, or says why they cannot run."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from kilnlm_runtime.answers.dialect import Dialect
from kilnlm_runtime.answers.form import Form, Forms
from kilnlm_runtime.answers.reader import Reader
from kilnlm_runtime.answers.reasoning import Reasoning
from kilnlm_runtime.answers.tools import Tools, checked_tools
from kilnlm_runtime.bundle.manifest import Graph, Manifest, wrong_task
from kilnlm_runtime.chat.conversation import Message, for_template
from kilnlm_runtime.errors import ContextFullError, PromptError, UsageError
from kilnlm_runtime.generation.framing import Framer
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import ChatOptions, OptionError, Options
from kilnlm_runtime.generation.prompt_rows import Embedding, Encoded, Scores
from kilnlm_runtime.generation.results import Part
from kilnlm_runtime.images.album import Album
from kilnlm_runtime.images.settings import image_settings
from kilnlm_runtime.images.spans import Span
from kilnlm_runtime.tokenizer.infill import Gap, gap_tokens
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

Prompt = str | Iterable[int]
Check = Callable[[], None]  # called every few milliseconds of slow work, which it cancels by raising

_READING = Options(max_tokens=0, mode="kv")  # of a job that only reads its prompt
_PROMPT_TAIL = 16  # tokens, in which a template may open the reasoning, or open and close it


class Turn(NamedTuple):
    """A conversation's prompt, and what may follow it."""

    tokens: list[int]
    reasoning: Reasoning | None
    tools: Tools | None
    images: tuple[Span, ...]


class JobMaker:
    """`copies` asks for that many jobs for each prompt, with seeds that count up."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, context: int | None = None) -> None:
        self._manifest, self._tokenizer = manifest, tokenizer
        self.context = context or manifest.model.default_context
        self._forms = Forms(tokenizer, manifest.model.vocab)
        self._dialect: Dialect | None = None
        self.image_settings = image_settings(manifest)

    def for_prompt(self, prompt: Prompt, options: Options) -> Job:
        return self.for_prompts([prompt], options)[0]

    def for_chat(self, messages: Sequence[Message], options: Options, variables: Any = None) -> Job:
        return self.for_turn(messages, options, ChatOptions(template_variables=variables))[0]

    def for_prompts(
        self, prompts: Iterable[Prompt | Gap], options: Options, copies: int = 1, check: Check = lambda: None
    ) -> list[Job]:
        started = time.perf_counter()
        self._check_options(options)
        form, jobs = self._forms.form(options), []
        # Scoring a text needs no room after it.
        scoring = options.prompt_logprobs is not None and options.max_tokens == 0
        limit = self._positions(options) - (not scoring)
        for prompt in prompts:
            tokens = self._prompt_tokens(prompt, options, limit, check)
            # A continuation keeps its first space, so that it can be joined to the prompt.
            jobs += self._jobs(tokens, options, form, tokens == [self._tokenizer.bos], started, copies)
        return jobs

    def for_turn(
        self,
        messages: Sequence[Message],
        options: Options,
        chat: ChatOptions,
        copies: int = 1,
        check: Check = lambda: None,
    ) -> list[Job]:
        started = time.perf_counter()
        self._check_options(options)
        limit = self._positions(options) - 1
        with self._fitting(options):
            tokens, reasoning, tools, images = self.turn(messages, chat, limit, check)
        if (tools or images) and self.mode(options) == "redecode":
            raise _greedy_only()
        self._check_tokens(tokens, options, limit)
        calls = (tools, self._current_dialect().call_format) if tools else None
        form = self._forms.form(options, reasoning, calls)
        jobs = self._jobs(tokens, options, form, not chat.continue_final_message, started, copies)
        for job in jobs:
            job.images = images
        return jobs

    def turn(
        self,
        messages: Sequence[Message],
        chat: ChatOptions,
        limit: int | None = None,
        check: Check = lambda: None,
    ) -> Turn:
        self.require_decoder()
        tools = checked_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        dialect, variables = self._current_dialect(), chat.variables()
        adapt = None if "tools" in variables else dialect.adapt  # else the caller deals with the template
        variables = ({"tools": tools.shown} if tools else {}) | variables
        continued = chat.continue_final_message
        if album := Album(messages, self.image_settings, self._manifest.model.name):
            album.decode(limit, check)
        messages = album.messages
        tokens = self._tokenizer.encode_chat(
            messages,
            variables,
            continue_final_message=continued,
            limit=limit,
            check=check,
            adapt=adapt,
            images=album or None,
        )
        tokens, images = album.placed(tokens) if album else (tokens, ())
        if continued:
            tail = for_template(messages[-1:])[0]["content"]
            if dialect.reasoning and not tail.lstrip().startswith(dialect.reasoning.opening):
                tail = tail[:1]  # a mark further on is text
        else:
            tail = self._tokenizer.decode(tokens[-_PROMPT_TAIL:], special=True)
        reasoning = dialect.reasoning and dialect.reasoning.after(tail, continued)
        if reasoning and reasoning.begun and chat.reasoning_effort == "none":  # the template has no switch
            tokens += self._tokenizer.encode(reasoning.closing + "\n\n", add_bos=False)
            reasoning = None
        return Turn(tokens, reasoning, tools, images)

    def for_embeddings(
        self,
        texts: Iterable[Prompt],
        check: Check = lambda: None,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> list[Job]:
        model = self._manifest.model
        if model.task == "rerank":
            raise wrong_task(model, "embed")
        framer, prompt = (
            Framer(self._tokenizer, self.context, truncate, check),
            self._tokenizer.prompt(prompt_name),
        )
        jobs = []
        for index, text in enumerate(texts):
            with self._cuttable(f"Text {index}"):
                tokens = self._tokens_to_embed(text, prompt, framer, truncate, check)
            rows = Encoded(0) if model.task == "embed" else Embedding(len(tokens), model.pooling)
            jobs.append(self.reading_job(tokens, rows))
        return jobs

    def for_reranking(
        self, query: str, documents: Iterable[str], check: Check = lambda: None, truncate: bool = False
    ) -> list[Job]:
        if self._manifest.model.task != "rerank":
            raise wrong_task(self._manifest.model, "rerank")
        if not isinstance(query, str) or not query.strip():
            raise PromptError("The query is empty, or not text. Give some text.")
        plans = [module.plan.encoder for module in self._manifest.targets.values()]
        has_segments = all(plan and plan.segments > 1 for plan in plans)
        framer, jobs = Framer(self._tokenizer, self.context, truncate, check), []
        for index, document in enumerate(documents):
            if not isinstance(document, str):
                raise PromptError(f"Document {index} is {type(document).__name__}, not text. Give a str.")
            with self._cuttable(f"With the query, document {index}", truncate):
                tokens, second = framer.pair(query, document)
            jobs.append(self.reading_job(tokens, Encoded(second * has_segments)))
        return jobs

    def mode(self, options: Options) -> Graph:
        self.require_decoder()
        graphs = self._manifest.graphs
        mode: Graph = options.mode or ("kv" if "kv" in graphs else "redecode")
        if mode not in graphs:
            raise UsageError(f"This bundle has no {mode} graph. Export it again with --graph {mode}.")
        if mode == "redecode" and options.needs_logits:
            raise _greedy_only()
        return mode

    def require_decoder(self) -> None:
        if self._manifest.model.task != "generate":
            raise wrong_task(self._manifest.model, "generate text")

    def most_characters(self, options: Options, in_a_token: int | None = None) -> int:
        """No longer text can fit, however it is cut into tokens."""
        return self._positions(options) * (in_a_token or self._tokenizer.longest_token)

    def more_room(self, options: Options) -> str:
        """What would give a longer text room, or nothing."""
        most = self._manifest.model.max_context
        if self.mode(options) == "redecode":
            return "use the kv mode, or export with a larger --seq"
        if self.context < most:
            return f"load the model with a larger --context, up to {most}"
        return ""

    def too_long(self, options: Options, tokens: int | None = None) -> ContextFullError:
        size, remedy = f": it has {tokens} tokens" if tokens else "", self.more_room(options)
        return ContextFullError(
            f"The prompt is too long{size}. This model's maximum context length is "
            f"{self._positions(options)} tokens, for the prompt and the answer together. "
            f"Shorten it{remedy and f', or {remedy}'}."
        )

    def _prompt_tokens(self, prompt: Prompt | Gap, options: Options, limit: int, check: Check) -> list[int]:
        check()
        if isinstance(prompt, Gap):
            with self._fitting(options):
                prompt = gap_tokens(prompt, self._tokenizer, limit, check)
        if not isinstance(prompt, str):
            return self._check_tokens(token_ids(prompt), options, limit)
        if not prompt:
            raise PromptError("The prompt is empty. Give some text, or token ids.")
        with self._fitting(options):
            tokens = self._tokenizer.encode(prompt, limit=limit + 1, check=check)
        if tokens[:2] == [self._tokenizer.bos] * 2:  # the text is a rendered chat, which has its own
            del tokens[0]
        return self._check_tokens(tokens, options, limit)

    def _tokens_to_embed(
        self, text: Prompt, prompt: str, framer: Framer, truncate: bool, check: Check
    ) -> list[int]:
        encodes = self._manifest.model.task == "embed"
        if not isinstance(text, str):
            tokens = token_ids(text)[: self.context + (not truncate)]
            if len(tokens) > self.context:
                raise ContextFullError
            return self._check_tokens(tokens, _READING, self.context)
        if not text:
            raise PromptError("The prompt is empty. Give some text, or token ids.")
        if encodes:
            return framer.text(prompt + text)
        suffix = self._tokenizer.suffix
        try:
            return [*self._prompt_tokens(prompt + text, _READING, self.context - len(suffix), check), *suffix]
        except ContextFullError:
            return framer.text(prompt + text, special=True)

    def reading_job(self, tokens: list[int], rows: Embedding) -> Job:
        return Job(tokens, _READING, self._plain_reader, (), 0, time.perf_counter(), rows)

    @cached_property
    def _plain_reader(self) -> Callable[[list[Part]], Reader]:
        return self._reader_maker(self._forms.form(_READING), at_start=False)

    @contextmanager
    def _cuttable(self, subject: str, was_cut: bool = False) -> Iterator[None]:
        try:
            yield
        except ContextFullError:
            most = self._manifest.model.max_context
            remedies = ["Shorten the query"] if was_cut else ["Split it", "ask to cut it with `truncate`"]
            remedies += [f"load the model with a larger --context, up to {most}"] * (self.context < most)
            raise ContextFullError(
                f"{subject} is too long. This model's maximum context length is {self.context} tokens. "
                f"{', or '.join(remedies)}."
            ) from None

    def _jobs(
        self, tokens: list[int], options: Options, form: Form, at_start: bool, started: float, copies: int
    ) -> list[Job]:
        new_reader, room = self._reader_maker(form, at_start), self._positions(options) - len(tokens)
        jobs = []
        for copy in range(copies):
            own = options if options.seed is None else replace(options, seed=options.seed + copy)
            rows = None if options.prompt_logprobs is None else Scores(tokens, options.prompt_logprobs)
            jobs.append(Job(tokens, own, new_reader, self._tokenizer.end_tokens, room, started, rows))
        return jobs

    def _reader_maker(self, form: Form, at_start: bool) -> Callable[[list[Part]], Reader]:
        return lambda parts: Reader(form, self._tokenizer.decoder(at_start and not form.verbatim), parts)

    def _current_dialect(self) -> Dialect:
        if self._dialect is None or self._dialect.template != self._tokenizer.chat_template:
            self._dialect = Dialect(self._tokenizer)
        return self._dialect

    def _positions(self, options: Options) -> int:
        return self.context if self.mode(options) == "kv" else self._manifest.seq

    def _check_options(self, options: Options) -> None:
        self.require_decoder()
        vocab = self._manifest.model.vocab
        for name in ("logit_bias", "stop_token_ids"):
            if max(getattr(options, name), default=0) >= vocab:
                raise OptionError(f"`{name}` takes token ids from 0 to {vocab - 1}.", name)

    def _check_tokens(self, tokens: list[int], options: Options, limit: int) -> list[int]:
        vocab = self._manifest.model.vocab
        if not tokens:
            raise PromptError("The prompt is empty. Give at least one token.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocab:
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {vocab - 1}.")
        if len(tokens) > limit:
            raise self.too_long(options, len(tokens))
        return tokens

    @contextmanager
    def _fitting(self, options: Options) -> Iterator[None]:
        try:
            yield
        except ContextFullError:
            raise self.too_long(options) from None


def token_ids(tokens: Iterable[int]) -> list[int]:
    try:
        if not isinstance(tokens, bytes | bytearray):
            return [operator.index(token) for token in tokens]
    except TypeError:
        pass
    raise PromptError("Token ids must be a flat list of integers. `tokenizer.encode(text)` makes one.")


def _greedy_only() -> UsageError:
    return UsageError(
        "The redecode graph gives greedy tokens only. For sampling, penalties, log-probabilities, grammars, "
        "tools or images, use the kv mode, from a bundle exported with --graph kv."
    )
