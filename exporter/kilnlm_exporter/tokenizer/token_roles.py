"""Which tokens end an answer, and which are control tokens whatever the file calls them."""

from collections.abc import Collection, Mapping, Sequence

from gguf import TokenType

from kilnlm_runtime.tokenizer import infill

# Files often declare one end token and are trained to give another.
_END_MARKERS = (
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<EOT>",
        "_<EOT>",
    ),
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<eos>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_INFILL_MARKERS = [text for role in sorted(infill.NEEDED) for text in infill.SPELLINGS[role]]


def end_markers(
    ids: Mapping[str, int], types: Sequence[int], declared: Collection[int], template: str
) -> list[int]:
    """The well-known end tokens that this file uses as such. A look-alike, such as an HTML tag, is text."""

    def is_marker(text: str) -> bool:
        kind = types[ids[text]]
        if text == "<|end|>" and "<|return|>" in ids and "<|call|>" in ids:
            return False  # gpt-oss puts it between its reasoning and its answer
        if kind == TokenType.CONTROL or ids[text] in declared or text in template:
            return True
        if text == "</s>":  # Gemma has the HTML tags `<s>` and `</s>` as user-defined tokens
            return kind == TokenType.USER_DEFINED and "<s>" in ids and types[ids["<s>"]] == TokenType.CONTROL
        return kind == TokenType.USER_DEFINED

    return [ids[text] for text in _END_MARKERS if text in ids and is_marker(text)]


def infill_markers(ids: Mapping[str, int], types: Sequence[int]) -> list[int]:
    """Those that the file labels as ordinary pieces, as Code Llama's do."""
    return [
        ids[text] for text in _INFILL_MARKERS if text in ids and types[ids[text]] != TokenType.USER_DEFINED
    ]
