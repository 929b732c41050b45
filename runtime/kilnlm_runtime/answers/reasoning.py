"""How each family of models sets its reasoning apart."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    sign: str  # in a template that knows it, or a token of the vocabulary
    opening: str
    closing: str
    headers: tuple[str, ...] = ()  # what stands around the answer's text. The first one opens it
    begun: bool = False  # by the prompt

    def after(self, tail: str, continued: bool) -> "Reasoning | None":
        """None if the answer can have none. `tail` is the prompt's end, or the message that goes on."""
        if continued:
            begun = tail.rfind(self.opening) > tail.rfind(self.closing)
            possible = begun or not (tail or self.headers)
        else:
            begun = tail.rstrip().endswith(self.opening)
            possible = bool(self.headers) or not tail.rstrip().endswith(self.closing)
        return replace(self, begun=begun) if possible else None


_NEXT_MESSAGE = "<|end|><|start|>assistant"

STYLES = (
    Reasoning("</think>", "<think>", "</think>"),
    Reasoning("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    Reasoning("<channel|>", "<|channel>thought", "<channel|>"),  # Gemma 4
    Reasoning(  # gpt-oss
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            _NEXT_MESSAGE,
        ),
    ),
)
