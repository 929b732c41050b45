"""The models that a server has, and what can be said of one without loading it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from kilnlm_runtime.answers.dialect import Dialect
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import MANIFEST_FILE
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.pulled import plain
from kilnlm_runtime.recipe import Recipe
from kilnlm_runtime.server.refusals import Refusal
from kilnlm_runtime.tokenizer.infill import NEEDED
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer


class Traits(NamedTuple):
    template: str
    capabilities: list[str]  # in Ollama's words
    sampling: dict[str, Any]


class Card:
    def __init__(self, name: str, typed: str, recipe: Recipe) -> None:
        """It also answers to what was `typed` to name its source."""
        bundle = Bundle(recipe.bundle)
        self.name, self.typed, self.manifest, self.size = name, typed, bundle.manifest, bundle.size
        self.recipe = replace(
            recipe, bundle=recipe.bundle.absolute(), draft=recipe.draft and recipe.draft.absolute()
        )
        self.modified = (recipe.bundle / MANIFEST_FILE).stat().st_mtime

    @property
    def context(self) -> int:
        return self.recipe.context or self.manifest.model.default_context

    @cached_property
    def traits(self) -> Traits:
        """Slow at first, as it reads the tokenizer."""
        if (task := self.manifest.model.task) != "generate":
            return Traits("", ["embedding" if task == "embed" else "reranking"], {})
        tokenizer = Tokenizer.load(self.recipe.bundle, self.manifest.tokenizer)
        if self.recipe.template:
            tokenizer.chat_template = self.recipe.template
        has = {
            "completion": True,
            "embedding": self.manifest.model.config.get("pooling"),
            "vision": self.manifest.vision,
            "tools": tokenizer.chat_template,
            "thinking": Dialect(tokenizer).reasoning,
            "insert": tokenizer.infill_tokens.keys() >= NEEDED,
        }
        capabilities = [name for name, present in has.items() if present]
        return Traits(tokenizer.chat_template or "", capabilities, tokenizer.sampling_defaults)


class Catalog:
    def __init__(self, cards: Sequence[Card]) -> None:
        self.cards, self._names = cards, {plain(card.typed): card for card in cards}
        for card in cards:
            if sum(plain(other.name) == plain(card.name) for other in cards) > 1:
                raise UsageError(f"Two models are called {card.name!r}. Name each, as in NAME=MODEL.")
            self._names[plain(card.name)] = card
            if len(cards) > 1 and card.context > (most := card.manifest.model.max_context):
                card.recipe = replace(card.recipe, context=most)

    def named(self, name: object) -> Card:
        if isinstance(name, str) and (card := self._names.get(plain(name))):
            return card
        asked = f"There is no model {name[:100]!r}" if isinstance(name, str) else "`model` names no model"
        names = ", ".join(card.name for card in self.cards)
        raise Refusal(404, "model_not_found", f"{asked}. This server has: {names}.", "model")

    def answering(self, name: object) -> Card:
        """An only model answers to any name."""
        return self.cards[0] if len(self.cards) == 1 else self.named(name)
