"""How a command was told to load its model: plain data, which can go to another process."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import kilnlm_runtime
from kilnlm_runtime.errors import PromptError

if TYPE_CHECKING:
    from kilnlm_runtime.model import Model


@dataclass(frozen=True)
class Recipe:
    bundle: Path
    target: str | None
    threads: int | None
    context: int | None
    draft: Path | None
    template: str | None

    def load(self) -> "Model":
        model = kilnlm_runtime.load(self.bundle, self.target, self.threads, self.context, self.draft)
        if self.template is not None:
            tokenizer, probe = model.tokenizer, "Hello"
            tokenizer.chat_template = self.template
            if probe not in tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": probe}])):
                raise PromptError(
                    "The chat template drops the user's message. Give --chat-template another file."
                )
        return model
