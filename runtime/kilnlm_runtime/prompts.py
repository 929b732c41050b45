"""Turns a prompt or a conversation into a job, or says why the bundle cannot run it."""

import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kilnlm_runtime.errors import ContextFullError, PromptError, UsageError
from kilnlm_runtime.job import Job
from kilnlm_runtime.manifest import Graph, Manifest
from kilnlm_runtime.options import OptionError, Options
from kilnlm_runtime.tokenizer import Message, Tokenizer, check_messages

Prompt = str | Iterable[int]


class JobMaker:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer) -> None:
        self._manifest, self._tokenizer = manifest, tokenizer

    def for_prompt(self, prompt: Prompt, options: Options) -> Job:
        started = time.perf_counter()
        if not isinstance(prompt, str):
            return self._job(token_ids(prompt), options, started, is_answer=False)
        if not prompt:
            raise PromptError("The prompt is empty. Give some text, or token ids.")
        self._check_characters(len(prompt), options)
        tokens = self._tokenizer.encode(prompt)
        if tokens[:2] == [self._tokenizer.bos] * 2:  # the text is a rendered chat, which has its own
            del tokens[0]
        return self._job(tokens, options, started, is_answer=False)

    def for_chat(self, messages: Sequence[Message], options: Options, variables: Mapping[str, Any]) -> Job:
        started = time.perf_counter()
        check_messages(messages)
        self._check_characters(sum(len(message["content"]) for message in messages), options)
        tokens = self._tokenizer.encode_chat(messages, variables)
        return self._job(tokens, options, started, is_answer=True)

    def _job(self, tokens: list[int], options: Options, started: float, is_answer: bool) -> Job:
        vocab = self._manifest.model.vocab
        if not tokens:
            raise PromptError("The prompt is empty. Give at least one token.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocab:
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {vocab - 1}.")
        if max(options.logit_bias, default=0) >= vocab:
            raise OptionError(f"`logit_bias` takes token ids from 0 to {vocab - 1}.", "logit_bias")
        room = self._positions(options) - len(tokens)
        if room < 1:
            raise self._too_long(f"{len(tokens)} tokens", options)
        # A continuation keeps its first space, so that it can be joined to the prompt.
        decoder = self._tokenizer.decoder(at_start=is_answer or tokens == [self._tokenizer.bos])
        return Job(tokens, options, decoder, self._tokenizer.end_tokens, room, started)

    def mode(self, options: Options) -> Graph:
        graphs = self._manifest.graphs
        mode: Graph = options.mode or ("kv" if "kv" in graphs else "redecode")
        if mode not in graphs:
            raise UsageError(f"This bundle has no {mode} graph. Export it again with --graph {mode}.")
        if mode == "redecode" and options.needs_logits:
            raise UsageError(
                "The redecode graph gives greedy tokens only. For sampling, penalties or log-probabilities, "
                "use the kv mode, from a bundle exported with --graph kv."
            )
        return mode

    def _positions(self, options: Options) -> int:
        return self._manifest.model.context if self.mode(options) == "kv" else self._manifest.seq

    def _check_characters(self, count: int, options: Options) -> None:
        """Spares the tokenizer a text that cannot fit however it is cut."""
        positions = self._positions(options)
        if count > positions and count > positions * self._tokenizer.longest_token:
            raise self._too_long(f"{count} characters", options)

    def _too_long(self, size: str, options: Options) -> ContextFullError:
        if self.mode(options) == "kv":
            limit, remedy = "context", "export with a larger --context"
        else:
            limit, remedy = "redecode length", "use the kv mode, or export with a larger --seq"
        return ContextFullError(
            f"The prompt is too long: its {size} leave no room for an answer in the bundle's {limit} of "
            f"{self._positions(options)} tokens. Shorten it, or {remedy}."
        )


def token_ids(tokens: Iterable[int]) -> list[int]:
    try:
        if not isinstance(tokens, bytes | bytearray):
            return [operator.index(token) for token in tokens]
    except TypeError:
        pass
    raise PromptError("Token ids must be a flat list of integers. `tokenizer.encode(text)` makes one.")
