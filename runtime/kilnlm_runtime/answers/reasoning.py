"""How each family of models sets its reasoning apart."""

from dataclasses import dataclass, replace

MESSAGE, RECIPIENT = "<|message|>", "to="  # in a header


@dataclass(frozen=True)
class Reasoning:
    sign: str  # in a template that knows it, or a token of the vocabulary
    opening: str
    closing: str
    breaks: tuple[str, ...] = ()  # marks that are never text, wherever they come. Reasoning may follow one
    header: str = ""  # before the answer's text, if each message has one. It runs from a break to MESSAGE
    begun: bool = False  # by the prompt
    over: bool = False  # the prompt has closed it

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.opening, self.closing, self.header, *self.breaks)

    def after(self, tail: str, continued: bool) -> "Reasoning | None":
        """None if the answer has no marks. `tail` is the prompt's end, or the message that goes on."""
        if continued:
            begun = tail.rfind(self.opening) > tail.rfind(self.closing)
            possible = begun or not (tail or self.header)
        else:
            begun = tail.rstrip().endswith(self.opening)
            possible = bool(self.header) or not tail.rstrip().endswith(self.closing)
        return replace(self, begun=begun, over=not possible) if possible or self.breaks else None


STYLES = (
    Reasoning("</think>", "<think>", "</think>"),
    Reasoning("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    # Gemma 4
    Reasoning("<channel|>", "<|channel>thought", "<channel|>", breaks=("<|channel>", "<channel|>")),
    Reasoning(  # gpt-oss
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        breaks=("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", MESSAGE),
        header="<|channel|>final<|message|>",
    ),
)
