"""What a generation gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls"]
PartKind = Literal["reasoning", "text", "call", "arguments"]


class Part(NamedTuple):
    """A piece of an answer. A call's text is its tool's name, and pieces of its arguments follow it."""

    kind: PartKind
    text: str
    id: str = ""  # of a call


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """Natural logarithms of the model's own probabilities, before any penalty, temperature or filter."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest (token, logprob), best first


@dataclass(slots=True)
class Timings:
    """Time spent on this generation's steps, sampling included. Prefill gives the first token."""

    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt's tokens, those that were already in the cache
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    first_token_seconds: float = 0.0  # since the call, so with tokenizing and any wait for a slot
    drafted_tokens: int = 0  # guessed ahead of the model
    accepted_tokens: int = 0  # of those, the ones that it confirmed

    @property
    def prefill_rate(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_rate(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, slots=True)
class Result:
    text: str  # without the stop string, if one came
    tokens: list[int]  # the new ids, without the end token
    finish_reason: FinishReason
    timings: Timings
    prompt_tokens: list[int]
    logprobs: list[TokenLogprob] | None  # one for each of `tokens`, if they were asked for
    context_full: bool  # it was the context, not `max_tokens`, that ended the answer
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    prompt_logprobs: list[TokenLogprob] | None = None  # for the prompt's tokens but the first, if asked for

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}
