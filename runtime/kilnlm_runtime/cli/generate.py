import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli import generation as shared
from kilnlm_runtime.cli.terminal import notice, write_generated
from kilnlm_runtime.cli.text_input import STDIN, read_text
from kilnlm_runtime.errors import PromptError, UsageError


def generate(
    command: typer.Context,
    source: shared.Source,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="The text to continue. `-`, or none, reads stdin."),
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option("--prompt-file", "-f", help="Read the prompt.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="The prompt is token ids, such as 1,504,3575.")] = False,
    as_chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", help="The most tokens to add.")] = 64,
    mode: Annotated[
        str | None, typer.Option(metavar="kv|redecode", help="By default, kv if exported.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past end tokens.")] = False,
    stop: shared.Stop = None,
    temperature: shared.Temperature = 0.0,
    top_k: shared.TopK = 0,
    top_p: shared.TopP = 1.0,
    min_p: shared.MinP = 0.0,
    seed: shared.Seed = None,
    repetition_penalty: shared.RepetitionPenalty = 1.0,
    presence_penalty: shared.PresencePenalty = 0.0,
    frequency_penalty: shared.FrequencyPenalty = 0.0,
    logprobs: Annotated[int | None, typer.Option(help="With --json: alternatives for each token.")] = None,
    target: shared.Target = None,
    threads: shared.Threads = None,
) -> None:
    """Continue a prompt."""
    options = shared.generation_options(locals())
    if ids and as_chat:
        raise UsageError("A chat message is text. Leave out --ids or --chat.")
    if logprobs is not None and not as_json:
        raise UsageError("Log-probabilities appear only in the JSON result. Add --json.")
    text = _prompt_text(prompt, prompt_file)
    tokens = _parse_ids(text) if ids else None
    model = shared.load_model(shared.find_bundle(command, source, target), target, threads)
    if as_chat:
        stream = model.stream_chat([{"role": "user", "content": text}], **options)
    else:
        stream = model.stream(tokens or text, **options)
    try:
        for piece in stream:
            if not as_json:
                write_generated(piece)
    finally:
        if not as_json:
            write_generated("\n")
    result = stream.result
    assert result
    if as_json:
        rates = {"prefill_rate": result.timings.prefill_rate, "decode_rate": result.timings.decode_rate}
        record = dataclasses.asdict(result)
        record["timings"] |= rates
        print(json.dumps(record))
    if result.context_full:
        notice(
            "The context is full, so the text ends here. A larger --context or --seq at export gives room."
        )
    shared.report_rates(result)


def _prompt_text(prompt: str | None, prompt_file: Path | None) -> str:
    if prompt is not None and prompt_file:
        raise UsageError("There are two prompts. Give PROMPT or --prompt-file, not both.")
    if prompt is None and not prompt_file and sys.stdin.isatty():
        raise UsageError("There is no prompt. Give PROMPT or --prompt-file, or pipe one in.")
    if prompt is None or prompt == "-":
        # Editors and `echo` end the last line. That newline is not meant as part of the prompt.
        prompt = read_text(prompt_file or STDIN).removesuffix("\n")
    if not prompt:
        raise PromptError("The prompt is empty. Give some text.")
    return prompt


def _parse_ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise PromptError("With --ids, the prompt must be whole numbers, such as 1,504,3575.")
    return [int(word) for word in words]
