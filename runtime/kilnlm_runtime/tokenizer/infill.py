"""Prompts that ask for the text between a prefix and a suffix, as code models were trained to give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.pipelines import Check

if TYPE_CHECKING:
    from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

# By their roles in a GGUF's keys, which many files lack.
SPELLINGS = {
    "pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim\u2581begin\uff5c>", "\u2581<PRE>"),
    "suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim\u2581hole\uff5c>", "\u2581<SUF>"),
    "mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim\u2581end\uff5c>", "\u2581<MID>"),
    "rep": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "sep": ("<|file_sep|>", "<file_sep>"),
}
NEEDED = frozenset({"pre", "suf", "mid"})


@dataclass(frozen=True)
class Gap:
    before: str
    after: str
    others: Sequence[tuple[str, str]] | None = None  # if it is in a project: other files' names and texts


def gap_tokens(gap: Gap, tokenizer: "Tokenizer", limit: int, check: Check) -> list[int]:
    """Control tokens in the texts stay text."""
    if not tokenizer.infill_tokens.keys() >= NEEDED:
        raise PromptError(
            "This model has no tokens for filling in the middle. Use a code model, or give no suffix."
        )
    tokens = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
    for piece in _pieces(gap, tokenizer.infill_tokens):
        check()
        if isinstance(piece, int):
            tokens.append(piece)
        else:
            tokens += tokenizer.encode(piece, False, special=False, limit=limit - len(tokens), check=check)
    return tokens


def _pieces(gap: Gap, marks: dict[str, int]) -> Iterator[int | str]:
    """A project is laid out as llama-server's editors expect."""
    if gap.others is not None and "rep" in marks:
        yield from (marks["rep"], "myproject\n")
    for name, text in gap.others or ():
        yield from (marks["sep"], f"{name}\n", text) if "sep" in marks else ("\n\n--- snippet ---\n\n", text)
    if gap.others is not None and "sep" in marks:
        yield from (marks["sep"], "filename\n")
    yield from (marks["pre"], gap.before, marks["suf"], gap.after, marks["mid"])
